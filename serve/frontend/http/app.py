"""The HTTP port's routes, and what they share: keys, and errors in OpenAI's shape."""

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from serve.errors import ServeError, Unauthenticated
from serve.frontend.access import Keys, Level
from serve.frontend.http.connections import Connection
from serve.frontend.http.cors import allow_origins
from serve.frontend.http.endpoint import endpoint
from serve.frontend.http.openai import Models, complete, complete_chat
from serve.frontend.http.openai_requests import ChatBody, CompletionBody
from serve.frontend.http.replies import error_response, refusal
from serve.frontend.http.responses import respond
from serve.frontend.http.responses_request import ResponsesBody
from serve.frontend.http.tokens import DetokenizeBody, TokenizeBody, detokenize, tokenize
from serve.frontend.service import Service, for_client, forget_frames
from serve.settings import ServerSettings
from serve.tasks.validation import MAX_TEXT_BYTES

_PROBES = ("/healthz", "/readyz", "/health")


def application(
    service: Service, keys: Keys, settings: ServerSettings, registry: CollectorRegistry
) -> web.Application:
    max_body = min(settings.max_message, MAX_TEXT_BYTES)

    def check_credentials(request: web.Request) -> None:
        try:
            if settings.tls_client_ca and not request.get_extra_info("peercert"):
                raise Unauthenticated("This call needs a client certificate")
            keys.check(Level.INFERENCE, request.headers.get("Authorization", ""))
        except ServeError as error:
            if request.path.startswith(("/v1/", "/tokenize", "/detokenize")):
                service.metrics.count("", "openai", error.code)
            raise

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                check_credentials(request)
            with Connection.of(request).busy():
                return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            service.metrics.count("", "openai", "RESOURCE_EXHAUSTED")
            return refusal(413, f"The body is over the limit of {max_body} bytes")
        except web.HTTPException as error:
            problem = f"{error.reason}: {request.method} {request.path[:200]}"
            return refusal(error.status, f"{problem}. The routes are: {listing}")
        except web.RequestPayloadError:
            return refusal(400, "The body does not match its length")
        except Exception as error:
            failure = for_client(error)
            forget_frames(error)
            return error_response(failure)

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(request: web.Request) -> web.Response:
        if service.ready:
            return web.Response(text="ready\n")
        return web.Response(status=503, text="draining\n" if service.draining else "not ready\n")

    async def metrics(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    models = Models(service)
    routes = [
        web.get("/healthz", healthz),
        web.get("/readyz", readyz),
        web.get("/health", readyz),
        web.get("/metrics", metrics),
        web.get("/v1/models", models.list_all),
        web.get("/v1/models/{name:.+}", models.retrieve),
        web.post("/v1/completions", endpoint(service, CompletionBody, complete)),
        web.post("/v1/chat/completions", endpoint(service, ChatBody, complete_chat)),
        web.post("/v1/responses", endpoint(service, ResponsesBody, respond)),
        web.post("/tokenize", endpoint(service, TokenizeBody, tokenize)),
        web.post("/detokenize", endpoint(service, DetokenizeBody, detokenize)),
    ]
    listing = ", ".join(f"{route.method} {route.path}".replace(":.+", "") for route in routes)
    app = web.Application(middlewares=[guard], client_max_size=max_body)
    app.add_routes(routes)
    allow_origins(app, settings.cors_origins)
    return app
