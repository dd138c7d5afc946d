"""What every protocol offers to the load generator."""

import ssl
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from loadtest.errors import LoadTestError
from loadtest.requests import Model, Send

# For the calls that ask a server what it has. Requests under load have their own limit.
DISCOVERY_SECONDS = 15.0
BAD_REPLY = "BAD_REPLY"

_SCHEMES = ("grpc", "grpcs", "oip", "oips", "http", "https")


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str  # In brackets if it is an IPv6 address.
    port: int
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From `HOST:PORT`, which is warmserve's gRPC, or from a URL."""
        try:
            url = urlsplit(text if "://" in text else f"grpc://{text}")
            port = url.port or {"http": 80, "https": 443}.get(url.scheme, 8001)
        except ValueError as error:
            raise LoadTestError(f"Cannot read the address {text!r}: {error}.") from None
        if url.username or url.password:
            raise LoadTestError("An address cannot hold credentials. Use --key.")
        if url.scheme not in _SCHEMES or not url.hostname:
            schemes = ", ".join(f"{scheme}://" for scheme in _SCHEMES)
            raise LoadTestError(f"{text!r} is not HOST:PORT, nor a URL with one of {schemes}.")
        host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
        return cls(url.scheme, host, port, url.path.rstrip("/"))

    @property
    def tls(self) -> bool:
        return self.scheme.endswith("s")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}:{self.port}{self.path}"


@dataclass(frozen=True)
class Credentials:
    key: str | None = field(default=None, repr=False)
    ca: Path | None = None  # Default: the system's authorities.
    certificate: Path | None = None  # With `private_key`, for mutual TLS.
    private_key: Path | None = None

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}

    def ssl_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.certificate:
                context.load_cert_chain(self.certificate, self.private_key, password="")
        except OSError as error:
            files = ", ".join(str(f) for f in (self.ca, self.certificate, self.private_key) if f)
            raise LoadTestError(f"Cannot use {files} for TLS: {error.strerror}.") from None
        return context


class Target(ABC):
    """One server, open until its `async with` ends. A call that fails raises `RequestFailed`."""

    takes_chat = True

    def __init__(self, address: Address, credentials: Credentials) -> None:
        self.address = address
        self.credentials = credentials

    @abstractmethod
    async def model_names(self) -> list[str]:
        """The models that are ready."""

    @abstractmethod
    async def describe(self, name: str) -> Model: ...

    @abstractmethod
    def sender(self, model: Model) -> Send: ...

    @abstractmethod
    async def metrics_url(self) -> str | None:
        """Where warmserve's metrics are, if the server is one."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
