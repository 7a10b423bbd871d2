import contextlib
import json
import os
import re
import signal
import socket
import urllib.request

import pytest

from tests.support.server import run_tokenrig, wait_until
from tests.support.smol import SMOL
from tests.support.terminal import Terminal
from tokenrig.cli.commands import demo


@pytest.fixture
def lighten(tmp_path, monkeypatch):
    """The whole load takes a minute on one core. So these flags get smaller values."""

    def add(*flags):
        short = ["--input-tokens", "8", "--max-tokens", "2", *flags]
        load = list(demo._LOAD)
        for flag, value in zip(short[::2], short[1::2], strict=True):
            load[load.index(flag) + 1] = value
        patch = f"from tokenrig.cli.commands import demo\ndemo._LOAD = {load}"
        (tmp_path / "sitecustomize.py").write_text(patch)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return add


@pytest.fixture(autouse=True)
def one_core():
    """The demo takes every core that it may, and its threads would fight the other tests'."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    yield
    os.sched_setaffinity(0, cores)


def test_without_a_terminal_it_answers_measures_and_ends(smol, lighten):
    lighten()
    result = run_tokenrig("demo", TOKENRIG_API_KEY="demo-secret")
    assert result.returncode == 0, result.stderr
    assert re.search(r"two sentences\.\n.*language model", result.stdout)
    rows = re.findall(r"^\W*(\d+) +(\d+) +(\d+) ", result.stdout, re.MULTILINE)
    assert rows == [("1", "2", "0"), ("8", "16", "0"), ("32", "64", "0")]
    assert "demo-secret" not in result.stdout + result.stderr
    assert not re.search(r"request$|request_id=", result.stderr, re.MULTILINE)


def test_a_port_that_is_asked_for_is_not_exchanged_for_another():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_tokenrig("demo", "--port", port)
    assert result.returncode != 0
    assert str(port) in result.stderr
    assert "Starting" not in result.stdout


def test_on_a_terminal_it_keeps_serving_and_says_where(smol, lighten, tmp_path, monkeypatch):
    lighten("--concurrency", "1")
    browser, opened = tmp_path / "browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$1" > {opened}\n')
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("DISPLAY", "none")
    with contextlib.closing(Terminal("demo", cwd=tmp_path)) as terminal:
        terminal.read_through("Still serving at ")
        url = terminal.read_through("/v1")
        with urllib.request.urlopen(f"{url}/models") as answer:
            assert json.load(answer)["data"][0]["id"] == SMOL
        terminal.read_through("in the console:")
        page = wait_until(lambda: opened.exists() and opened.read_text().strip())
        terminal.read_through(page)
        with urllib.request.urlopen(page) as answer:
            assert SMOL in answer.read().decode()
        terminal.process.send_signal(signal.SIGINT)
        assert terminal.process.wait(60) == 130
