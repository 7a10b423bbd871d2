"""A real Ray cluster of two nodes, where it can reach nothing but itself.

Left to its defaults, Ray listens on the machine's address and asks cloud metadata addresses. So
the tests in tests/on_ray run in a network namespace that has only loopback:

    python -m tests.support.cluster [pytest's arguments]
"""

import contextlib
import importlib.util
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil

from tests.support.server import wait_until

ROOT = Path(__file__).parents[2]
_MARK = "TOKENRIG_TESTS_ISOLATED"
_UNSHARE = ("unshare", "--map-root-user", "--net")
# SIOCGIFFLAGS, then SIOCSIFFLAGS with IFF_UP, which spares us a dependency on `ip`.
_RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
with socket.socket() as s:
    (flags,) = struct.unpack_from("H", fcntl.ioctl(s, 0x8913, struct.pack("40s", b"lo")), 16)
    if not flags & 1:
        fcntl.ioctl(s, 0x8914, struct.pack("16sH22x", b"lo", flags | 1))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
_ISOLATED_PYTHON = (*_UNSHARE, sys.executable, "-c", _RAISE_LOOPBACK)
_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Other tests' memory is no reason to end an actor.
    "RAY_memory_monitor_refresh_ms": "0",
    # At Ray's usual 15, actors would wait for every other test's processes.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A node that is gone is given up in seconds. One that is only slow still has a long time.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "250",
    "RAY_health_check_failure_threshold": "4",
}


def obstacle():
    """Why Ray can't be tested here, if it can't."""
    if importlib.util.find_spec("ray") is None:
        return "Ray is not installed"
    if shutil.which("unshare") is None:
        return "Ray is only started in a network namespace, and there is no unshare here"
    trial = subprocess.run([*_ISOLATED_PYTHON, "-c", ""], capture_output=True, text=True)
    if trial.returncode:
        return f"Ray is only started in a network namespace, and none can be made: {trial.stderr}"
    return None


def is_isolated():
    return (
        _MARK in os.environ
        and [name for _, name in socket.if_nameindex()] == ["lo"]
        and (Path.home() / "ray_bootstrap_config.yaml").exists()
    )


def run_isolated(*arguments, **options):
    """Runs pytest in a new namespace. The caches of models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    from tokenrig.config.machine import cache_folder

    # A short path, since Ray's sockets go under it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file, Ray doesn't ask which cloud it is in.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "PYTEST_")) and not name.lower().endswith("_proxy")
        }
        environment |= _RAY | {_MARK: "1", "HOME": home, "RAY_TMPDIR": home}
        environment |= {"HF_HOME": HF_HOME, "HF_HUB_OFFLINE": "1"}
        environment["TOKENRIG_CACHE"] = str(cache_folder())
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        command = [*_ISOLATED_PYTHON, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=ROOT, env=environment, **options)


class RayNode:
    """Its processes have `TOKENRIG_TESTS_NODE` set to its name, and can import `tests`."""

    def __init__(self, cluster, name, gpus, environment):
        ours = {"TOKENRIG_TESTS_NODE": name, "PYTHONPATH": f"{ROOT}:{ROOT}/tests/on_ray/site"}
        with mock.patch.dict(os.environ, ours | environment):
            node = cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=2,
                num_gpus=gpus,
                object_store_memory=80 * 2**20,
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
            )
        self.id = node.node_id
        self.logs = Path(node.get_logs_dir_path())
        self._roots = [each.process for kind in node.all_processes.values() for each in kind]

    def processes(self):
        found = []
        for root in self._roots:
            with contextlib.suppress(psutil.Error):
                if root.poll() is None:
                    process = psutil.Process(root.pid)
                    found += [process, *process.children(recursive=True)]
        return found

    def children(self, entry=""):
        """The processes that run one of tokenrig's entry points here."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                command = process.cmdline()
                if "tokenrig.process.entry" in command and entry in command[-2]:
                    found.append(process)
        return found

    def kill(self):
        """As a power cut would: nothing gets to say goodbye."""
        processes = self.processes()
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    end(process)
        for root in self._roots:
            root.wait()


class Cluster:
    """Each node has two CPUs. The second has one GPU too, as far as Ray knows."""

    def __init__(self):
        assert is_isolated(), "Ray may only be started through tests/test_on_ray.py."
        # `ray start` adds no second node to a cluster that is kept to loopback.
        from ray import cluster_utils

        self._cluster = cluster_utils.Cluster()
        self.head = RayNode(self._cluster, "head", 0, {})
        self.address = self._cluster.address
        self.second = None

    def kill_second(self):
        """Ray notices a second or so later."""
        second, self.second = self.second, None
        if second:
            second.kill()

    def replace_second(self, **environment):
        self.kill_second()
        wait_until(lambda: sum(n["Alive"] for n in self._cluster.global_state.node_table()) == 1)
        self.second = RayNode(self._cluster, "second", 1, environment)

    def close(self):
        self.kill_second()
        self.head.kill()


if __name__ == "__main__":
    sys.exit(obstacle() or run_isolated(*(sys.argv[1:] or ["tests/on_ray"])).returncode)
