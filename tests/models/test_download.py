"""Downloads that are interrupted, damaged or shared, by real processes from a fake hub."""

import contextlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fake_hub import FakeHub
from tests.support.server import wait_until

# The client writes 10 MiB at a time, so that much is on disk when the hub stalls halfway.
WRITTEN = 10 * 2**20
WEIGHTS = random.Random(0).randbytes(21 * 2**20)
LOCATE = "from tokenrig.models.locate import locate; print(locate('o/m').paths[0])"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    hub.repositories["o/m"] = {"m.gguf": WEIGHTS}
    for name, value in hub.variables(tmp_path / "hf").items():
        monkeypatch.setenv(name, value)
    yield hub
    hub.stop()


@contextlib.contextmanager
def started(code=LOCATE):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(code=LOCATE):
    """The file, or the last line of the error."""
    with started(code) as process:
        path, errors = process.communicate()
    return Path(path.strip()) if path else errors.splitlines()[-1]


def partials(folder):
    return list(folder.rglob("*.incomplete"))


@contextlib.contextmanager
def stalled(hub, folder):
    """A download that has stopped halfway, and gets SIGKILL at the end of the block."""
    hub.stalled.add("m.gguf")
    with started() as process:
        wait_until(lambda: any(path.stat().st_size >= WRITTEN for path in partials(folder)))
        yield process
    hub.stalled.clear()


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_killed_download_goes_on_where_it_stopped(hub, tmp_path, honours_ranges):
    hub.honours_ranges = honours_ranges
    with stalled(hub, tmp_path):
        pass
    assert finished().read_bytes() == WEIGHTS
    assert (hub.ranges, len(hub.downloads)) == ([WRITTEN] * honours_ranges, 2)
    assert partials(tmp_path) == []


def test_a_damaged_beginning_is_found_and_downloaded_again(hub, tmp_path):
    with stalled(hub, tmp_path):
        pass
    partials(tmp_path)[0].write_bytes(bytes(WRITTEN))
    assert finished().read_bytes() == WEIGHTS


def test_what_arrives_wrong_is_not_kept(hub, tmp_path):
    hub.garbled.add("m.gguf")
    assert "Cannot download o/m: what arrived of m.gguf doesn't match its SHA-256" in finished()
    assert list(tmp_path.glob("hf/**/blobs/*")) == []


def test_a_file_too_large_for_one_request_comes_in_ranges(hub):
    shorter = "from tokenrig.models import hub; hub._LONGEST_RANGE = 2**23"
    assert finished(f"{shorter}; {LOCATE}").read_bytes() == WEIGHTS
    assert hub.ranges == [0, 2**23, 2**24]


def test_a_redirect_is_followed_with_the_range_and_without_the_token(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")
    hub.cdn = cdn = FakeHub()
    cdn.repositories, cdn.url = hub.repositories, cdn.url.replace("127.0.0.1", "localhost")
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    try:
        with stalled(cdn, tmp_path):
            pass
        assert finished().read_bytes() == WEIGHTS
    finally:
        cdn.stop()
    assert (hub.tokens, cdn.tokens, cdn.ranges) == ({"Bearer made-up"}, {None}, [WRITTEN])


def test_of_two_at_once_one_downloads_and_the_other_says_that_it_waits(hub, tmp_path):
    with stalled(hub, tmp_path) as first, started() as second:
        assert second.stderr.readline() == "Waiting for another process that is downloading o/m\n"
        hub.resume.set()
        assert first.communicate()[0] == second.communicate()[0] != ""
    assert hub.downloads == ["m.gguf"]


def test_a_downloaded_file_that_is_damaged_later_is_replaced_or_named(hub):
    path = finished()
    os.truncate(path, 1000)
    assert finished().read_bytes() == WEIGHTS
    with path.open("r+b") as file:
        file.seek(123_456)
        file.write(b"garbage")
    assert finished().read_bytes() == WEIGHTS

    hub.requests.clear()
    path.touch()
    assert (finished(), hub.requests) == (path, [])
    path.write_bytes(bytes(len(WEIGHTS)))
    hub.stop()
    assert f"{path} is damaged. Cannot download o/m" in finished()


def test_damage_is_mended_from_the_same_revision_and_never_by_an_update(hub):
    hub.repositories["o/m"] = {"m.gguf": b"old"}
    path = finished()
    hub.repositories["o/m"] = {"m.gguf": b"new"}
    path.write_bytes(b"x")
    assert (finished(), path.read_bytes()) == (path, b"old")

    hub.revisions.clear()
    path.write_bytes(b"x")
    assert "no longer has revision" in finished()
