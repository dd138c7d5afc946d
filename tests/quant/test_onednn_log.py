import pickle
import subprocess
import sys

import pytest
import torch

from quant.events import OnednnHits, OnednnMiss, SlowFallback
from quant.execute.onednn_log import Creation, FallbackDetector

# The log takes over a process's C stdout, so it gets a process of its own.
SCRIPT = r"""
import ctypes, os, pickle, subprocess, sys
import torch
from quant.execute.onednn_log import OnednnLog

events, stages = [], {}
log = OnednnLog(events.append, num_buckets=4)

def product(rows):
    torch._C._nn.mkldnn_linear(torch.ones(rows, 32).to_mkldnn(), torch.ones(16, 32).to_mkldnn())

def stage(name):
    log.drain()
    stages[name] = events[:]
    events.clear()

product(9)
log.start()
product(1)
log.mark_ready()
product(4)
stage("cold")
product(4)
stage("warm")

for rounds in ("fill", "refill"):
    for rows in range(10, 1110):
        torch.ones(rows, 2).to_mkldnn()
    stage(rounds)

# PyDLL keeps the GIL, so nothing can read while this is written: a pipe would be full at once.
libc = ctypes.PyDLL(None)
hit = b"onednn_verbose,v1,primitive,create:cache_hit,cpu,matmul,x,undef,src:u8,,,1x2:2x3,0.01\n"
libc.printf(b"%s", hit * 100_000)
stage("flood")

libc.printf(b"native before a line of the log, ")
product(4)
libc.printf(b"and after it\n")
stage("mixed")
print("python", flush=True)
subprocess.run("echo child$ONEDNN_VERBOSE", shell=True)
libc.printf(b"native at exit")
pickle.dump(stages, open(sys.argv[1], "wb"))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    path = tmp_path_factory.mktemp("onednn") / "stages"
    command = [sys.executable, "-c", SCRIPT, path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return pickle.loads(path.read_bytes()), result


def misses(events):
    return [event for event in events if isinstance(event, OnednnMiss)]


def hits(events):
    return sum(event.count for event in events if isinstance(event, OnednnHits))


def test_each_miss_has_its_phase_and_a_repeat_is_a_hit(run):
    stages, _ = run
    products = [miss for miss in misses(stages["cold"]) if miss.primitive != "reorder"]
    assert [miss.phase for miss in products] == ["warmup", "serving"]
    assert "4" in products[1].shape
    assert all(0 < miss.seconds < 60 and miss.impl for miss in products)
    assert not misses(stages["warm"])
    assert hits(stages["warm"]) > 0


def test_the_cache_holds_more_than_its_default_of_1024_primitives(run):
    stages, _ = run
    assert len(misses(stages["fill"])) >= 1100
    assert not misses(stages["refill"])
    assert hits(stages["refill"]) >= 1100


def test_a_flood_under_the_gil_neither_blocks_nor_loses_a_line(run):
    stages, _ = run
    assert stages["flood"] == [OnednnHits(100_000)]


def test_other_output_gets_through_and_the_log_does_not(run):
    stages, result = run
    assert result.stdout == (
        "native before a line of the log, and after it\npython\nchild\nnative at exit"
    )
    assert "oneDNN" not in result.stderr
    assert hits(stages["mixed"]) == hits(stages["warm"])


def creation(impl, shape="16x64:64x32", primitive="matmul", result="cache_miss"):
    return Creation.parse(
        f"v1,primitive,create:{result},cpu,{primitive},{impl},undef,"
        f"src:u8::blocked:ab::f0 wei:s8::blocked:ab::f0,attr-scratchpad:user,,{shape},2.5"
    )


def test_only_a_primitive_cache_hit_is_a_hit():
    assert creation("gemm:jit", result="cache_hit").hit
    miss = creation("gemm:jit", result="kernel_cache_hit")
    assert (miss.hit, miss.seconds, miss.shape) == (False, 0.0025, "16x64:64x32")
    assert Creation.parse("v1,info,cpu,runtime:OpenMP,nthr:2") is None


@pytest.mark.parametrize("impl", ["ref:any", "ref_int8:any", "gemm:ref"])
def test_a_reference_kernel_is_reported_once(impl):
    detector = FallbackDetector()
    fallback = detector.judge(creation(impl), "warmup")
    assert isinstance(fallback, SlowFallback)
    assert f"reference kernel {impl}" in fallback.message
    assert detector.judge(creation(impl, "4x64:64x32"), "serving") is None
    assert detector.judge(creation(impl, primitive="reorder"), "serving") is None


@pytest.mark.parametrize(
    ("warmed", "served", "slower"),
    [
        ("lowp_gemm:acl", "gemm:jit", True),
        ("brg_matmul:avx512_core_vnni", "gemm:jit", True),
        ("brg_matmul:avx512_core_amx", "brg_matmul:avx512_core_vnni", True),
        ("brg_matmul:avx10_1_512", "brg_matmul:avx2", True),
        ("gemm:jit", "gemm:jit", False),
        ("gemm:jit", "brg_matmul:avx2", False),
    ],
)
def test_a_miss_is_judged_against_what_warm_up_saw_for_that_layer(warmed, served, slower):
    detector = FallbackDetector()
    assert detector.judge(creation(warmed, "1x64:64x32"), "warmup") is None
    assert detector.judge(creation(served, "4x64:64x7"), "serving") is None
    assert bool(detector.judge(creation(served, "4x64:64x32"), "serving")) == slower
