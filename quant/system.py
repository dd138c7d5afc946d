"""What this process may really use of the machine. Imports no torch."""

import math
import os
import platform
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_DEVICES = Path("/dev")


def usable_cpus() -> int:
    """The CPUs of the affinity mask, capped by the cgroup's quota. Threads beyond a quota only
    get the whole process throttled."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [text.split() for text in _cgroup_values("cpu", "cpu.max")]
    quotas += map(
        list,
        zip(
            _cgroup_values("cpu", "cpu.cfs_quota_us"),
            _cgroup_values("cpu", "cpu.cfs_period_us"),
            strict=False,
        ),
    )
    shares = [math.floor(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min([cpus, *shares]))


def usable_cores() -> int:
    """As `usable_cpus`, but a core's hyper-threads count once: they share its vector units."""
    if not hasattr(os, "sched_getaffinity"):
        return usable_cpus()
    cores = {
        _read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    return min(len(cores), usable_cpus())


def has_nvidia_gpu() -> bool:
    """Whether there is one, usable or not, that CUDA_VISIBLE_DEVICES does not hide."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(_DEVICES.glob("nvidia[0-9]*"))


def memory_limit() -> int:
    """Bytes: the cgroup's limit, or the machine's memory."""
    limits = _cgroup_values("memory", "memory.max") + _cgroup_values(
        "memory", "memory.limit_in_bytes"
    )
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machine, *(int(limit) for limit in limits if limit.isdigit())])


def size_text(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"


def throttled_seconds() -> float:
    """How long the cgroup has been held back by its CPU quota."""
    seconds = [0.0]
    for text in _cgroup_values("cpu", "cpu.stat"):
        stats = dict(line.split() for line in text.splitlines())
        seconds += [
            int(stats.get("throttled_usec", 0)) / 1e6,
            int(stats.get("throttled_time", 0)) / 1e9,
        ]
    return max(seconds)


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


@cache
def cpu_features() -> frozenset[str]:
    """The vector and matrix extensions of this CPU, by Linux's names."""
    flags = (_cpu_info().get("flags") or _cpu_info().get("Features") or "").split()
    prefixes = ("avx", "amx", "fma", "f16c", "asimd", "sve", "i8mm", "bf16")
    return frozenset(flag for flag in flags if flag.startswith(prefixes))


def cpu_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or architecture()


@cache
def _cpu_info() -> dict[str, str]:
    first_cpu = (_read(Path("/proc/cpuinfo")) or "").split("\n\n")[0]
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _cgroup_values(controller: str, file: str) -> list[str]:
    """`file` of this process's cgroup and of its ancestors, whose limits bind it too."""
    values = []
    for line in (_read(_MEMBERSHIP) or "").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root, path = _CGROUPS / controllers, Path(group.lstrip("/"))  # Version 2 names none.
        values += [_read(root / folder / file) for folder in (path, *path.parents)]
    return [value for value in values if value]


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None
