import asyncio
import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from tokenrig.process.channel import FrameReader
from tokenrig.process.child import Child

ENTRIES = """
import os, threading
from tokenrig.process.channel import FrameReader

def shout(channel):
    for text in channel.receive(FrameReader(str)):
        if not text:
            return print("printed", end="")
        channel.send(text.upper())

def fail(channel):
    channel.send(os.environ["LAST_WORDS"])
    raise RuntimeError("the cause")

def hang(channel):
    channel.send("hanging")
    threading.Event().wait()
"""
PARENT = """
import asyncio, os
from tokenrig.process.channel import FrameReader
from tokenrig.process.child import Child

async def main():
    started = lambda _: print(child.pid, flush=True)
    child = Child("entries:hang", FrameReader(str), started, os.environ)
    await child.connect()
    await child.ended()

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    (tmp_path / "entries.py").write_text(ENTRIES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def run(entry, act=lambda child: None, **environment):
    """What the child sent, and how it ended."""

    async def main():
        received = []
        child = Child(
            f"entries:{entry}", FrameReader(str), received.append, os.environ | environment
        )
        try:
            await child.connect()
            act(child)
            how = await child.ended()
            child.send("too late")
        finally:
            await child.close()
        return received, how

    return asyncio.run(main())


def test_messages_go_both_ways_and_printing_stays_off_standard_output(capfd):
    received, how = run("shout", lambda child: [child.send(t) for t in ("a", "b" * 2**20, "")])
    assert received == ["A", "B" * 2**20]
    assert how == "exited with code 0"
    assert capfd.readouterr() == ("", "printed")


def test_a_failing_child_is_heard_out_first(capfd):
    assert run("fail", LAST_WORDS="bye") == (["bye"], "exited with code 1")
    assert "the cause" in capfd.readouterr().err


def test_a_signal_is_named():
    assert run("hang", Child.kill)[1].startswith("was ended by signal 9 (Killed")


def test_the_working_folder_shadows_no_library(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "msgspec.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path / "work")
    assert run("shout", lambda child: child.send(""))[1] == "exited with code 0"


def test_ctrl_c_at_the_terminal_does_not_reach_the_child():
    groups = []
    run("hang", lambda child: (groups.append(os.getpgid(child.pid)), child.kill()))
    assert groups[0] != os.getpgrp()


def test_closing_ends_a_child_that_was_never_connected():
    child = Child("entries:hang", FrameReader(str), print, os.environ)
    asyncio.run(child.close())
    assert not psutil.pid_exists(child.pid)


@pytest.mark.parametrize("stopped", [False, True] if sys.platform == "linux" else [False])
def test_a_busy_child_dies_with_a_killed_parent(stopped):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        try:
            if stopped:
                child.suspend()
            parent.kill()
            # The child shares this pipe, which ends only when both are gone.
            assert parent.communicate(timeout=60) == (b"", b"")
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
