"""The cores, memory and GPUs that this process can use, and the folders for its files."""

import contextlib
import ctypes
import os
import re
import resource
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import platformdirs
import psutil

from tokenrig.config.values import typed_path

_CGROUPS = Path("/sys/fs/cgroup")
_DEVICES = Path("/sys/devices")
# A core with under this share of the fastest one's speed is an efficiency core.
_SLOW_SHARE = 0.75
# Cores of one kind differ a little in speed.
_SAME_KIND = 1.1


def cache_folder() -> Path:
    chosen = os.environ.get("TOKENRIG_CACHE")
    return typed_path(chosen) if chosen else platformdirs.user_cache_path("tokenrig")


def home_folder() -> Path:
    chosen = os.environ.get("TOKENRIG_HOME")
    folder = typed_path(chosen) if chosen else platformdirs.user_data_path("tokenrig")
    return folder.absolute()


def usable_cores() -> int:
    """Counts the physical performance cores within the affinity mask and the cgroup quota.

    Compute threads spin while they wait for each other. So one thread too many makes the speed
    collapse, and one thread on a slow core holds up the rest.
    """
    bounds = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        bounds.append(performance_cores(_DEVICES, allowed) or len(allowed))
    elif sys.platform == "darwin":
        bounds.append(_apple_performance_cores() or bounds[0])
    quota = cpu_quota(_CGROUPS, _own_cgroup())
    return max(1, min(bounds if quota is None else [*bounds, int(quota)]))


def performance_cores(devices: Path, allowed: Collection[int]) -> int | None:
    """Counts the fast physical cores among the `allowed` CPUs on Linux. None if all are alike."""
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in allowed}
    slow = set[int]()
    # Intel's hybrid CPUs list their efficiency cores, as in "16-23".
    for kind in ("cpu_atom", "cpu_lowpower"):
        for first, last in re.findall(
            r"(\d+)(?:-(\d+))?", "".join(_words(devices / kind / "cpus"))
        ):
            slow.update(range(int(first), int(last or first) + 1))
    # Arm CPUs report each core's speed. If there are three kinds, the middle one is worth using.
    speeds = {cpu: int(word) for cpu in allowed for word in _words(folders[cpu] / "cpu_capacity")}
    if speeds and (slowest := min(speeds.values())) < _SLOW_SHARE * max(speeds.values()):
        slow.update(cpu for cpu, speed in speeds.items() if speed <= _SAME_KIND * slowest)
    fast = [cpu for cpu in allowed if cpu not in slow]
    if len(fast) in (0, len(allowed)):
        return None
    return len({(*_words(folders[cpu] / "topology/core_cpus_list"),) or cpu for cpu in fast})


def _apple_performance_cores() -> int:
    """0 on a Mac whose cores are all alike."""
    count = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    ctypes.CDLL(None).sysctlbyname(
        b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, 0
    )
    return count.value


def cpu_quota(root: Path, group: str) -> float | None:
    """The tightest quota, in cores, on `group` or a parent; under cgroup v2 or v1."""
    pairs = [_words(folder / "cpu.max") for folder in _lineage(root, group)]
    pairs.append(_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us"))
    quotas = [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]
    return min(quotas, default=None)


def has_gpu(environment: Mapping[str, str]) -> bool:
    """Whether there is an NVIDIA or AMD card to use. Asking a library would take seconds."""
    kinds = ("CUDA", "HIP")
    hidden = any(environment.get(f"{kind}_VISIBLE_DEVICES") in ("", "-1") for kind in kinds)
    return not hidden and any(Path("/dev", node).exists() for node in ("nvidiactl", "kfd", "dxg"))


def available_memory() -> int:
    left = [max(limit - used, 0) for limit, used in _cgroup_memory()]
    return min([psutil.virtual_memory().available, *left])


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_memory())])


def _cgroup_memory() -> Iterator[tuple[int, int]]:
    """Yields each cgroup memory limit on this process, with the usage that can't be reclaimed."""
    files = [folder / "memory.max" for folder in _lineage(_CGROUPS, _own_cgroup())]
    for file in (*files, _CGROUPS / "memory/memory.limit_in_bytes"):
        for limit in filter(str.isdigit, _words(file)):
            words = _words(file.with_name("memory.stat"))
            counts = dict(zip(words[::2], words[1::2], strict=False))
            yield int(limit), int(counts.get("anon") or counts.get("total_rss") or 0)


def raise_open_file_limit(wanted: int) -> int:
    """Raises the soft limit towards `wanted`, and returns the limit now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return wanted
    target = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if target > soft:
        # macOS has a ceiling below the hard limit that it reports.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _own_cgroup() -> str:
    lines = _words(Path("/proc/self/cgroup"))
    return next((line.removeprefix("0::") for line in lines if line.startswith("0::")), "/")


def _lineage(root: Path, group: str) -> Iterator[Path]:
    relative = Path(group.lstrip("/"))
    return (root / folder for folder in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
