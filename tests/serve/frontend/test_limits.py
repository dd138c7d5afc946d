"""Overload, clients that leave, and the log of slow requests."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPSConnection
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from prometheus_client import CollectorRegistry

from serve.errors import DeadlineExceeded, InvalidArgument, ResourceExhausted
from serve.frontend.admission import Admission
from serve.frontend.call import Call
from serve.frontend.slow_log import SlowLog, SlowRequest
from serve.metrics.requests import RequestMetrics
from serve.stubs import warmserve_pb2 as pb
from serve.stubs.warmserve_pb2_grpc import InferenceStub
from tests.serve.frontend.helpers import ADMIN_KEY, KEY, TIMEOUT, tensor
from tests.servers import wait_for

WITH_KEY = {"authorization": f"Bearer {KEY}"}


@contextmanager
def paused(guarded):
    """Freezes the text model's replica, so that its requests stay where they are."""
    with guarded.client(ADMIN_KEY) as client:
        model = next(model for model in client.status().models if model.name == "llama")
    replica = psutil.Process(model.replicas[0].pid)
    replica.suspend()
    try:
        yield
    finally:
        replica.resume()


def admitted(guarded):
    return guarded.metrics().total("admitted_requests", model="llama")


def wait_until_admitted(guarded, count):
    wait_for(lambda: admitted(guarded) == count, f"{count} admitted requests")


def ended(guarded, code):
    return guarded.metrics().total("requests_total", model="llama", code=code)


def test_a_full_queue_refuses_at_once_and_starves_no_other_model(guarded):
    assert guarded.metrics().total("admitted_requests_limit", model="llama") == 3
    with guarded.client() as client, guarded.triton() as oip, ThreadPoolExecutor(3) as pool:
        with paused(guarded):
            queued = [pool.submit(client.generate, "Hello", max_tokens=1) for _ in range(3)]
            wait_until_admitted(guarded, 3)
            # Admission comes first, so not even this request's mistake is noticed.
            with pytest.raises(ResourceExhausted, match="the limit is 3"):
                client.generate("Hello", top_p=7)
            assert guarded.http("/v1/completions", {"prompt": "Hello"})[0] == 429
            inputs = [tensor("input_0", np.ones((1, 4), "f4")), tensor("input_1", np.int16([4]))]
            assert oip.infer("pair", inputs, headers=WITH_KEY).as_numpy("output_1") == [8]
        assert all(pending.result().tokens for pending in queued)
    wait_until_admitted(guarded, 0)
    assert guarded.metrics().total("admitted_bytes") == 0


def test_more_choices_than_the_queue_holds_take_turns_beside_other_requests(guarded):
    body = {"prompt": ["Hello"] * 320, "max_tokens": 1}
    with guarded.client() as client, ThreadPoolExecutor(2) as pool:
        with paused(guarded):
            other = pool.submit(client.generate, "Hello", max_tokens=1)
            wait_until_admitted(guarded, 1)
            many = pool.submit(guarded.http, "/v1/completions", body)
            wait_for(lambda: many.done() or admitted(guarded) == 3, "it to take its places")
        status, reply = many.result()
        assert other.result().tokens
    assert (status, len(json.loads(reply)["choices"])) == (200, 320)


def test_a_limit_that_falls_takes_nothing_from_an_admitted_request():
    series = RequestMetrics(CollectorRegistry()).of("llama")
    admission = Admission("llama", 100, series)
    model = SimpleNamespace(name="m", card=None)
    large, small = (Call(id, model, None, admission, series, None) for id in ("large", "small"))
    admission.max_requests = 5
    large.reserve(requests=4)
    small.reserve(requests=1)
    admission.max_requests = 3
    large.reserve(size=10)
    assert admission.requests == 5


def test_slow_readers_stall_nobody_and_their_updates_are_merged(guarded):
    prompt = list(range(60))
    sampling = {"max_tokens": 100, "ignore_eos": True, "prompt_logprobs": 20}
    request = pb.GenerateRequest(prompt_tokens=prompt, sampling=sampling)
    # The first reply alone is over this window, so the server's very first write waits.
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]

    def computed():
        return guarded.metrics().total("batch_size_sum", model="llama")

    before = computed()
    with guarded.channel(narrow) as channel, guarded.client() as client:
        generate = InferenceStub(channel).Generate
        # As many as the replica runs at once.
        unread = [generate(request, TIMEOUT, tuple(WITH_KEY.items())) for _ in range(2)]
        wait_for(lambda: computed() - before >= 200, "the replica to finish the unread streams")
        wanted = client.generate(prompt, **sampling).tokens
        wait_until_admitted(guarded, 2)
        for replies in map(list, unread):
            assert [token for reply in replies for token in reply.tokens] == wanted
            assert len(replies) <= 2
    wait_until_admitted(guarded, 0)


def test_bytes_are_bounded(guarded):
    with guarded.client() as client:
        with pytest.raises(ResourceExhausted, match=r"524288 \(max_queue_bytes"):
            client.generate("x" * 600_000)
        with pytest.raises(ResourceExhausted, match="1048576"):
            client.generate("x" * 1_100_000)
        with pytest.raises(ResourceExhausted, match="max_queue_bytes"):
            client.generate("x", max_tokens=200, logprobs=20)
    assert guarded.http("/v1/completions", {"prompt": "x" * 1_100_000})[0] == 413


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "x" * 600_000},
        {"prompt": "x", "n": 49, "logprobs": 20},
        {"prompt": "x", "user": [[]] * 5000},
    ],
    ids=["prompt", "logprobs", "user"],
)
def test_what_can_never_fit_is_not_told_to_retry(guarded, body):
    status, reply = guarded.http("/v1/completions", body)
    assert status == 400
    assert b"the limit is 524288 (max_queue_bytes)" in reply


def test_an_oversized_message_is_counted(guarded):
    def refused():
        labels = {"model": "", "protocol": "grpc", "code": "RESOURCE_EXHAUSTED"}
        return guarded.metrics().total("requests_total", **labels)

    before = refused()
    with guarded.client() as client:
        for call in client.generate, lambda text: client.classify(text.encode()):
            with pytest.raises(ResourceExhausted, match="1048576"):
                call("x" * 1_100_000)
    wait_for(lambda: refused() == before + 2, "both to be counted", timeout=30)


def test_a_deadline_frees_its_place(guarded):
    before = ended(guarded, "DEADLINE_EXCEEDED")
    with guarded.client(timeout=2) as client, paused(guarded):
        with pytest.raises(DeadlineExceeded):
            client.generate("Hello")
        wait_until_admitted(guarded, 0)
    assert ended(guarded, "DEADLINE_EXCEEDED") == before + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_cancels(guarded, stream):
    before = ended(guarded, "CANCELLED")
    address = guarded.url.removeprefix("https://")
    connection = HTTPSConnection(address, context=guarded.context(), timeout=TIMEOUT)
    with paused(guarded):
        with closing(connection):
            body = json.dumps({"prompt": "Hello", "n": 2, "stream": stream})
            connection.request("POST", "/v1/completions", body, WITH_KEY)
            wait_until_admitted(guarded, 2)
        wait_until_admitted(guarded, 0)
    assert ended(guarded, "CANCELLED") == before + 1


def test_a_slow_request_is_logged_with_its_stages_but_no_prompt_or_key(guarded):
    with guarded.client() as client:
        with pytest.raises(InvalidArgument):
            client.generate("a secret prompt", stop=["a secret stop" * 100])
        client.generate("a secret prompt", max_tokens=2, request_id='the "slow" one')
    line = json.loads(guarded.server.wait_for_log(r'.*slow\\" one.*')[0])
    assert line["request_id"] == 'the "slow" one'
    stages = dict(word.split("=") for word in line["message"].split() if "=" in word)
    assert (stages["model"], stages["code"]) == ("llama", "OK")
    assert stages.keys() >= {"total", "decode", "queue", "transport", "compute", "replica"}
    assert stages["replica"].startswith("llama")
    for secret in "secret", KEY, ADMIN_KEY:
        assert secret not in guarded.server.log()


def test_a_hundred_slow_requests_make_two_warnings(caplog):
    async def be_slow():
        slow = SlowLog(interval=0.01)
        for n in range(100):
            slow.add(SlowRequest(n % 50, f"id{n}", f"total={n % 50}s"))
        await asyncio.sleep(0.1)

    asyncio.run(be_slow())
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
        "Slow request: total=0s",
        "Slow request: total=49s, the slowest of 99 in 0.01 s",
    ]
