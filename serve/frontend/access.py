"""Who may call what: bearer keys, and the certificates of TLS."""

import hmac
import ssl
from enum import Enum, auto
from pathlib import Path

import grpc

from serve.errors import FailedPrecondition, PermissionDenied, Unauthenticated
from serve.settings import ServerSettings


class Level(Enum):
    PROBE = auto()
    INFERENCE = auto()
    ADMIN = auto()


class Keys:
    def __init__(self, settings: ServerSettings, on_loopback: bool) -> None:
        self._api_keys = [key.get_secret_value().strip().encode() for key in settings.api_keys]
        admin_key = settings.admin_key
        self._admin_key = (
            None if admin_key is None else admin_key.get_secret_value().strip().encode()
        )
        self._on_loopback = on_loopback
        # A secret that failed to mount must not leave the server open.
        names_none = "api_keys" in settings.model_fields_set and not self._api_keys
        if names_none or b"" in (*self._api_keys, self._admin_key):
            raise FailedPrecondition("api_keys or admin_key has an empty key. Set it or remove it.")
        if self._admin_key in self._api_keys:
            raise FailedPrecondition("admin_key is also one of api_keys. Give it its own value.")

    def check(self, level: Level, authorization: str, over_http: bool = False) -> bool:
        """Raises unless this `authorization` header reaches `level`. True for an admin."""
        if level is Level.PROBE:
            return False
        scheme, _, text = authorization.partition(" ")
        key = text.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
        if self._admin_key is not None and hmac.compare_digest(key, self._admin_key):
            return True
        is_known = any(hmac.compare_digest(key, known) for known in self._api_keys)
        needs_key = self._api_keys or (level is Level.ADMIN and self._admin_key is not None)
        if needs_key and not is_known:
            raise Unauthenticated(
                "The key is wrong" if key else "This call needs a key: 'Authorization: Bearer KEY'"
            )
        # Loopback proves nothing of HTTP: it is where a proxy forwards to, and a web page can post.
        is_admin = self._admin_key is None and self._on_loopback and not over_http
        if level is Level.ADMIN and not is_admin:
            if self._admin_key is not None:
                raise PermissionDenied("This call needs the admin key")
            why = "this one came over HTTP" if over_http else "the server is not bound to loopback"
            raise PermissionDenied(f"Admin calls are off: {why}, and there is no admin_key")
        return is_admin


class Certificates:
    """The server's TLS identity, for both ports. Raises FailedPrecondition for bad files."""

    def __init__(self, cert: Path, key: Path, client_ca: Path | None) -> None:
        self.http = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # The empty password makes an encrypted key fail, where OpenSSL would prompt.
            self.http.load_cert_chain(cert, key, password="")
            if client_ca:
                self.http.load_verify_locations(client_ca)
                # A kubelet has no certificate, so each route but the probes insists on one.
                self.http.verify_mode = ssl.CERT_OPTIONAL
            self.grpc = grpc.ssl_server_credentials(
                [(key.read_bytes(), cert.read_bytes())],
                root_certificates=client_ca.read_bytes() if client_ca else None,
                require_client_auth=client_ca is not None,
            )
        except OSError as error:
            files = ", ".join(str(path) for path in (cert, key, client_ca) if path)
            raise FailedPrecondition(
                f"TLS cannot use {files} ({error}). Give PEM files, with an unencrypted key that "
                "matches the certificate."
            ) from None

    @classmethod
    def of(cls, settings: ServerSettings) -> "Certificates | None":
        if settings.tls_cert and settings.tls_key:
            return cls(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        if settings.tls_cert or settings.tls_key or settings.tls_client_ca:
            raise FailedPrecondition("TLS needs both tls_cert and tls_key. Set the missing one.")
        return None
