"""Pictures by URL. Every URL here, refused or not, is of a server that these tests start."""

import asyncio
import base64
import gzip
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, quote_from_bytes, unquote

import pytest
from prometheus_client import CollectorRegistry
from pydantic import ValidationError
from yarl import URL

from serve.errors import InvalidArgument, ResourceExhausted
from serve.frontend import image_fetcher
from serve.frontend.image_fetcher import ImageFetcher
from serve.metrics.requests import RequestMetrics
from serve.settings import ServerSettings
from tests.serve.frontend.helpers import data_url, picture, post, rest_tensor, tensor

FILE = picture() + b"\0" * ((1 - len(picture())) % 3)  # So that its base64 is padded.
BASE64 = base64.b64encode(FILE).decode()


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        name, _, argument = self.path[1:].partition("/")
        with suppress(ConnectionError):
            getattr(self, name, self.absent)(unquote(argument))

    def send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def cat(self, _):
        self.send(200, FILE, Set_Cookie="visitor=1; Path=/")

    def absent(self, _):
        self.send(404, b"a secret")

    def to(self, location):
        self.send(302, Location=location)

    def hops(self, count):
        self.to(f"/hops/{int(count) - 1}" if int(count) > 1 else "../cat")

    def page(self, _):
        self.send(200, b"<html>a secret</html>")

    def packed(self, _):
        self.send(200, gzip.compress(FILE), Content_Encoding="gzip")

    def short(self, _):
        self.send(200, FILE, Content_Length=len(FILE) + 1)

    def huge(self, _):
        self.send(200, Content_Length=1 << 40)

    def unannounced(self, _):
        self.send(200, bytes(image_fetcher.MAX_BYTES + 1))

    def trickle(self, _):
        self.send(200)
        while not self.server.closing.wait(0.02):
            self.wfile.write(b"\0")

    def log_message(self, *args):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.seen, site.closing = [], threading.Event()
        site.url = f"http://127.0.0.1:{site.server_port}"
        site.alias = f"localhost:{site.server_port}"  # The shared server does not allow this name.
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.closing.set()
        site.shutdown()


def embed(server, *urls):
    body = {"model": "vit", "input": [{"image": url} for url in urls]}
    status, reply = post(server, "/v1/embeddings", body)
    assert status in (200, 400)
    return [each["embedding"] for each in reply["data"]] if status == 200 else reply["error"]


def fetch(hosts, *urls, reserve=lambda size: None):
    async def run():
        allowed = ServerSettings(image_hosts=hosts).image_hosts
        fetcher = ImageFetcher(allowed, RequestMetrics(CollectorRegistry()))
        try:
            return [await fetcher.fetch(url, "vit", reserve) for url in urls]
        finally:
            await fetcher.close()

    return asyncio.run(run())


def test_data_urls_as_people_write_them(server, client):
    assert BASE64.endswith("==")
    assert "+" in BASE64
    forms = [
        data_url(FILE),
        data_url(FILE).rstrip("="),
        f" DATA:Image/JPEG;charset=utf-8;BASE64, {BASE64}\n",
        "data:;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        "data:application/octet-stream;base64," + base64.urlsafe_b64encode(FILE).decode(),
        "data:image/png;base64," + quote(BASE64, safe=""),
        "data:image/png," + quote_from_bytes(FILE, safe="="),
        BASE64,
    ]
    wanted = pytest.approx(list(client.embed(FILE).embeddings[0].values), rel=1e-6)
    assert embed(server, *forms) == [wanted] * len(forms)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png;base64", "no comma"),
        (f"data:image/png;base64,b'{BASE64}'", "not valid base64"),
        ("data:image/png;base64,", "empty|not one of"),
        ("data:text/plain,Hello", "not one of JPEG"),
        ("cat.png", "must be a data URL"),
        ("", "must be a data URL"),
        ("http://", "not a valid http"),
    ],
    ids=range(7),
)
def test_a_bad_url_is_named(server, url, message):
    error = embed(server, data_url(FILE), url)
    assert error["param"] == "input[1]"
    assert any(each in error["message"] for each in message.split("|"))


def test_no_file_of_the_server_is_read(server, site, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(FILE)
    for url in str(path), path.as_uri():
        assert "must be a data URL" in embed(server, url)["message"]
    assert "not a valid http" in embed(server, f"{site.url}/to/{quote(path.as_uri())}")["message"]


def test_a_picture_is_fetched_once_and_counted(server, site, oip, rest):
    def fetched():
        return server.metrics().total("image_fetches_total", model="vit", outcome="ok")

    before, cat = fetched(), f"{site.url}/cat"
    vectors = embed(server, cat, data_url(picture(1)), cat, f"{site.url}/hops/5", data_url(FILE))
    assert vectors[0] == vectors[2] == vectors[3] == vectors[4] != vectors[1]
    assert fetched() == before + 2

    for result in (
        oip.infer("vit", [tensor("image", [cat.encode(), FILE])]),
        rest.infer("vit", [rest_tensor("image", [cat, BASE64], binary=False)]),
    ):
        assert result.as_numpy("embedding").tolist() == [pytest.approx(vectors[0], rel=1e-6)] * 2


@pytest.mark.parametrize(
    ("path", "outcome", "message"),
    [
        ("absent", "failed", "got the status 404 from '127.0.0.1'"),
        ("hops/6", "failed", "redirects more than 5 times"),
        ("packed", "failed", "Content-Encoding 'gzip'"),
        ("short", "failed", "could not be fetched"),
        ("huge", "too_large", "more than 33554432 bytes"),
        ("unannounced", "too_large", "more than 33554432 bytes"),
        ("page", "ok", "not one of JPEG"),
    ],
)
def test_a_failed_fetch_is_named_and_counted(server, site, path, outcome, message):
    before = server.metrics().total("image_fetches_total", outcome=outcome)
    error = embed(server, data_url(FILE), f"{site.url}/{path}")
    assert error["param"] == "input[1]"
    assert message in error["message"]
    assert "secret" not in error["message"]
    metrics = server.metrics()
    assert metrics.total("image_fetches_total", outcome=outcome) == before + 1
    assert metrics.total("admitted_bytes") == 0


def test_another_host_is_never_asked_even_after_a_redirect(server, site):
    for url, message in [
        (f"http://{site.alias}/cat", "is a URL on 'localhost"),
        (f"http://127.0.0.1@{site.alias}/cat", "a user or a password"),
        (f"http://{site.alias}#@{site.url[7:]}/cat", "--image-hosts"),
        (f"{site.url}/to/" + quote(f"http://{site.alias}/cat"), "redirects to a URL on 'localhost"),
        (f"{site.url}/to/" + quote(f"//{site.alias}/cat"), "redirects to a URL on 'localhost"),
    ]:
        assert message in embed(server, url)["message"]
    assert [headers["Host"] for _, headers in site.seen] == [site.url[7:]] * 2


def test_nothing_is_fetched_for_a_request_that_cannot_be_served(server, site):
    url = f"{site.url}/cat"
    assert "1025 pictures, and the limit is 1024" in embed(server, *[url] * 1025)["message"]
    content = [{"type": "image_url", "image_url": {"url": url}}]
    body = {"messages": [{"role": "user", "content": content}]}
    error = post(server, "/v1/chat/completions", body)[1]["error"]
    assert error["param"] == "messages[0].content[0]"
    assert "'llama' takes only texts" in error["message"]
    assert not site.seen


def test_no_host_is_allowed_by_default_and_a_port_narrows_one(site):
    for hosts in ServerSettings().image_hosts, f"127.0.0.1:{site.server_port - 1}":
        with pytest.raises(InvalidArgument, match="not among the server's image_hosts"):
            fetch(hosts, f"{site.url}/cat")
    assert not site.seen
    assert fetch(f"example.com, {site.alias.upper()}", f"HTTP://{site.alias}/cat") == [FILE]


@pytest.mark.parametrize(
    ("host", "url", "allowed"),
    [
        ("*.example.com", "https://a.b.Example.com./", True),
        ("*.example.com", "https://example.com/", False),
        ("*.example.com", "https://badexample.com/", False),
        ("example.com", "https://example.com.test/", False),
        ("example.com", "https://a.example.com/", False),
        ("example.com:443", "https://example.com/", True),
        ("example.com:443", "http://example.com/", False),
        ("bücher.example", "http://xn--bcher-kva.example/", True),
        ("::1", "http://[0:0::1]:81/", True),
    ],
)
def test_which_hosts_match(host, url, allowed):
    """It compares names, and connects nowhere."""
    (setting,) = ServerSettings(image_hosts=host).image_hosts
    assert image_fetcher._matches(URL(f"//{setting}"), URL(url)) == allowed


@pytest.mark.parametrize("host", ["*", "https://example.com", "example.com/a", "a:70000", "[:]"])
def test_a_setting_that_is_no_host_is_refused(host):
    with pytest.raises(ValidationError, match="give HOST, HOST:PORT"):
        ServerSettings(image_hosts=host)


def test_the_time_limit_is_for_the_whole_picture(site, monkeypatch):
    monkeypatch.setattr(image_fetcher, "MAX_SECONDS", 0.3)
    with pytest.raises(InvalidArgument, match=r"did not arrive within 0\.3 s"):
        fetch("127.0.0.1", f"{site.url}/trickle")


def test_a_download_stops_where_its_model_has_no_room(site):
    def reserve(size):
        raise ResourceExhausted("full")

    with pytest.raises(ResourceExhausted, match="full"):
        fetch("127.0.0.1", f"{site.url}/trickle", reserve=reserve)


def test_no_proxy_credential_or_cookie_goes_along(site, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine localhost login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("http_proxy", site.url)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    assert fetch("localhost", *[f"http://{site.alias}/cat"] * 2) == [FILE] * 2
    for path, headers in site.seen:
        assert path == "/cat"  # A proxy is sent the whole URL.
        assert not {"Authorization", "Cookie"} & set(headers)
