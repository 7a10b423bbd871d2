"""Real workers come and go. A request is held in flight by suspending its worker."""

import json
import os
import time
from collections import deque

import psutil
import pytest

from tests.support.cortex import Admin
from tests.support.server import Server, answer_on, wait_until
from tests.support.tiny_gguf import write_tiny_gguf

TOKENS = 200
REQUEST = {"prompt": "a", "max_tokens": TOKENS, "ignore_eos": True, "temperature": 0}


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    gguf = write_tiny_gguf(tmp_path_factory.mktemp("models") / "tiny.gguf", "plain")
    models = dict.fromkeys("abc", 'memory = "400MiB"')
    models |= {"huge": 'memory = "2000MiB"', "dozy": 'memory = "1MiB"\nidle_unload = "50ms"'}
    models |= {"big": 'memory = "900MiB"', "brisk": 'memory = "1MiB"\nstep_timeout = 0.5'}
    # Its load blocks on this pipe.
    os.mkfifo(template := tmp_path_factory.mktemp("pipe") / "never written")
    models["stuck"] = f'{models["brisk"]}\nchat_template = "{template}"'
    tables = (f'[models.{name}]\nsource = "{gguf}"\n{more}\n' for name, more in models.items())
    with Server(config='[server]\nmemory_limit = "1000MiB"\n' + "".join(tables)) as server:
        yield Admin(server)


@pytest.fixture
def admin(running):
    yield running
    for name in running.names():
        running.post("stop", model=name)


def loaded(admin):
    return [model["id"] for model in admin.ask("GET", "/inferences/server/models").json()["data"]]


def start(admin, name):
    before = admin.workers()
    assert admin.post("start", model=name).status == 200
    (worker,) = admin.workers() - before
    return worker


def held_stream(admin, name, worker):
    worker.suspend()
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    connection = admin.server.send("/v1/completions", REQUEST | {"model": name, "stream": True})
    counted = f'tokenrig_requests_in_flight{{model="{name}"}} 1.0'.encode()
    wait_until(lambda: counted in admin.server.ask("/metrics").body)
    return connection


def text_of(connection):
    *chunks, done = answer_on(connection).events
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert (done, choices[-1]["finish_reason"]) == ("[DONE]", "length")
    return "".join(choice["text"] for choice in choices)


def test_unloading_waits_for_a_stream_and_then_the_worker_is_gone(admin):
    worker = start(admin, "a")
    stream = held_stream(admin, "a", worker)
    stopping = admin.server.send("/v1/models/stop", {"model": "a"})
    admin.wait_for("a", "unloading")
    worker.resume()
    assert text_of(stream)
    assert answer_on(stopping).status == 200
    assert not worker.is_running()
    assert b'tokenrig_model_memory_bytes{model="a"} 0.0' in admin.server.ask("/metrics").body


def test_an_idle_model_is_unloaded_and_comes_back_with_the_parameters_of_its_start(admin):
    assert admin.post("start", model="dozy", ctx_len=64).status == 200
    admin.wait_for("dozy", "unloaded")
    assert admin.workers() == set()
    assert (
        admin.server.ask("/tokenize", {"model": "dozy", "prompt": "a"}).json()["max_model_len"]
        == 64
    )


def test_the_least_recently_used_model_makes_room_but_never_one_in_use(admin):
    first = start(admin, "a")
    start(admin, "b")
    assert admin.complete("a").status == 200
    assert admin.complete("c").status == 200
    assert loaded(admin) == ["a", "c"]

    stream = held_stream(admin, "a", first)
    assert admin.complete("c").status == 200
    assert admin.complete("b").status == 200
    assert loaded(admin) == ["a", "b"]
    first.resume()
    assert text_of(stream)

    refused = admin.complete("huge")
    assert refused.status == 503
    assert "2,000 MiB" in refused.error["message"]
    assert "1,000 MiB" in refused.error["message"]
    assert loaded(admin) == ["a", "b"]


def test_a_killed_worker_fails_only_its_own_requests(admin):
    doomed, other = start(admin, "a"), start(admin, "b")
    failing, stream = held_stream(admin, "a", doomed), held_stream(admin, "b", other)
    doomed.kill()
    failure = answer_on(failing)
    assert failure.status == 503
    assert "signal 9" in failure.error["message"]
    other.resume()
    assert text_of(stream) == admin.complete("a", **REQUEST).json()["choices"][0]["text"]
    assert other.is_running()


def test_a_worker_that_hangs_while_it_loads_is_ended(admin):
    assert "no progress" in admin.complete("stuck").error["message"]
    assert admin.workers() == set()


def test_a_worker_that_is_killed_while_it_waits_for_room_fails_its_requests_at_once(admin):
    holder = start(admin, "a")
    stream = held_stream(admin, "a", holder)
    children = holder.parent().children
    before = len(children())
    waiting = admin.server.send("/v1/completions", REQUEST | {"model": "big"})
    (worker,) = wait_until(lambda: admin.workers() - {holder})
    # Its files are found, and it has come to rest at its claim.
    wait_until(lambda: len(children()) == before + 1 and not worker.cpu_percent(0.2))
    worker.kill()
    assert "signal 9" in answer_on(waiting).error["message"]
    holder.resume()
    assert text_of(stream)


def test_a_worker_that_only_tokenizes_is_not_taken_for_hung(admin):
    worker = start(admin, "brisk")
    body = {"model": "brisk", "prompt": "ab a" * 5000}
    backlog = deque(admin.server.send("/tokenize", body) for _ in range(12))
    # Work that never lets up for more than step_timeout is the very thing tested.
    end = time.monotonic() + 1.2
    while backlog:
        assert answer_on(backlog.popleft()).status == 200
        if time.monotonic() < end:
            backlog.append(admin.server.send("/tokenize", body))
    assert worker.is_running()
