import contextlib
import json
import signal
import socket
import subprocess

import pytest
from typer.testing import CliRunner

from tests.support.caches import new_cache
from tests.support.cortex import Admin
from tests.support.fake_hub import FakeHub
from tests.support.server import TOKENRIG, Server, environment, run_tokenrig
from tests.support.terminal import Terminal
from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.cli import model_admin
from tokenrig.cli.commands.models import models
from tokenrig.cli.settings import gather_settings
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.models.cache import making


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    write_tiny_gguf(tmp_path / "tiny.gguf", "plain")
    padded = (tmp_path / "tiny.gguf").read_bytes().ljust(24 * 2**20, b"\0")
    hub.repositories["o/large"] = {"large.gguf": padded}
    hub.stalled.add("large.gguf")
    for name, value in hub.variables(tmp_path / "hf").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TOKENRIG_CACHE", new_cache(tmp_path / "cache"))
    for name in ("TOKENRIG_API_KEY", "TOKENRIG_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    yield hub
    hub.stop()


@pytest.fixture(autouse=True)
def nobody(monkeypatch):
    """The usual server is at a port of ours, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        monkeypatch.setattr(model_admin, "USUAL_URL", url)
        yield url


def run(*arguments):
    return CliRunner().invoke(models, arguments, catch_exceptions=False).stdout


def listed(*options):
    return {model["id"]: model for model in json.loads(run("list", "--json", "-", *options))}


def test_with_no_server_models_are_added_listed_and_removed(tmp_path):
    assert "no models yet" in run("list")
    assert run("pull", "tiny.gguf", "--name", "[b]满") == "[b]满 is ready.\n"
    assert run("list").splitlines()[1].split() == ["[b]满", "unloaded", "auto", "imported", "-"]
    settings, _ = gather_settings(None, ["[b]满"], {})
    assert settings.models["[b]满"].source == str(tmp_path / "tiny.gguf")
    with pytest.raises(TokenrigError, match="tokenrig serve"):
        run("load", "[b]满")
    assert "untouched" in run("rm", "[b]满")
    assert (listed(), (tmp_path / "tiny.gguf").exists()) == ({}, True)


def test_a_running_server_is_used_with_its_admin_key(monkeypatch):
    keys = {"TOKENRIG_API_KEY": "user-secret", "TOKENRIG_ADMIN_KEY": "admin-secret"}
    with Server(config='[models.broken]\nsource = "absent.gguf"', **keys) as server:
        monkeypatch.setattr(model_admin, "USUAL_URL", server.url)
        with pytest.raises(InvalidInput, match="--api-key-env"):
            run("list")
        for name, key in keys.items():
            monkeypatch.setenv(name, key)
        with pytest.raises(InvalidInput, match="inference only"):
            run("pull", "./tiny.gguf", "--api-key-env", "TOKENRIG_API_KEY")
        run("pull", "./tiny.gguf")
        with pytest.raises(InvalidInput, match=r"^--slots"):
            run("load", "./tiny.gguf", "--slots", "999")
        run("load", "./tiny.gguf", "--context", "64")
        assert listed()["./tiny.gguf"]["max_model_len"] == 64
        assert run("unload", "./tiny.gguf") == "./tiny.gguf is unloaded.\n"
        run("rm", "./tiny.gguf")

        failed = run_tokenrig("models", "load", "broken", "--url", server.url, **keys)
        assert (failed.returncode, len(failed.stderr.splitlines())) == (1, 1)
        assert "Loading broken failed: There is no file" in run("list")
        run("pull", "tiny.gguf", "--no-server")
        assert list(listed()) == ["broken", "tiny.gguf"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["pull", "o/typo"], "Check the spelling"),
        (["pull", "o/large", "--weights", "q3"], "can't be 'q3'"),
        (["pull", "o/large", "--name", "a\x1b[2J"], r"a\\x1b"),
        (["pull", ""], "can't name a model"),
        (["rm", "absent"], "does not exist"),
        (["update", "absent"], "does not exist"),
        (["list", "--no-server", "--url", "127.0.0.1:9"], "Drop them"),
    ],
)
def test_wrong_input_is_refused(arguments, words):
    with pytest.raises(InvalidInput, match=words):
        run(*arguments)
    assert listed() == {}


def test_a_terminal_shows_a_bar_and_ctrl_c_cancels_the_pull_on_the_server(tmp_path):
    with Server() as server:
        arguments = ("models", "pull", "o/large", "--url", server.url)
        terminal = Terminal(*arguments, cwd=tmp_path, kind="xterm")
        try:
            assert "Downloading o/large (24 MiB)" in terminal.read_through("42%")
            terminal.process.send_signal(signal.SIGINT)
            assert terminal.process.wait(30) == 130
        finally:
            terminal.close()
        assert Admin(server).names() == []
    assert run("prune").split()[:4] == ["10", "MiB", "unfinished", "download"]
    assert list(tmp_path.rglob("*.incomplete")) == []


def test_after_sigterm_a_later_pull_goes_on(tmp_path, hub):
    command = [*TOKENRIG, "models", "pull", "o/large", "--no-server"]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as pull:
        assert any("42%" in line for line in pull.stderr)
        pull.terminate()
        assert pull.wait(30) == 1
    assert listed() == {}
    hub.resume.set()
    run("pull", "o/large")
    assert (listed()["o/large"]["origin"], hub.ranges) == ("pulled", [10 * 2**20])


def test_pulling_again_mends_what_was_made(tmp_path):
    run("pull", "tiny.gguf")
    packed = max(tmp_path.glob("cache/converted/*.packed/*"), key=lambda path: path.stat().st_size)
    whole = packed.read_bytes()
    packed.write_bytes(bytes(len(whole)))
    assert (run("pull", "tiny.gguf"), packed.read_bytes()) == ("tiny.gguf is ready.\n", whole)


def test_update_goes_on_after_a_failure_and_prune_frees_what_it_replaced(tmp_path, hub):
    tiny = (tmp_path / "tiny.gguf").read_bytes()
    hub.repositories |= {"o/gone": {"a.gguf": tiny}, "o/m": {"m.gguf": tiny}}
    for source in ("o/gone", "o/m", "tiny.gguf"):
        run("pull", source)
    assert run("prune") == "There is nothing to free.\n"
    (old,) = tmp_path.glob("cache/converted/m-*.packed")
    hub.downloads.clear()
    assert (run("update", "o/m"), hub.downloads) == ("o/m is up to date.\n", [])

    del hub.repositories["o/gone"]
    hub.repositories["o/m"] = {"m.gguf": tiny + bytes(32)}
    with pytest.raises(TokenrigError, match=r"^Not updated: o/gone\.$"):
        run("update")
    with pytest.raises(InvalidInput, match="nothing to download"):
        run("update", "tiny.gguf")
    assert (hub.downloads, list(listed())) == (["m.gguf"], ["o/gone", "o/m", "tiny.gguf"])

    foreseen = run("prune", "--dry-run").splitlines()
    assert foreseen[0].split()[2:] == ["packed", "copy", str(old)]
    assert (foreseen[1].startswith("This would free"), old.exists()) == (True, True)
    assert (run("prune").splitlines()[0], old.exists()) == (foreseen[0], False)

    hub.repositories["o/m"] = {"m.gguf": tiny + bytes(64)}
    assert run("update", "o/m") == "o/m is updated.\n"


def test_a_pull_says_that_it_waits_for_another_process(tmp_path):
    run("pull", "tiny.gguf")
    (packed,) = tmp_path.glob("cache/converted/*.packed")
    packed.with_suffix(".check").unlink()
    with Server() as server, contextlib.ExitStack() as packing:
        packing.enter_context(making(packed))
        command = [*TOKENRIG, "models", "pull", "tiny.gguf", "--url", server.url]
        with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE) as pull:
            said = pull.stderr.readline().decode().strip()
            packing.close()
            assert pull.wait(30) == 0
        assert said == "Waiting for another process that is packing tiny.gguf"
        server.wait_for_log(said)


def test_prune_spares_a_running_servers_model_and_a_configured_one(tmp_path):
    (tmp_path / "other.toml").write_text('[models.m]\nsource = "tiny.gguf"')
    with Server(tmp_path / "tiny.gguf"):
        assert "a running process uses it" in run("prune")
    (packed,) = tmp_path.glob("cache/converted/*.packed")
    assert run("prune", "--config", "other.toml") == "There is nothing to free.\n"
    assert (str(packed) in run("prune"), packed.exists()) == (True, False)
