"""Clients that send too much before any route sees it, or that stop sending or reading."""

import asyncio
import contextlib
import http.client
import json
import resource
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import uvicorn
import uvloop
from uvicorn.server import ServerState

from tests.support.faults.soak import narrow_socket
from tests.support.faults.strict_replies import PATHS, read_reply
from tests.support.faults.traffic import body_for
from tests.support.scripted_server import DONE, ScriptedServer, answer, delta, stream
from tests.support.server import Server, wait_until
from tokenrig.core.limits import Limits
from tokenrig.server.connection import bounded_protocol
from tokenrig.server.open_files import OpenFileWatch

PATIENCE_S = 0.4
HEALTH = b"GET /health HTTP/1.1\r\n"
CHUNKED = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n"


@pytest.fixture(scope="module")
def remote():
    with ScriptedServer() as running:
        yield running


@pytest.fixture(scope="module")
def impatient(remote):
    config = f"""
        limits.client_seconds = {PATIENCE_S}
        models.m = {{ source = "m", engine = "openai", base_url = "{remote.url}" }}
    """
    with Server(config=config, no_proxy="127.0.0.1") as server:
        yield server
        assert "Traceback" not in server.log


def exchange(server, *pieces, trickle=b""):
    """All that the server says before it hangs up, which it must."""
    said = b""
    address = ("127.0.0.1", urlsplit(server.url).port)
    with socket.create_connection(address, 30) as client, contextlib.suppress(ConnectionError):
        with contextlib.suppress(ConnectionError):
            for piece in pieces:
                client.sendall(piece)
        for _ in range(600):
            if not select.select([client], [], [], 0.05)[0]:
                client.sendall(trickle)
            elif data := client.recv(2**16):
                said += data
            else:
                return said
        pytest.fail("the server kept the connection")
    return said


def test_headers_are_allowed_up_to_their_limit(impatient):
    most = Limits().header_bytes
    assert impatient.ask("/health", headers={"x": "a" * (most - 200)}).status == 200
    refused = impatient.ask("/health", headers={"x": "a" * most})
    assert refused.status == 431
    assert "header_bytes" in refused.error["message"]


@pytest.mark.parametrize(
    ("start", "filling"),
    [(b"GET /", b"a"), (HEALTH + b"x: ", b"a"), (HEALTH, b"a:\r\n"), (CHUNKED + b"0\r\nx: ", b"a")],
    ids=["address", "value", "many", "trailer"],
)
def test_headers_that_never_end_are_cut_off(impatient, start, filling):
    sent = 0
    address = ("127.0.0.1", urlsplit(impatient.url).port)
    with socket.create_connection(address, 30) as client, contextlib.suppress(ConnectionError):
        client.sendall(start)
        while sent < 2**25:
            sent += client.send(filling * 2**14)
    assert sent < 2**25


def test_a_few_pipelined_requests_are_answered_and_a_flood_is_cut_off(impatient):
    def answers(count):
        last = HEALTH + b"connection: close\r\n\r\n"
        return exchange(impatient, (HEALTH + b"\r\n") * (count - 1) + last).count(b"200 OK")

    assert answers(100) == 100
    assert answers(10_000) < 200


def test_a_connection_that_never_finishes_a_request_is_closed(impatient):
    too_large = b"POST /tokenize HTTP/1.1\r\ncontent-length: 99999999\r\n\r\n"
    cases = [(b"", b""), (HEALTH, b""), (HEALTH, b"a:\r\n"), (HEALTH + b"\r\n", b"\r\n")]
    cases.append((too_large, b" "))
    with ThreadPoolExecutor(len(cases)) as pool:
        said = pool.map(lambda case: exchange(impatient, case[0], trickle=case[1])[9:12], cases)
    assert list(said) == [b"", b"", b"", b"200", b"413"]


def test_a_body_that_stops_or_trickles_gets_408_in_its_apis_shape(impatient):
    def refusal(api, trickle):
        connection = impatient.send(PATHS[api], b"{", {"content-length": "99999"})
        with contextlib.closing(connection):
            while not select.select([connection.sock], [], [], 0.05)[0]:
                connection.sock.sendall(trickle)
            got = connection.getresponse()
            error = read_reply(api, got.status, got.read(), streamed=False).error
        return got.status, "client_seconds" in error

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(refusal, PATHS, [b"", b" "] * 2)) == {(408, True)}


def test_a_crowd_is_accepted_within_a_few_turns_of_the_loop():
    async def turns_to_accept(count):
        state, config = ServerState(), uvicorn.Config(lambda: None, log_config=None, ws="none")
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as crowd:
            kind = bounded_protocol(Limits(), listener, OpenFileWatch())
            loop, turns = asyncio.get_running_loop(), 0
            server = await loop.create_server(lambda: kind(config, state, {}), sock=listener)
            crowd.callback(server.close)
            for _ in range(count):
                crowd.enter_context(socket.create_connection(listener.getsockname()))
            while len(state.connections) < count:
                await asyncio.sleep(0)
                turns += 1
            for connection in list(state.connections):
                connection.transport.abort()
        return turns

    assert uvloop.run(turns_to_accept(80)) < 20


def test_a_slow_model_is_not_taken_for_a_slow_client(impatient, remote):
    remote.script = lambda _: [2 * PATIENCE_S, *answer()]
    assert impatient.ask(PATHS["chat"], body_for("chat", "a", 1)).status == 200


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked what it holds")
def test_a_slow_reader_is_kept_while_the_kernels_buffer_drains():
    async def is_cut_off():
        """The test takes the looks, so that no pause of its own counts."""
        config = uvicorn.Config(lambda: None, log_config=None, ws="none")
        loop = asyncio.get_running_loop()
        with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**15)
            client.connect(listener.getsockname())
            accepted, _ = listener.accept()
            for one in (listener, client):
                one.setblocking(False)
            kind = bounded_protocol(Limits(), listener, OpenFileWatch())
            protocol = kind(config, ServerState(), {})
            transport, _ = await loop.connect_accepted_socket(lambda: protocol, accepted)
            with contextlib.closing(transport):
                transport.write(bytes(2**24))
                for _ in range(6):
                    left = 2**17
                    while left and not transport.is_closing():
                        left -= len(await loop.sock_recv(client, left))
                    # As if it were answering.
                    protocol._idle_checks = 0
                    protocol._check()
                cut = transport.is_closing()
                transport.abort()
        return cut

    assert not uvloop.run(is_cut_off())


def test_a_reader_that_never_reads_is_cut_off(impatient, remote):
    remote.script = lambda _: stream(*[delta("a" * 2**16)] * 32, delta(None, "stop"), DONE)
    body = json.dumps(body_for("chat", "a", 1, stream=True)).encode()
    connection = impatient.connect()
    connection.sock = narrow_socket(connection.port)
    with contextlib.closing(connection):
        connection.request("POST", PATHS["chat"], body)
        ours, process = connection.sock.getsockname(), psutil.Process(impatient.process.pid)
        response = connection.getresponse()
        wait_until(lambda: all(one.raddr != ours for one in process.net_connections()), 30)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux sets another process's limits")
def test_running_out_of_files_is_logged_once_and_passes(impatient):
    def is_dropped():
        client = crowd.enter_context(socket.create_connection(address, 30))
        with contextlib.suppress(ConnectionError):
            client.sendall(HEALTH + b"\r\n")
            return not client.recv(2**16)
        return True

    process, address = (
        psutil.Process(impatient.process.pid),
        ("127.0.0.1", impatient.connect().port),
    )
    usual, most = process.rlimit(resource.RLIMIT_NOFILE), process.num_fds() + 10
    with contextlib.ExitStack() as crowd:
        process.rlimit(resource.RLIMIT_NOFILE, (most, usual[1]))
        crowd.callback(process.rlimit, resource.RLIMIT_NOFILE, usual)
        assert sum(is_dropped() for _ in range(50)) > 10
    impatient.ask("/v1/models", headers={"x-request-id": "afterwards"})
    wait_until(lambda: "afterwards" in impatient.log)
    assert impatient.log.count(f"its limit of {most} open files") == 1
