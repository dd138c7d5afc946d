import os

import pytest

from quant import system


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")

    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_a_parents_limits_bind_in_version_2(cgroups):
    files = {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}
    files |= {"pod/memory.max": 1 << 20, "pod/app/memory.max": "max"}
    cgroups("0::/pod/app", files | {"pod/cpu.stat": "nr_throttled 3\nthrottled_usec 1500000"})
    assert (system.usable_cpus(), system.memory_limit(), system.throttled_seconds()) == (
        2,
        1 << 20,
        1.5,
    )


def test_version_1_seen_from_inside_a_container(cgroups):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    files |= {
        "memory/memory.limit_in_bytes": 4096,
        "cpu,cpuacct/cpu.stat": "throttled_time 2000000000",
    }
    cgroups("4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n1:name=systemd:/x", files)
    assert (system.usable_cpus(), system.memory_limit(), system.throttled_seconds()) == (1, 4096, 2)


def test_without_a_quota_the_affinity_mask_counts(cgroups):
    cgroups("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert (system.usable_cpus(), system.throttled_seconds()) == (16, 0)
    assert system.memory_limit() > 1 << 20


@pytest.mark.parametrize(("quota", "cores"), [("max", 8), ("1200000", 8), ("300000", 3)])
def test_hyper_threads_count_once(cgroups, tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(system, "_CPUS", tmp_path)
    files = {f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
    cgroups("0::/", files | {"cpu.max": f"{quota} 100000"})
    assert system.usable_cores() == cores


def test_cpus_of_unknown_topology_are_cores(cgroups, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_CPUS", tmp_path)
    assert system.usable_cores() == 16
