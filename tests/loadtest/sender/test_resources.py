import asyncio
import os
import resource

import uvloop

from tests.support.scripted_server import STREAM_HEAD, ScriptedServer, answer, delta, framed
from tokenrig.loadtest.network import Route
from tokenrig.loadtest.recording.reply_reader import Reply
from tokenrig.loadtest.sender.connection import Timeouts
from tokenrig.loadtest.sender.dialer import Dialer
from tokenrig.protocol.urls import parse_address

MIB = 2**20


def endless_if_asked(request):
    if not request.body:
        yield from answer()
        return
    yield STREAM_HEAD
    while True:
        yield framed(delta("x" * 20_000))


async def ask(dialer, body):
    connection = await dialer.open()
    await connection.send(b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n" + body)
    exchange = connection.take_exchange()
    connection.close()
    return exchange


def test_endless_replies_share_one_bound_and_short_ones_are_spared():
    async def play(url):
        dialer = Dialer(Route(parse_address(url)), Timeouts(), 8 * MIB)
        during = await asyncio.gather(*(ask(dialer, body) for body in [b"1"] * 6 + [b"0"]))
        return [*during, await ask(dialer, b"0")]

    with ScriptedServer(endless_if_asked) as server:
        exchanges = uvloop.run(play(server.url))
    replies = list(map(Reply, exchanges))
    assert [r.failure and r.failure.cause for r in replies] == ["client_resources"] * 6 + [None] * 2
    assert all(len(each.body) <= MIB for each in exchanges)
    assert all(reply.chunks[0].text == "x" * 20_000 for reply in replies[:6])


def test_a_name_that_cannot_be_resolved_for_lack_of_files_is_not_the_servers_fault():
    async def play(url):
        dialer = Dialer(Route(parse_address(url)), Timeouts())
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.close(lowest_free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free, usual[1]))
        try:
            return await dialer.open()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)

    with ScriptedServer() as server:
        fault = uvloop.run(play(server.url.replace("127.0.0.1", "localhost")))
    assert fault.cause == "client_resources"
    assert "Too many open files" in fault.detail
