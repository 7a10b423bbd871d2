"""What this process may really use of the machine, and where it keeps its files."""

import contextlib
import os
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path

import platformdirs
import psutil

from tokenrig.config.values import typed_path

_CGROUPS = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    chosen = os.environ.get("TOKENRIG_CACHE")
    return typed_path(chosen) if chosen else platformdirs.user_cache_path("tokenrig")


def home_folder() -> Path:
    chosen = os.environ.get("TOKENRIG_HOME")
    folder = typed_path(chosen) if chosen else platformdirs.user_data_path("tokenrig")
    return folder.absolute()


def usable_cores() -> int:
    """Physical cores within the affinity mask and the cgroup quota.

    Compute threads spin while they wait for each other, so one too many is a collapse in speed.
    """
    bounds = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        bounds.append(len(os.sched_getaffinity(0)))
    quota = cpu_quota(_CGROUPS, _own_cgroup())
    return max(1, min(bounds if quota is None else [*bounds, int(quota)]))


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
    return _within_cgroup(psutil.virtual_memory().available)


def total_memory() -> int:
    return _within_cgroup(psutil.virtual_memory().total)


def _within_cgroup(memory: int) -> int:
    files = [folder / "memory.max" for folder in _lineage(_CGROUPS, _own_cgroup())]
    files.append(_CGROUPS / "memory/memory.limit_in_bytes")
    limits = [int(word) for file in files for word in _words(file) if word.isdigit()]
    return min([memory, *limits])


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
