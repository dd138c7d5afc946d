"""Java's client offers an upgrade to HTTP/2 with each request. aiohttp 3.10.0 lost its body."""

import http.client
import json
from contextlib import closing

OFFER = {
    "Connection": "Upgrade, HTTP2-Settings",
    "Upgrade": "h2c",
    "HTTP2-Settings": "AAMAAABk",  # At most 100 streams.
    "Content-Type": "application/json",
}


def test_requests_that_offer_an_upgrade_are_answered_on_one_connection(server):
    address = server.http_url.removeprefix("http://")
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        for prompt in ([1, 2, 3], [4, 5]):
            body = {"model": "llama", "prompt": prompt, "max_tokens": 1}
            connection.request("POST", "/v1/completions", json.dumps(body), OFFER)
            response = connection.getresponse()
            assert response.status == 200
            assert json.load(response)["usage"]["prompt_tokens"] == len(prompt)
