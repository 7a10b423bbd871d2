"""Real searches over a tiny model, whose servers start in a second or two."""

import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.caches import new_cache
from tests.support.server import TOKENRIG, environment, run_tokenrig, wait_until
from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.config.file import load_settings

LOAD = ["--input-tokens", "8", "--max-tokens", "4", "--ignore-eos"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_CACHE", new_cache(tmp_path / "cache"))
    write_tiny_gguf(tmp_path / "m.gguf", "plain", file_type=0)
    path = tmp_path / "tokenrig.toml"
    path.write_text('# Ours.\n[models.m]\nsource = "m.gguf"\nthreads = 1  # shared\n')
    return path


def add_program(config, code):
    command = json.dumps([sys.executable, "-S", "-c", code])
    table = f'[models.other]\nsource = "m.gguf"\nengine = "llama-server"\ncommand = {command}\n'
    config.write_text(config.read_text() + table)


@contextlib.contextmanager
def searching(config, home):
    """Enters once a candidate is measured, and the next one's server has started."""
    command = [*TOKENRIG, "tune", "m", "--write", config, "--engines", "native", *LOAD]
    command += ["--budget", "100s", "--min-agreement", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        try:
            wait_until(lambda: process.poll() is not None or list(home.glob("tunings/*.json")))
            yield process, psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kept(home):
    (record,) = home.glob("tunings/*.json")
    return json.loads(record.read_text())


def test_a_search_ranks_what_runs_explains_what_does_not_and_writes_the_winner(config, home):
    add_program(config, "raise SystemExit('out of memory')")
    link = config.with_name("link.toml")
    link.symlink_to(config)
    config.chmod(0o640)
    options = ["--write", link, "--json", "-", "--engines", "llama-server", "--budget", "100s"]
    done = run_tokenrig("tune", "m", *options, *LOAD, "--slo", "ttft_p95<60s")
    assert done.returncode == 0, done.stderr
    findings = json.loads(done.stdout)
    present, crashed = findings["rows"]
    assert (findings["status"], findings["winner"], findings) == ("completed", 0, kept(home))
    assert [trial["round"] for trial in present["trials"]] == [0, 1, 2, 3]
    assert (present["agreement"], present["candidate"]["engine"]) == (1, "native")
    assert (crashed["state"], crashed["candidate"]["engine"]) == ("failed", "llama-server")
    assert "out of memory" in crashed["reason"]
    assert "Row 1 is the best: the present configuration" in done.stderr
    assert load_settings(config).models["m"].engine == "native"
    assert "threads = 1  # shared" in config.read_text()
    assert (link.is_symlink(), config.stat().st_mode & 0o777) == (True, 0o640)
    assert [path.suffix for path in home.rglob("*") if path.is_file()] == [".json"]


def test_a_candidate_that_hangs_is_a_row_and_nothing_is_written(config):
    config.write_text("")
    add_program(config, "import time; time.sleep(300)")
    before = config.read_text()
    options = ["--write", config, "--json", "-", "--engines", "llama-server", "--budget", "4s"]
    done = run_tokenrig("tune", "other", *options, *LOAD)
    findings = json.loads(done.stdout)
    assert (done.returncode, findings["winner"], config.read_text()) == (1, None, before)
    assert "time ran out" in findings["rows"][0]["reason"]


def test_an_interrupted_search_shows_what_it_measured_and_writes_nothing(config, home):
    before = config.read_text()
    with searching(config, home) as (process, children):
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=60)
    assert (process.returncode, config.read_text()) == (130, before), output
    assert "Row 1 is the best so far" in output
    assert kept(home)["status"] == "interrupted"
    assert all(map(is_gone, children))


def test_a_killed_search_keeps_its_findings_and_takes_even_frozen_servers_along(config, home):
    with searching(config, home) as (process, children):
        frozen = []
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                # Not a group's keeper, which looks like the search until it has become a shell.
                if {"serve", "tokenrig.process.entry"} & set(child.cmdline()):
                    child.suspend()
                    frozen.append(child)
        assert frozen
        process.kill()
        wait_until(lambda: all(map(is_gone, children)), timeout=30)
    findings = kept(home)
    assert (findings["status"], len(findings["rows"][0]["trials"])) == ("unfinished", 1)


@pytest.mark.parametrize(
    ("more", "arguments", "said"),
    [
        ("", ["--write", "/nowhere/t.toml"], "Cannot write /nowhere/t.toml"),
        ("", ["--engines", "llamacp"], "llamacpp"),
        ('task = "embed"', [], "is an embedding model"),
        ("replicas = 2", [], "has replicas"),
    ],
)
def test_refusals_come_before_the_search(config, home, more, arguments, said):
    config.write_text(config.read_text() + more)
    done = run_tokenrig("tune", "m", "--config", config, *arguments)
    assert (done.returncode, list(home.glob("tunings/*"))) == (2, [])
    assert said in done.stderr
