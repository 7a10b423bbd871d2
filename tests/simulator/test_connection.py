import re
import socket
from urllib.parse import urlsplit

import pytest

from tokenrig.simulator.connection import MOST_BODY_BYTES, Reader

BODY = b'{"prompt": "a", "max_tokens": 2, "stream": true}'
LINE = b"POST /v1/completions HTTP/1.1\r\n"
CLOSE = b"connection: close\r\n"


def post(headers=b""):
    return b"%b%bcontent-length: %d\r\n\r\n%b" % (LINE, headers, len(BODY), BODY)


def connect(simulator):
    return socket.create_connection(("127.0.0.1", urlsplit(simulator.url).port), timeout=60)


def exchange(simulator, data):
    with connect(simulator) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.mark.parametrize(
    "data",
    [
        post(),
        post(b"connection: upgrade\r\nupgrade: h2c\r\n"),
        b"%btransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (LINE, len(BODY), BODY),
    ],
)
@pytest.mark.parametrize("size", [1, 10_000])
def test_requests_are_read_however_they_are_framed_and_split(data, size):
    reader = Reader()
    for start in range(0, 2 * len(data), size):
        reader.feed((data * 2)[start : start + size])
    assert [(r.target, r.body) for r in reader.ready] == [("/v1/completions", BODY)] * 2


def test_requests_sent_ahead_are_answered_in_order(instant):
    data = post() + b"HEAD /health HTTP/1.1\r\n\r\nGET /absent HTTP/1.1\r\n\r\n" + post(CLOSE)
    answers = exchange(instant, data)
    assert re.findall(rb"HTTP/1.1 (\d+)", answers) == [b"200", b"200", b"404", b"200"]
    assert answers.count(b"[DONE]") == 2
    assert b'"ok"' not in answers


def test_a_client_that_asks_first_is_told_to_go_on(instant):
    with connect(instant) as connection, connection.makefile("rb") as answers:
        connection.sendall(post(b"expect: 100-continue\r\n" + CLOSE).removesuffix(BODY))
        assert answers.readline() == b"HTTP/1.1 100 Continue\r\n"
        connection.sendall(BODY)
        assert b"[DONE]" in answers.read()


def test_an_old_client_gets_a_stream_without_chunks(instant):
    head, _, body = exchange(instant, post().replace(b"1.1", b"1.0")).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert re.fullmatch(rb"(data: .*\n\n){4}", body)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 hello", 400),
        (LINE + b"content-length: -1\r\n\r\n", 400),
        (LINE + b"content-length: %d\r\n\r\n" % (MOST_BODY_BYTES + 1), 413),
        (LINE + b"x: " + b"y" * 2**20, 413),
    ],
    ids=["not http", "negative length", "long body", "long header"],
)
def test_what_cannot_be_read_is_refused_and_the_connection_closed(instant, data, status):
    assert exchange(instant, data).startswith(b"HTTP/1.1 %d " % status)
    assert instant.ask("/health").status == 200


def test_a_body_of_unstated_length_is_bounded_too(instant):
    parts = (b" " * 2**20 for _ in range(MOST_BODY_BYTES // 2**20 + 4))
    answer = instant.ask("/v1/completions", parts)
    assert (answer.status, answer.error["code"]) == (413, "request_too_large")


def test_a_client_that_has_finished_sending_still_gets_an_immediate_answer(instant):
    with connect(instant) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)
        assert connection.makefile("rb").read().endswith(b'{"status":"ok"}')
