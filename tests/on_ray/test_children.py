import asyncio
import contextlib
import os
import random
import socket
import time

import pytest

from tests.on_ray.entries import few
from tests.support.server import wait_until
from tokenrig.core.errors import Unavailable
from tokenrig.process.channel import FrameReader
from tokenrig.process.child import Child
from tokenrig.process.ray.bridge import Bridge
from tokenrig.process.ray_placement import Placement

ECHO = "tests.on_ray.entries:echo"


def test_a_child_runs_where_its_gpu_is_with_that_nodes_environment(cluster, monkeypatch):
    monkeypatch.setenv("ONLY_HERE", "1")

    async def talk():
        heard = asyncio.Queue()
        placement = Placement(cluster.address, cpus=1, gpus=1)
        child = Child(ECHO, FrameReader(object), heard.put_nowait, few, placement)
        try:
            await child.connect()
            environment, its_time = await heard.get()
            assert environment["TOKENRIG_TESTS_NODE"] == "second"
            assert environment["CUDA_VISIBLE_DEVICES"] == "0"
            assert "ONLY_HERE" not in environment
            # The tests of senders rely on it.
            assert its_time > time.monotonic() + 80_000
            messages = [random.Random(size).randbytes(size) for size in (1, 1_000_000, 7)]
            for message in messages:
                child.send(message)
            assert [await heard.get() for _ in messages] == messages
            await asyncio.to_thread(wait_until, child.resident_bytes)
            child.send("exit")
            assert await child.ended() == f"exited with code 3 on {child.node}"
        finally:
            await child.close()

    asyncio.run(talk())


def test_what_cannot_be_placed_is_refused_and_the_rest_ends_with_its_bridge(cluster, tmp_path):
    (package := tmp_path / "tokenrig").mkdir()
    (package / "__init__.py").touch()
    cluster.replace_second(PYTHONPATH=str(tmp_path))
    with contextlib.ExitStack() as stack:
        stack.callback(cluster.kill_second)
        bridge = stack.enter_context(contextlib.closing(Bridge(cluster.address)))

        def start(**needs):
            member = bridge.start(ECHO, few, Placement(cluster.address, **needs))
            stack.enter_context(member.connection)
            return bridge.started(member)

        with pytest.raises(Unavailable, match=r"has 3 CPUs and 0 GPUs\. Its nodes have: 2 CPUs"):
            start(cpus=3)
        with pytest.raises(Unavailable, match=r"node 127.* cannot import tokenrig.* Install"):
            start(gpus=1)
        (package / "core").mkdir()
        (package / "core/version.py").write_text("__version__ = '0.0.1'")
        with pytest.raises(Unavailable, match=r"has tokenrig 0\.0\.1\. Install"):
            start(gpus=1)
        assert start(node=cluster.head.id).id == cluster.head.id
        (child,) = cluster.head.children(ECHO)
        assert child.nice() == os.nice(0)
        bridge.kill()
        wait_until(lambda: not child.is_running() or child.status() == "zombie")


def test_an_address_that_nobody_answers_at_is_refused():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with (
            contextlib.closing(Bridge(address)) as bridge,
            pytest.raises(Unavailable, match=f"cluster at {address}: Connection refused"),
        ):
            bridge.nodes()
