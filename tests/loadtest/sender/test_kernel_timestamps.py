import asyncio
import sys
import time

import psutil
import pytest
import uvloop

from tests.support.scripted_server import CLOSE, DONE, ScriptedServer, answer, delta, stream
from tokenrig.loadtest.exchange import SECOND
from tokenrig.loadtest.network import Route
from tokenrig.loadtest.sender import kernel_timestamps
from tokenrig.loadtest.sender.connection import Timeouts
from tokenrig.loadtest.sender.dialer import Dialer
from tokenrig.loadtest.sender.kernel_timestamps import is_worth_resting
from tokenrig.protocol.urls import parse_address

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps TCP")
REQUEST = b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"


def exchanges(script, count=1, meanwhile=lambda: None):
    async def play(server):
        dialer, found = Dialer(Route(parse_address(server.url)), Timeouts()), []
        for _ in range(count):
            connection = await dialer.open()
            # The kernel starts stamping a moment after the first socket asks for it.
            await asyncio.sleep(0.1 if count == 1 else 0)
            ended = connection.send(REQUEST)
            meanwhile()
            await ended
            found.append(connection.take_exchange())
            connection.close()
        return found

    with ScriptedServer(script) as server:
        return uvloop.run(play(server))


def test_a_reply_is_timed_when_it_came_and_not_when_it_was_read():
    written, free_again = [], []

    def note_when_written(request):
        yield from answer()
        written.append(time.monotonic_ns())

    def loaded_model_busy():
        while not written:
            time.sleep(0.01)
        time.sleep(0.2)
        free_again.append(time.monotonic_ns())

    (exchange,) = exchanges(note_when_written, meanwhile=loaded_model_busy)
    assert exchange.started < exchange.ended < free_again[0]


@pytest.mark.parametrize("shift_s", [-3600, 3600])
def test_a_wall_clock_that_is_set_gives_no_impossible_time(monkeypatch, shift_s):
    monkeypatch.setattr(kernel_timestamps, "time_ns", lambda: time.time_ns() + shift_s * SECOND)
    (exchange,) = exchanges(lambda _: stream(0.05, delta("a"), DONE))
    assert exchange.started + SECOND // 20 <= exchange.ended <= time.monotonic_ns()


def test_a_resting_sender_reads_everything_and_wakes_again(monkeypatch):
    paces = iter([True, True, False] * 999)
    monkeypatch.setattr(kernel_timestamps, "_WINDOW", 0)
    monkeypatch.setattr(kernel_timestamps, "is_worth_resting", lambda *_: next(paces))
    (exchange,) = exchanges(lambda _: stream(*[delta("a"), 0.002] * 30, b"x" * 10**6))
    assert exchange.body == delta("a") * 30 + b"x" * 10**6


def test_closed_connections_leave_no_file_open_and_their_numbers_serve_again():
    before = psutil.Process().num_fds()
    found = exchanges(lambda request: [CLOSE] if request.number % 2 else answer(), count=60)
    assert [each.fault and each.fault.cause for each in found] == [None, "closed_early"] * 30
    assert psutil.Process().num_fds() < before + 20


@pytest.mark.parametrize(
    ("reads_per_s", "streams", "requests_per_s", "rests"),
    [
        (25_600, 256, 120, True),
        (800, 8, 4, False),
        (25_600, 16, 8, False),
        (9000, 256, 3000, False),
    ],
)
def test_it_rests_only_where_that_changes_no_figure(reads_per_s, streams, requests_per_s, rests):
    assert is_worth_resting(reads_per_s, streams, requests_per_s) == rests
