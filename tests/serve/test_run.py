"""`warmserve run` as a process: how it starts, fails and ends."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from quant.system import usable_cores
from serve.client import Client
from tests.servers import start_server, wait_for

UNCOMPILED = ("--scheme=none", "--backend=reference", "--warm=none", "--on-unwarmed=eager")


def family(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def alive(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def local_sockets(server):
    names = {c.laddr for process in family(server) for c in process.net_connections("unix")}
    return {name for name in names if name.startswith("@warmserve-")}


def test_models_on_one_machine_divide_its_cores_and_have_a_socket_each(server):
    with Client(server.address) as client:
        threads = [r.threads for model in client.status().models for r in model.replicas]
    assert threads == [max(1, usable_cores() // 2)] * 2
    wait_for(lambda: len(local_sockets(server)) == 2, "the frontend to ask for sockets", 60)


def test_ray_stays_on_loopback_behind_a_token_and_only_replicas_load_torch(server):
    processes = [psutil.Process(server.process.pid), *family(server)]
    listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) > 4
    assert {c.laddr.ip for c in listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    [head] = [process for process in processes if process.name() == "gcs_server"]
    [port] = {c.laddr.port for c in head.net_connections() if c.status == "LISTEN"}
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as no:
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=60)
    assert no.value.code() == grpc.StatusCode.UNAUTHENTICATED

    [controller] = [p for p in processes if "ray::Controller" in "".join(p.cmdline()[:1])]
    for process in (processes[0], controller):
        assert not any("libtorch" in mapping.path for mapping in process.memory_maps())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_or_file_outlives_a_server_that_is_still_starting(tiny_vit, tmp_path, number):
    with start_server(tiny_vit, env={"TMPDIR": str(tmp_path)}, ready=False) as server:
        server.wait_for_log(r"\[vit-1\] loading")
        processes = family(server)
        server.process.send_signal(number)
        if number == signal.SIGINT:
            assert server.process.wait(120) == 0
            assert not alive(processes)
        wait_for(lambda: not alive(processes), "Ray to end")
        assert not list(tmp_path.glob("warmserve-*"))
        assert "Traceback" not in server.log()


def fails_with(*arguments):
    """The last line of a start that fails, which must leave nothing behind."""
    seen = set()
    with start_server(*arguments, ready=False) as server:

        def exited():
            seen.update(family(server))
            return server.process.poll() is not None

        wait_for(exited, "the server to exit")
    assert server.process.returncode == 1
    assert not alive(seen)
    assert "Traceback" not in server.log()
    return server.log().splitlines()[-1]


def test_a_failed_start_is_one_line(tiny_vit, tmp_path):
    assert fails_with(f"lost={tmp_path}").startswith("error: cannot load lost: ")
    assert "--replicas: replicas is 'two'" in fails_with(tiny_vit, "--replicas=two")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Port {port} is in use" in fails_with(tiny_vit, f"--port={port}")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert f"no Ray head answers at {address}" in fails_with(f"--ray-address={address}")


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        scopes = [scope for resource in request.resource_spans for scope in resource.scope_spans]
        self.spans += [span for scope in scopes for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


def test_json_logs_traces_and_a_clean_sigterm_with_no_home(tiny_llama):
    collector, receiver = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, receiver)
    endpoint = f"http://127.0.0.1:{receiver.add_insecure_port('127.0.0.1:0')}"
    receiver.start()
    options = ("--log-format=json", "--slow-request=0.000001", f"--otlp-endpoint={endpoint}")
    options += ("--no-local-sockets",)
    with start_server(tiny_llama, *UNCOMPILED, *options, env={"HOME": os.devnull}) as server:
        with Client(server.address) as client:
            client.generate("a private prompt", max_tokens=3, request_id="mine")
        processes = family(server)
        assert not local_sockets(server)
    receiver.stop(None)
    assert server.process.returncode == 0
    assert not alive(processes)

    lines = [json.loads(line) for line in server.log().splitlines()]
    assert any(line.get("request_id") == "mine" for line in lines)
    assert any(line.get("replica") == "llama-1" and "memory" in line["message"] for line in lines)
    assert "private" not in server.log()
    spans = {span.name: span for span in collector.spans}
    assert spans.keys() == {"grpc", "decode", "queue", "transport", "compute"}
    assert spans["compute"].parent_span_id == spans["grpc"].span_id
    assert "llama-1" in [attribute.value.string_value for attribute in spans["compute"].attributes]


def test_warm_only_compiles_and_exits_without_ray(tiny_vit):
    code = "import sys, atexit, serve.cli; atexit.register(lambda: print('ray' in sys.modules))"
    command = [sys.executable, "-c", f"{code}; serve.cli.main()", "run", tiny_vit, "--warm-only"]
    command += ["--backend=native", "--warm=1,2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "False\n"
    assert "warmed 2 of 2 buckets" in done.stderr
    assert f"warm in {Path(os.environ['WARMSERVE_CACHE_DIR'])}" in done.stderr
