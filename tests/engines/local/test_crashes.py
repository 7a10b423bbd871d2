"""A worker that dies of a signal is reported with that signal and with what to try."""

import asyncio
import os
import resource
import signal

import pytest

from tests.support.server import Server, wait_until
from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Unavailable
from tokenrig.engines.engine import Launch, load_or_close
from tokenrig.engines.local.engine import LocalEngine, remedy_for
from tokenrig.models.files import ModelFiles
from tokenrig.process.spawn import describe_exit, signal_in

DYING = """
import os, resource

def run(channel):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel.connection.recv(1)
    os.kill(os.getpid(), {number})
"""


@pytest.mark.parametrize(
    ("name", "engine", "remedy"),
    [
        ("SIGILL", "llamacpp", 'Compile llama.cpp on this machine.*engine = "native"'),
        ("SIGILL", "native", 'compiled again.*engine = "llamacpp"'),
        ("SIGILL", "transformers", "PyTorch for this CPU"),
        ("SIGKILL", "native", "out of memory.*cache_tokens"),
        ("SIGSEGV", "llamacpp", 'llamacpp engine crashed.*engine = "native"'),
        ("SIGBUS", "native", "mapped was cut short"),
    ],
)
def test_a_death_during_the_load(tmp_path, monkeypatch, name, engine, remedy):
    (tmp_path / "dying.py").write_text(DYING.format(number=int(signal.Signals[name])))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def prepare(settings):
        return ModelFiles("m.gguf")

    async def load():
        launch = Launch("m", ModelSettings("m", engine), 1, None, None, None, prepare=prepare)
        worker = LocalEngine(launch, "dying:run")
        await load_or_close(worker.load(), worker)

    with pytest.raises(Unavailable, match=rf"worker of m was ended by signal .*{name}.*{remedy}"):
        asyncio.run(load())


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_death_in_service(tmp_path):
    model = write_tiny_gguf(tmp_path / "tiny.gguf", "plain")
    with Server(model, "--engine", "llamacpp") as server:
        resource.prlimit(server.worker.pid, resource.RLIMIT_CORE, (0, 0))
        os.kill(server.worker.pid, signal.SIGILL)
        wait_until(lambda: "SIGILL" in server.log)
        server.wait_for_log("Compile llama.cpp on this machine")


def test_the_signal_is_found_in_a_report_from_ray_too():
    assert signal_in(f"{describe_exit(-signal.SIGBUS)} on node a (1234abcd)") == "SIGBUS"


@pytest.mark.parametrize("code", [3, -signal.SIGTERM])
def test_an_ordinary_end_gets_no_advice(code):
    assert remedy_for(signal_in(describe_exit(code)), "native") is None
