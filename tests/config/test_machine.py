import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from tokenrig.config import machine

V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_DEVICES", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"a/b/cpu.max": "max 100000"}, None),
        ({"a/b/cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "200000 100000"}, 2),
        ({"a/b/cpu.max": "400000 100000", "a/cpu.max": "50000 50000"}, 1),
        ({"other/cpu.max": "100000 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "300000"} | V1_PERIOD, 3),
        ({"cpu/cpu.cfs_quota_us": "-1"} | V1_PERIOD, None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, files, cores):
    write(tmp_path, files)
    assert machine.cpu_quota(tmp_path, "/a/b") == cores


@pytest.mark.parametrize(
    ("quota", "affinity", "cores"), [("max", 16, 8), ("max", 3, 3), (250, 16, 2), (50, 16, 1)]
)
def test_usable_cores_are_physical_allowed_and_whole(cgroups, monkeypatch, quota, affinity, cores):
    write(cgroups, {"cpu.max": f"{quota} 100"})
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_available_memory_stays_within_the_cgroups_limit(cgroups, file):
    write(cgroups, {"memory.max": "max"})
    assert machine.available_memory() > 4096
    write(cgroups, {file: 4096})
    assert machine.available_memory() == 4096
    used = "anon 1000\nfile 3000" if file == "memory.max" else "total_cache 3000\ntotal_rss 1000"
    write(cgroups, {str(Path(file).with_name("memory.stat")): used})
    assert (machine.available_memory(), machine.total_memory()) == (3096, 4096)


def cpus(name, values):
    return {f"system/cpu/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}


INTEL = {"cpu_atom/cpus": "4-10,11"} | cpus("topology/core_cpus_list", ["0-1", "0-1", "2-3", "2-3"])


@pytest.mark.parametrize(
    ("files", "allowed", "cores"),
    [
        (INTEL, range(12), 2),
        (INTEL, range(2, 12), 1),
        (INTEL, range(4, 9), 5),
        (cpus("cpu_capacity", [414] * 4 + [1024] * 4), range(8), 4),
        (cpus("cpu_capacity", [180, 180, 190, 700, 700, 1024]), range(6), 3),
        (cpus("cpu_capacity", [900, 900, 1024, 1024]), range(4), 4),
    ],
)
def test_efficiency_cores_count_only_alone(cgroups, monkeypatch, files, allowed, cores):
    write(cgroups, files)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert machine.usable_cores() == cores


def test_the_cache_folder_can_be_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TOKENRIG_CACHE", "~/weights")
    assert machine.cache_folder() == tmp_path / "weights"
    monkeypatch.setenv("TOKENRIG_CACHE", "")
    assert machine.cache_folder().name == "tokenrig"


def test_the_open_file_limit_rises_up_to_the_hard_one_and_never_falls():
    code = f"""
import resource
from tokenrig.config.machine import raise_open_file_limit
resource.setrlimit({resource.RLIMIT_NOFILE}, (64, 200))
print(*map(raise_open_file_limit, (10, 100, 1000)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "64 100 200\n"
