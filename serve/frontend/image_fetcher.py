"""Downloads pictures, and only from the hosts that the operator has named."""

import asyncio
from collections.abc import Callable, Collection
from importlib.metadata import version

import aiohttp
from yarl import URL

from serve.errors import InvalidArgument
from serve.metrics.requests import FetchOutcome, RequestMetrics
from serve.tasks.validation import brief

MAX_BYTES = 32 << 20
MAX_SECONDS = 10.0  # For one picture, with its redirects.
MAX_REDIRECTS = 5
MAX_URL_LENGTH = 8192
_AT_ONCE = 32  # In a frontend. Their sockets are among the files that it keeps for itself.
_REDIRECTS = (301, 302, 303, 307, 308)


class _Failure(InvalidArgument):
    def __init__(self, outcome: FetchOutcome, problem: str) -> None:
        super().__init__(problem)
        self.outcome = outcome


class ImageFetcher:
    def __init__(self, hosts: Collection[str], metrics: RequestMetrics) -> None:
        """Each of `hosts` is HOST or *.DOMAIN, with any port unless :PORT follows."""
        self._hosts = [URL(f"//{host}") for host in hosts]
        self._metrics = metrics
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._session: aiohttp.ClientSession | None = None

    async def fetch(self, url: str, model: str, reserve: Callable[[int], None]) -> bytes:
        """The file, or InvalidArgument. `reserve` is told of each piece before it is kept."""
        try:
            file = await self._fetch(url, reserve)
        except _Failure as failure:
            self._metrics.count_fetch(model, failure.outcome)
            raise
        self._metrics.count_fetch(model, "ok")
        return file

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _fetch(self, text: str, reserve: Callable[[int], None]) -> bytes:
        url = self._allowed(text)
        try:
            async with self._turns, asyncio.timeout(MAX_SECONDS):
                for _ in range(1 + MAX_REDIRECTS):
                    async with self._client().get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await _read(reply, reserve)
                        url = self._allowed(reply.headers["Location"], redirected_from=url)
        except TimeoutError:
            problem = f"did not arrive within {MAX_SECONDS:g} s, the limit"
            raise _Failure("timeout", problem) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Its text may hold addresses of the server's network.
            problem = f"could not be fetched from {brief(url.host)} ({type(error).__name__})"
            raise _Failure("failed", problem) from None
        raise _Failure("failed", f"redirects more than {MAX_REDIRECTS} times, the limit")

    def _allowed(self, text: str, redirected_from: URL | None = None) -> URL:
        """The URL is parsed once, so what is checked is what is requested."""

        def refuse(problem: str) -> _Failure:
            return _Failure("refused", f"{'redirects to' if redirected_from else 'is'} {problem}")

        if len(text) > MAX_URL_LENGTH:
            raise refuse(f"a URL of {len(text)} characters, and the limit is {MAX_URL_LENGTH}")
        try:
            url = redirected_from.join(URL(text)) if redirected_from else URL(text)
            is_web = url.scheme in ("http", "https") and url.host and url.port
        except ValueError:
            is_web = False
        if not is_web:
            raise refuse(f"{brief(text)}, which is not a valid http or https URL")
        if "@" in url.raw_authority:
            raise refuse("a URL with a user or a password, which is not supported")
        if not any(_matches(host, url) for host in self._hosts):
            raise refuse(
                f"a URL on {brief(url.raw_authority)}, which is not among the server's "
                "image_hosts. Send the picture as a data URL, or name the host in --image-hosts"
            )
        return url

    def _client(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            headers={
                "User-Agent": f"warmserve/{version('warmserve')}",
                "Accept-Encoding": "identity",
            },
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),  # One client's cookie must not serve another.
            trust_env=False,  # No proxy, and no ~/.netrc.
        )
        return self._session


def _matches(allowed: URL, url: URL) -> bool:
    pattern, host = allowed.raw_host or "", (url.raw_host or "").removesuffix(".")
    fits = host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
    return fits and allowed.explicit_port in (None, url.port)


async def _read(reply: aiohttp.ClientResponse, reserve: Callable[[int], None]) -> bytes:
    if reply.status != 200:
        raise _Failure("failed", f"got the status {reply.status} from {brief(reply.url.host)}")
    if (encoding := reply.headers.get("Content-Encoding", "").lower()) not in ("", "identity"):
        raise _Failure("failed", f"came with the Content-Encoding {brief(encoding)}, unasked")
    file = bytearray()
    _check_size(reply.content_length or 0)
    async for piece in reply.content.iter_any():
        _check_size(len(file) + len(piece))
        reserve(len(piece))
        file += piece
    return bytes(file)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise _Failure("too_large", f"has more than {MAX_BYTES} bytes, the limit")
