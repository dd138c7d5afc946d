"""Whole runs against the stub."""

import asyncio
import html
import json
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading

import pytest
import trustme
from aiohttp import web
from typer.testing import CliRunner

from loadtest import runner, scrape
from loadtest.cli import app
from loadtest.errors import LoadTestError
from loadtest.settings import RunSettings
from tests.loadtest.stub import Stub, error


@pytest.fixture(autouse=True)
def quick_scrapes(monkeypatch):
    monkeypatch.setattr(scrape, "PERIOD", 0.05)


@pytest.fixture
def stub():
    with Stub().running() as stub:
        yield stub


def run(*stubs, **settings):
    targets = [stub.url for stub in stubs]
    return asyncio.run(runner.run(RunSettings(target=targets, **settings)))


def short(*stubs, **settings):
    return run(*stubs, **{"concurrency": 2, "requests": 10, "output_tokens": 2} | settings)


def invoke(stub, *args):
    load = ["--concurrency", "1", "--requests", "10", "--output-tokens", "2"]
    result = CliRunner().invoke(
        app, ["run", "--target", stub.url, *load, *map(str, args)], catch_exceptions=False
    )
    return result


def test_the_default_load_has_three_stages(stub):
    results = run(stub, duration=0.1)
    (series,) = results.series
    assert [stage.load.concurrency for stage in series.stages] == [1, 4, 16]
    assert sum(stage.summary.requests for stage in series.stages) == len(stub.served)
    assert all(body["ignore_eos"] and 32 <= body["max_tokens"] <= 96 for body in stub.bodies)
    assert not results.failures


def test_targets_share_the_load_or_each_take_all_of_it(stub):
    with Stub().running() as other:
        (series,) = short(stub, other).series
        assert (len(stub.served), len(other.served), len(series.targets)) == (5, 5, 2)
        assert len(short(stub, other, separately=True).series) == 2
        assert (len(stub.served), len(other.served)) == (15, 15)


def test_prompts_are_sent_as_they_are_written(stub, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}]
    path = tmp_path / "prompts.jsonl"
    path.write_text(json.dumps({"prompt": "Hi", "max_tokens": 3}) + json.dumps({"messages": chat}))
    (series,) = short(stub, prompts=path, requests=2, concurrency=1).series
    first, second = stub.bodies
    assert (first["prompt"], first["max_tokens"], "ignore_eos" in first) == ("Hi", 3, False)
    assert (second["messages"], second["max_tokens"]) == (chat, 2)
    assert [len(s.reply.arrivals) for s in series.stages[0].recording.samples] == [3, 2]


def test_a_trace_is_replayed_on_time_up_to_the_duration(stub, tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("time,input_len,output_len\n5,40,4\n7,5000,8\n3605,1,1\n")
    (series,) = run(stub, trace=path, time_scale=0.1, length_scale=0.5, duration=0.3).series
    recording = series.stages[0].recording
    assert sorted(s.due - recording.started for s in recording.samples) == pytest.approx([0, 0.2])
    assert sorted(len(body["prompt"].split()) for body in stub.bodies) == [20, 997]
    assert "shortened to fit" in series.notes[0]


def test_only_what_the_model_did_during_the_run_is_reported(stub):
    def before(number):
        stub.batches.labels("stub").observe(1 if number <= 4 else 6)
        if number == 3:
            stub.recompiles.labels("stub", "shape").observe(2.5)
            stub.recompiles.labels("other", "shape").observe(9)
            stub.misses.labels("stub", "warmup").observe(1)
        if number in (5, 6):
            stub.misses.labels("stub", "serving").observe(0.01)

    stub.recompiles.labels("stub", "shape").observe(7)
    stub.before = before
    results = short(stub, max_recompiles=0, max_misses=2)
    activity = results.series[0].stages[0].activity
    assert (activity.mean_batch_size, activity.batch_sizes) == (4, {"1": 4, "5-8": 6})
    assert [(m.count, m.seconds) for m in activity.marks if m.kind == "recompile"] == [(1, 2.5)]
    assert activity.count("miss") == 2
    assert results.failures == ["stub: recompiles: 1, over 0"]


def test_a_limit_that_cannot_be_checked_does_not_pass(stub):
    stub.batches.clear()
    assert "no warmserve metrics" in short(stub).series[0].notes[0]
    with pytest.raises(LoadTestError, match="Cannot count recompiles"):
        short(stub, max_recompiles=0)


def test_a_sweep_stays_below_the_capacity():
    # One slot of 50 ms carries at most 20 a second, and a stage at 40 breaks the objective.
    with Stub(first_token=0.05, slots=1).running() as stub:
        results = run(stub, sweep=True, rate=40, duration=0.4, max_p99="300ms", output_tokens=1)
    (series,) = results.series
    assert series.stages[0].breaches
    assert series.best.summary.latency.p99 <= 0.3 and series.best.load.rate < 40
    assert not results.failures


@pytest.mark.parametrize(
    ("response", "code"),
    [
        (lambda: error(429, "Full."), "HTTP 429"),
        (lambda: web.Response(text='data: {"choices": [{"text": "a"}]}\n\n'), "BAD_REPLY"),
        (lambda: web.Response(text="data: [1]\n\n"), "BAD_REPLY"),
        (lambda: web.Response(text='data: {"error": {"message": "Lost."}}\n\n'), "STREAM_ERROR"),
    ],
)
def test_a_broken_answer_is_an_error(stub, response, code):
    stub.before = lambda number: response()
    results = short(stub, requests=2)
    assert results.series[0].stages[0].summary.errors == {code: 2}
    assert results.failures == ["stub: at 2 clients, no request was answered"]


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        (["--max-errors", "1", "--max-p99", "1m", "--max-recompiles", "0"], 0),
        (["--max-errors", "10%"], 0),
        (["--max-errors", "9.9%"], 1),
        (["--max-errors", "0"], 1),
        (["--max-p99", "4ms"], 1),
        (["--max-first-token", "4ms"], 1),
        (["--min-throughput", "201"], 1),
    ],
)
def test_thresholds_set_the_exit_code(stub, limit, code):
    stub.before = lambda number: error(503, "Later.") if number == 4 else None
    result = invoke(stub, *limit, "--json", "-")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["passed"]) == (code, code == 0)
    assert document["series"][0]["stages"][0]["errors"] == {"HTTP 503": 1}
    assert "1 × HTTP 503: Later." in result.stderr


def test_no_high_percentile_is_shown_of_a_few_requests(stub, tmp_path):
    result = invoke(stub, "--max-p99", "1ms", "--html", tmp_path / "r.html")
    row = next(line for line in result.stdout.splitlines() if line.startswith("1 client "))
    assert re.search(r"s +- +- +[\d.]+ m?s *$", row)
    assert "with a p50 of" in result.stdout and "taken as the slowest of 10" in result.stdout
    legend = re.findall(r"<text[^>]*>(p\d\d)</text>", (tmp_path / "r.html").read_text())
    assert legend == ["p50"]


def test_the_report_is_self_contained_and_keeps_text_as_text(tmp_path):
    name, message = "<b>[red]$x^$", "<script>alert(1)</script> [/bold]\x1b[2J"

    def before(number):
        if number == 4:
            stub.recompiles.labels(name, "shape").observe(1)
            stub.misses.labels(name, "serving").observe(1)
            return error(500, message)

    with Stub(name).running() as stub:
        stub.before = before
        result = invoke(stub, "--html", tmp_path / "a/r.html", "--plot", tmp_path / "p.png")
    assert name in result.stdout and "[/bold]" in result.stdout and "\x1b[2J" not in result.stdout
    page = (tmp_path / "a/r.html").read_text()
    assert "<script" not in page and "<b>" not in page
    assert "<script>alert(1)</script>" in html.unescape(page)
    assert all(
        link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="(.*?)"', page, re.S)
    )
    drawn = html.unescape(" ".join(re.findall(r"<text[^>]*>(.*?)</text>", page)))
    for text in ("against throughput", "over time", "recompile", "oneDNN miss"):
        assert text in drawn
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_ctrl_c_still_reports(stub):
    reached = threading.Event()

    def before(number):
        if number == 6:
            stub.first_token = 600
            reached.set()

    stub.before = before
    command = [sys.executable, "-m", "loadtest", "run", "--target", stub.url, "--json", "-"]
    with subprocess.Popen([*command, "--duration", "2m"], stdout=subprocess.PIPE) as process:
        try:
            assert reached.wait(120)
            process.send_signal(signal.SIGINT)
            document = json.loads(process.communicate(timeout=120)[0])
        finally:
            process.kill()
    (stage,) = document["series"][0]["stages"]
    assert (process.returncode, document["interrupted"], stage["requests"]) == (130, True, 5)
    assert any("1 in flight" in warning for warning in stage["warnings"])


def test_mutual_tls_and_a_key(tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    ca, client = tmp_path / "ca.pem", tmp_path / "client.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(client)

    with Stub(key="sesame").running(context) as stub:
        (stage,) = short(stub, ca=ca, client_cert=client, key="sesame").series[0].stages
        assert (stage.summary.failed, len(stub.served)) == (0, 10) and stage.activity
        with pytest.raises(LoadTestError, match=r"HTTP 401.*--key"):
            short(stub, ca=ca, client_cert=client)
        with pytest.raises(LoadTestError, match="certificate verify failed"):
            short(stub, client_cert=client, key="sesame")


@pytest.mark.parametrize("scheme", ["", "oip://", "http://"])
def test_a_server_that_is_not_there_gets_a_remedy(scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings = RunSettings(target=f"{scheme}127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(LoadTestError, match=r"UNAVAILABLE.*`warmserve run MODEL`"):
            asyncio.run(runner.run(settings))


def test_a_workload_that_fits_no_model_is_refused(stub):
    with pytest.raises(LoadTestError, match="for a vision model, but stub is a text model"):
        run(stub, image_size="32")
    with pytest.raises(LoadTestError, match=r"no model 'stab', only \['stub'\]"):
        run(stub, model="stab")
