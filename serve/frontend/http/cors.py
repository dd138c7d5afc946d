"""Lets the pages of chosen origins call the HTTP port."""

from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler

from serve.frontend.http.oip_infer import HEADER_LENGTH
from serve.frontend.http.replies import refusal
from serve.tasks.validation import brief

_PREFLIGHT_SECONDS = 600
_EXPOSED_HEADERS = f"X-Request-Id, Retry-After, {HEADER_LENGTH}"


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    def allows(request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and (origin in origins or "*" in origins)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        if not allows(request):
            origin = brief(request.headers.get("Origin", ""))
            return refusal(
                request, 403, f"The origin {origin} is not among the server's cors_origins"
            )
        # A wildcard would not cover Authorization, and SDKs add headers of their own.
        wanted = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": wanted if wanted.isascii() else "",
            "Access-Control-Max-Age": str(_PREFLIGHT_SECONDS),
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if allows(request):
            origin = "*" if "*" in origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS

    # Before the check of keys: a browser sends neither key nor certificate with a preflight.
    app.middlewares.insert(0, answer_preflight)
    if origins:
        app.on_response_prepare.append(add_headers)
