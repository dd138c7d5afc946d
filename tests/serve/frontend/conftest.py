import ssl
from dataclasses import dataclass
from pathlib import Path

import gevent.ssl
import grpc
import openai
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
import trustme
import yaml

from serve.client import Client, Tls
from tests.serve.frontend.helpers import ADMIN_KEY, KEY, TIMEOUT, http
from tests.servers import Metrics, Server, start_server

MODULE = """
import torch

class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, values, count):
        return self.linear(values), count * 2
"""


@dataclass
class Guarded:
    server: Server
    tls: Tls

    @property
    def url(self):
        return self.server.http_url.replace("http:", "https:")

    def client(self, key=KEY, timeout=TIMEOUT):
        return Client(self.server.address, key=key, tls=self.tls, timeout=timeout)

    def triton(self):
        return triton.InferenceServerClient(
            self.server.address,
            ssl=True,
            root_certificates=self.tls.ca,
            private_key=self.tls.key,
            certificate_chain=self.tls.cert,
        )

    def rest(self):
        return triton_http.InferenceServerClient(
            self.url.removeprefix("https://"),
            ssl=True,
            ssl_options={"ca_certs": self.tls.ca},
            ssl_context_factory=lambda cafile=None: self.context(module=gevent.ssl),
            network_timeout=TIMEOUT,
        )

    def channel(self, options=()):
        files = (Path(file).read_bytes() for file in (self.tls.ca, self.tls.key, self.tls.cert))
        credentials = grpc.ssl_channel_credentials(*files)
        return grpc.secure_channel(self.server.address, credentials, options)

    def context(self, with_certificate=True, module=ssl):
        context = module.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(self.tls.ca)
        if with_certificate:
            context.load_cert_chain(self.tls.cert, self.tls.key)
        return context

    def http(self, path, body=None, key=KEY, with_certificate=True):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return http(self.url + path, body, headers, self.context(with_certificate))

    def metrics(self):
        return Metrics(self.http("/metrics")[1].decode())


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, tiny_llama, cache_dir):
    """A server behind mutual TLS and keys, with tight limits, a text model and a user's module."""
    folder = tmp_path_factory.mktemp("guarded")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in "server", "client":
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "pair.py").write_text(MODULE)
    inputs = [{"shape": [4]}, {"shape": [], "dtype": "int16"}]
    config = {
        "tls_cert": "server.pem",
        "tls_key": "server.key",
        "tls_client_ca": "ca.pem",
        "api_keys": ["another", KEY],
        "admin_key": ADMIN_KEY,
        "cors_origins": ["HTTPS://Chat.example.com:443/"],
        "max_message": "1MiB",
        "max_queue_bytes": "512KiB",
        "max_queue": 1,
        "slow_request": 1e-6,
        "log_format": "json",
        "backend": "native",
        "warm": "none",
        "on_unwarmed": "eager",
        "models": {
            "llama": {"source": str(tiny_llama), "max_batch": 2},
            "pair": {"factory": "pair:Pair", "inputs": inputs, "buckets": [2], "scheme": "none"},
        },
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with start_server("--config", folder / "config.yaml", "--cache-dir", cache_dir) as server:
        files = (str(folder / name) for name in ("ca.pem", "client.pem", "client.key"))
        yield Guarded(server, Tls(*files))


@pytest.fixture(scope="session")
def stack_client(stack):
    with Client(stack.address, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="session")
def stack_api(stack):
    with _openai(stack) as api:
        yield api


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address, timeout=TIMEOUT) as client:
        yield client


@pytest.fixture(scope="session")
def api(server):
    with _openai(server) as api:
        yield api


def _openai(server):
    url = f"{server.http_url}/v1"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=TIMEOUT)


@pytest.fixture(scope="session")
def llama(client):
    return next(model for model in client.status().models if model.name == "llama")


@pytest.fixture
def oip(server):
    with triton.InferenceServerClient(server.address) as oip:
        yield oip


@pytest.fixture
def rest(server):
    address = server.http_url.removeprefix("http://")
    with triton_http.InferenceServerClient(address, network_timeout=TIMEOUT) as rest:
        yield rest
