import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted_server import DONE, STREAM_HEAD, delta, framed
from tokenrig import Text, TokenrigError
from tokenrig.client import backend
from tokenrig.core.request_memory import MemoryPool

PIECE = framed(delta("x" * 10_000))


@pytest.fixture
def pool(monkeypatch):
    small = MemoryPool(2**20, setting=None)
    monkeypatch.setattr(backend, "_pool", lambda _: small)
    return small


def endless(left):
    try:
        yield STREAM_HEAD
        while True:
            yield PIECE
    finally:
        left.set()


def test_an_endless_reply_fails_once_it_has_had_its_share(scripted, remote, pool):
    remote.script = lambda _: endless(threading.Event())
    with pytest.raises(TokenrigError, match="bytes of memory"):
        scripted.chat("m", "a")
    assert pool.used == 0


def test_an_endless_stream_that_is_not_read_is_left(scripted, remote, pool):
    left = threading.Event()
    remote.script = lambda _: endless(left)
    events = scripted.stream("m", "a")
    next(events)
    assert left.wait(60)
    with pytest.raises(TokenrigError, match="bytes of memory"):
        list(events)
    assert pool.used == 0


def test_a_stream_that_is_read_may_be_longer_than_the_bound(scripted, remote, pool):
    read = threading.Semaphore()

    def in_step(_):
        yield STREAM_HEAD
        for _ in range(100):
            read.acquire(timeout=60)
            yield PIECE
        yield framed(delta(finish="stop") + DONE) + framed(b"")

    remote.script, length = in_step, 0
    for event in scripted.stream("m", "a"):
        length += len(event.text) if isinstance(event, Text) else 0
        read.release()
    assert length == 100 * 10_000


def test_endless_bodies_that_never_become_events_share_the_bound(scripted, remote, pool):
    def endless_document(_):
        yield b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n" + b'{"id": "'
        while True:
            yield b"x" * 10_000

    remote.script = endless_document
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(call, "m", "a") for call in [scripted.chat, scripted.embed] * 2]
    assert all("memory" in call.exception().message for call in calls)
    assert pool.used == 0
