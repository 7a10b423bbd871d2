"""The engine alone, against a remote that misbehaves."""

import asyncio
import contextlib
import socket
import ssl
import threading

import pytest
import trustme

from tests.support.proxy import Proxy
from tests.support.scripted_server import (
    CLOSE,
    DONE,
    HANG,
    STREAM_HEAD,
    ScriptedServer,
    answer,
    delta,
    event,
    framed,
    refuse,
    stream,
    whole,
)
from tests.support.server import wait_until
from tokenrig.core.errors import InvalidInput, TokenrigError, Unavailable
from tokenrig.core.events import Text
from tokenrig.core.requests import Conversation, Generation, Message
from tokenrig.engines.remote.connection import Upstream
from tokenrig.engines.remote.engine import RemoteEngine
from tokenrig.protocol.upstream import failures
from tokenrig.protocol.urls import parse_address

CHAT = (Conversation((Message("user", "Hi"),)),)


@pytest.fixture(autouse=True)
def _quick_backoff(monkeypatch):
    monkeypatch.setattr(failures, "_FIRST_BACKOFF", 0.001)


def in_turn(*replies):
    """The last reply repeats."""
    return ScriptedServer(lambda request: replies[min(request.number, len(replies) - 1)])


def run(url, work, **settings):
    async def main():
        engine = RemoteEngine(Upstream("the remote", parse_address(url), "m", **settings))
        try:
            async with asyncio.timeout(30):
                return await work(engine)
        finally:
            await engine.close()

    return asyncio.run(main())


async def chat(engine, **options):
    """The text, and the error that ended it."""
    text = ""
    try:
        with contextlib.closing(await engine.generate(Generation(CHAT, **options))) as reply:
            async for events in reply:
                text += "".join(e.text for e in events if isinstance(e, Text))
    except TokenrigError as error:
        return text, error
    return text, None


def until(condition):
    return asyncio.to_thread(wait_until, condition, 20)


@pytest.mark.parametrize(
    "failure",
    [
        refuse(429),
        refuse(503),
        refuse(400, x_should_retry="true"),
        [CLOSE],
        stream(delta(role="assistant"), CLOSE),
        stream(event({"error": {"message": "busy", "type": "server_error"}})),
        whole(200, {"error": {"message": "busy", "code": 503}}),
    ],
)
def test_a_failure_before_the_first_token_is_retried(failure):
    with in_turn(failure, failure, answer()) as remote:
        assert run(remote.url, chat) == ("a b c", None)
        assert [r.body for r in remote.requests] == [remote.requests[0].body] * 3


@pytest.mark.parametrize(
    ("failure", "status", "attempts"),
    [
        (refuse(500), 500, 3),
        # Once more, without stream_options.
        (refuse(400), 400, 2),
        (refuse(403), 403, 1),
        (refuse(500, x_should_retry="false"), 500, 1),
        (refuse(429, retry_after=61), 429, 1),
        (whole(307, b"", location="/elsewhere"), 502, 1),
        (whole(200, b"<html>", "text/html"), 502, 1),
        ([b"not HTTP at all\r\n\r\n"], 502, 1),
        ([b"HTTP/1.1 400 Endless\r\n\r\n", b"x" * 2**17, HANG], 400, 2),
    ],
)
def test_the_last_failure_is_the_answer(failure, status, attempts):
    with in_turn(failure) as remote:
        assert (run(remote.url, chat)[1].status, len(remote.requests)) == (status, attempts)


@pytest.mark.parametrize("ending", [CLOSE, event({"error": {"type": "server_error"}})])
def test_nothing_is_retried_after_the_first_token_even_if_it_was_not_read_yet(ending):
    async def late(engine):
        with contextlib.closing(await engine.generate(Generation(CHAT))) as reply:
            # The loss of the connection reaches the event loop before the token is asked for.
            await asyncio.sleep(0.05)
            assert await anext(reply) == [Text(0, "a")]
            with pytest.raises(TokenrigError):
                await anext(reply)

    with in_turn(stream(delta("a"), ending), answer()) as remote:
        run(remote.url, late)
        assert len(remote.requests) == 1


@pytest.mark.parametrize("header", [{"retry_after_ms": 150}, {"retry_after": 0.15}])
def test_the_wait_that_is_asked_for_is_kept(header):
    with in_turn(refuse(429, **header), answer()) as remote:
        assert run(remote.url, chat)[1] is None
        assert remote.requests[1].time - remote.requests[0].time >= 0.15


def test_a_wait_beyond_the_timeout_is_left_to_the_client():
    with in_turn(refuse(429, retry_after=20)) as remote:
        assert run(remote.url, chat, timeout=10)[1].retry_after == 20


@pytest.mark.parametrize("reply", [[HANG], stream(HANG), stream(delta("a"), HANG)])
@pytest.mark.parametrize("setting", ["timeout", "idle_timeout"])
def test_a_timeout_names_its_setting_and_is_not_retried(reply, setting):
    with in_turn(reply) as remote:
        _, error = run(remote.url, chat, **{setting: 0.15})
        assert error.status == 504
        assert error.message.endswith(f"raise {setting}.")
        assert len(wait_until(lambda: remote.requests)) == 1


def test_a_whole_reply_may_be_silent_for_long():
    reply = whole(200, {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}]})
    with in_turn([0.2, *reply]) as remote:
        assert run(remote.url, lambda e: chat(e, streamed=False), idle_timeout=0.05) == ("a", None)


def test_a_slow_reader_holds_the_remote_back_and_is_not_taken_for_its_silence():
    written, piece = [], framed(delta("x" * 2**16))

    def flood(request):
        yield STREAM_HEAD
        for _ in range(2000):
            written.append(1)
            yield piece
        yield from (framed(DONE), framed(b""))

    async def stall(engine):
        with contextlib.closing(await engine.generate(Generation(CHAT))) as reply:
            await anext(reply)
            await asyncio.sleep(1.2)
            held = len(written)
            while len(written) < min(held + 10, 2000):
                await anext(reply)
            return held

    with ScriptedServer(flood) as remote:
        assert run(remote.url, stall, idle_timeout=1) < 1000


@pytest.mark.parametrize("reply", [[HANG], stream(HANG), refuse(429, retry_after=20)])
def test_closing_the_engine_fails_what_is_in_flight(reply):
    async def interrupted(engine):
        asking = asyncio.create_task(chat(engine))
        await until(lambda: remote.requests)
        await engine.close()
        return (await asking)[1], (await chat(engine))[1]

    with in_turn(reply) as remote:
        assert all(isinstance(error, Unavailable) for error in run(remote.url, interrupted))
        assert len(remote.requests) == 1


def test_a_stream_closed_by_another_task_is_not_sent_again():
    async def cancelled(engine):
        reply = await engine.generate(Generation(CHAT))
        reading = asyncio.ensure_future(anext(reply))
        await asyncio.sleep(0)
        reply.close()
        with pytest.raises(Unavailable):
            await reading

    with in_turn(stream(HANG), answer()) as remote:
        run(remote.url, cancelled)
        assert len(remote.requests) == 1


def test_a_connection_is_used_again_when_its_body_ends_after_done_and_keeps_no_cookie():
    done, head = threading.Event(), STREAM_HEAD.replace(b"\r\n\r\n", b"\r\nSet-Cookie: a=b\r\n\r\n")

    def script(request):
        yield head + framed(delta("a", "stop") + DONE)
        done.wait(20)
        yield framed(b"")

    async def repeatedly(engine):
        for _ in range(2):
            assert await chat(engine) == ("a", None)
            done.set()
            await until(lambda: engine.pool._session.connector._conns)

    with ScriptedServer(script) as remote:
        run(remote.url.replace("127.0.0.1", "localhost"), repeatedly)
        first, second = remote.requests
        assert (second.connection, second.headers["cookie"]) == (first.connection, None)


def test_no_request_waits_for_a_connection():
    everyone = threading.Barrier(110, timeout=20)

    def script(request):
        everyone.wait()
        return answer()

    async def together(engine):
        return await asyncio.gather(*(chat(engine) for _ in range(everyone.parties)))

    with ScriptedServer(script) as remote:
        assert set(run(remote.url, together, retries=0)) == {("a b c", None)}


def test_a_remote_that_is_not_there_gives_the_remedy():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        _, error = run(f"127.0.0.1:{deaf.getsockname()[1]}/v1?key=secret", chat)
    assert (error.status, error.code) == (503, "upstream_unreachable")
    assert "connection refused. Check the address" in error.message
    assert "secret" not in error.message


def test_a_refusal_that_only_quotes_a_field_teaches_nothing():
    async def twice(engine):
        return (await chat(engine))[1].status, await chat(engine)

    quoting = refuse(400, "Bad input: {'stream_options': ...}")
    with in_turn(quoting, refuse(400), answer()) as remote:
        assert run(remote.url, twice) == (400, ("a b c", None))
        assert ["stream_options" in r.body for r in remote.requests] == [True, False, True]


def test_other_routes():
    async def calls(engine):
        return await engine.call("GET", "models"), await engine.call("POST", "/t", {"a": 1})

    with in_turn(whole(200, b"")) as remote:
        assert run(remote.url, calls) == ({"data": [{"id": "m"}]}, None)
        assert [(r.path, r.body) for r in remote.requests] == [("/t", {"a": 1})]


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A server's context, and the file of the authority that signed its certificate."""
    signer, path = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    signer.cert_pem.write_to_path(path)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    signer.issue_cert("127.0.0.1").configure_cert(context)
    return context, str(path)


def test_a_private_authority_must_be_named(authority):
    with ScriptedServer(tls=authority[0]) as remote:
        assert "ca_bundle" in run(remote.url, chat)[1].message
        assert run(remote.url, chat, ca_bundle=authority[1]) == ("a b c", None)
        with pytest.raises(InvalidInput, match="ca_bundle"):
            run(remote.url, chat, ca_bundle=__file__)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_environments_proxy_is_used_unless_exempt(scheme, authority, monkeypatch):
    def ask(**settings):
        return run(remote.url, chat, ca_bundle=authority[1], **settings)

    remote = ScriptedServer(tls=authority[0] if scheme == "https" else None)
    with remote, Proxy(remote.server_address[1], login="dTpw") as proxy:
        monkeypatch.setenv(f"{scheme}_proxy", f"http://u:p@{proxy.authority}")
        assert (ask(), proxy.heads) == (("a b c", None), [])
        monkeypatch.setenv("no_proxy", "other")
        assert (ask(use_proxy=False), proxy.heads) == (("a b c", None), [])
        assert (ask(), len(proxy.heads)) == (("a b c", None), 1)
        assert scheme == "http" or "proxy-authorization" not in remote.requests[-1].headers
