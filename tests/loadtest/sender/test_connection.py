import gc

import pytest
import uvloop

from tests.support.scripted_server import DONE, STREAM_HEAD, delta, framed, stream, whole
from tokenrig.loadtest.sender import connection as module
from tokenrig.loadtest.sender.connection import Connection, Timeouts

BODY = delta("a") + DONE
STREAM = b"".join(stream(delta("a"), DONE))


class Transport:
    def write(self, data):
        pass

    def abort(self):
        pass


def receive(*reads, then_close=False):
    async def play():
        connection = Connection(Timeouts())
        connection.connection_made(Transport())
        done = connection.send(b"")
        for data in reads:
            connection.data_received(data)
        if then_close:
            connection.eof_received()
        assert done.done()
        return connection.take_exchange(), connection.is_open

    return uvloop.run(play())


@pytest.mark.parametrize(
    "reply", [STREAM, whole(200, BODY)[0], b"HTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" + STREAM]
)
def test_a_reply_is_the_same_when_it_comes_a_byte_at_a_time(reply):
    for reads in ([reply], [bytes([byte]) for byte in reply]):
        exchange, is_open = receive(*reads)
        assert (exchange.status, exchange.body, exchange.fault) == (200, BODY, None)
        assert exchange.header("content-type")
        assert not exchange.header("link")
        assert is_open


def test_each_read_is_stamped_with_its_part_of_the_body():
    exchange, _ = receive(STREAM_HEAD, framed(b"a") + framed(b"b"), framed(b"c") + framed(b""))
    times, parts = zip(*exchange.reads(), strict=True)
    assert parts == (b"", b"ab", b"c")
    assert exchange.started <= times[0] <= times[1] <= times[2] == exchange.ended


def test_a_reply_with_no_length_ends_when_the_connection_does():
    exchange, _ = receive(b"HTTP/1.0 200 OK\r\n\r\n" + BODY, then_close=True)
    assert (exchange.body, exchange.fault) == (BODY, None)


@pytest.mark.parametrize("reply", [STREAM, whole(200, BODY)[0]])
def test_a_reply_cut_at_any_byte_is_a_fault(reply):
    for place in range(len(reply)):
        assert receive(reply[:place], then_close=True)[0].fault.cause == "closed_early"


@pytest.mark.parametrize("reads", [whole(200, BODY, Connection="close"), [STREAM, b"HTTP/1.1 408"]])
def test_a_connection_that_the_server_is_done_with_is_not_kept(reads):
    exchange, is_open = receive(*reads)
    assert (exchange.fault, is_open) == (None, False)


def test_what_is_not_http_is_a_fault():
    assert receive(b"SSH-2.0-Other\r\n")[0].fault.cause == "malformed_reply"


def test_an_endless_reply_is_cut_off(monkeypatch):
    monkeypatch.setattr(module, "MAX_REPLY_BYTES", 1000)
    assert receive(STREAM_HEAD, framed(b"x" * 1000))[0].fault.cause == "reply_too_large"


def test_a_reply_is_freed_without_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        receive(STREAM)
        assert not [item for item in gc.get_objects() if type(item) is module._Response]
    finally:
        gc.enable()
