import asyncio
import json
import signal
import sys
import threading

import pytest

import tokenrig
from tests.client.rig import GREEDY, asked, echo, ended, start_script
from tests.support.scripted_server import HANG, refuse, whole
from tests.support.server import wait_until
from tokenrig import TokenrigError
from tokenrig.client import batch

WORDS = [f"w{i}" for i in range(200)]


def outcomes(results):
    return [r.status if isinstance(r, TokenrigError) else r.text for r in results]


def test_order_is_kept_errors_stay_in_their_place_and_our_queue_never_overflows(client):
    conversations = ["b" * (i % 7 + 1) for i in range(40)]
    conversations[3], conversations[9] = "x" * 3000, [{"role": "user"}]
    results = client.chat_batch("tiny", iter(conversations), **GREEDY)
    assert (results[3].code, results[9].param) == ("context_length_exceeded", "messages[0].content")
    extra = {
        r.usage.input_tokens - len(c)
        for r, c in zip(results, conversations, strict=True)
        if isinstance(r, tokenrig.Reply)
    }
    assert len(extra) == 1
    assert sum(isinstance(result, tokenrig.Reply) for result in results) == 38


def test_no_more_are_open_than_asked(scripted, remote):
    together = threading.Barrier(5, timeout=20)

    def script(request):
        together.wait()
        return echo(request)

    remote.script = script
    assert outcomes(scripted.chat_batch("m", WORDS, concurrency=5)) == WORDS
    assert len({request.connection for request in remote.requests}) == 5


def test_a_429_pauses_everyone_for_as_long_as_it_asks(scripted, remote):
    together = threading.Barrier(8, timeout=20)

    def script(request):
        if request.number >= 8:
            return echo(request)
        together.wait()
        return refuse(429, retry_after_ms=200)

    remote.script = script
    assert outcomes(scripted.chat_batch("m", WORDS[:30], concurrency=8)) == WORDS[:30]
    assert len(remote.requests) == 38
    assert remote.requests[8].time - remote.requests[0].time >= 0.2


def test_one_that_is_always_refused_is_given_up(scripted, remote):
    remote.script = lambda r: refuse(429, retry_after_ms=1) if asked(r) == "w1" else echo(r)
    assert outcomes(scripted.chat_batch("m", WORDS[:3])) == ["w0", 429, "w2"]


def test_nothing_but_429s_ends_the_batch_in_the_end(scripted, remote, monkeypatch):
    monkeypatch.setattr(batch, "_LONGEST_PAUSE_S", 0.05)
    remote.script = lambda _: refuse(429, "Slow down", retry_after_ms=20)
    with pytest.raises(TokenrigError, match="Slow down"):
        scripted.chat_batch("m", WORDS, concurrency=8)
    assert len(remote.requests) < 24


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("broken", {}, "not a GGUF file"),
        ("./absent.gguf", {}, "absent.gguf"),
        ("encoder", {}, "is an embedding model"),
        ("tiny", {"temprature": 1}, "Did you mean"),
        ("tiny", {"reasoning_effort": "low"}, "no such switch"),
        ("tiny", {"logit_bias": {10**6: 1}}, "logit_bias"),
        ("tiny", {"concurrency": 0}, "concurrency"),
        ("tiny", {"conversations": [{"role": "user", "content": "a"}]}, "call chat"),
    ],
)
def test_what_would_hit_every_item_is_raised(client, model, options, words):
    with pytest.raises(TokenrigError, match=words):
        client.chat_batch(model, **{"conversations": WORDS[:4]} | options)


@pytest.mark.parametrize(
    ("refusal", "most"),
    [
        (refuse(401), 4),
        (whole(429, {"error": {"message": "no", "code": "insufficient_quota"}}), 4),
        (refuse(500), 36),
    ],
)
def test_it_stops_sending_then_and_keeps_the_replies_that_it_has(scripted, remote, refusal, most):
    remote.script = lambda _: refusal
    with pytest.raises(TokenrigError, match="no") as caught:
        scripted.chat_batch("m", WORDS, concurrency=4)
    assert len(remote.requests) <= most

    remote.script = lambda r: echo(r) if asked(r) in WORDS[:10] else refusal
    results = scripted.chat_batch("m", WORDS, concurrency=4)
    assert outcomes(results) == WORDS[:10] + [caught.value.status] * 190
    assert len(remote.requests) < 3 * most + 20


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_reply_is_asked_for_twice_after_an_interruption(remote, tmp_path, how):
    path = tmp_path / "replies.jsonl"
    remote.script = lambda r: echo(r) if r.number < 50 else [HANG]
    script = start_script(
        """
        import sys, tokenrig
        words = (f"w{i}" for i in range(200))
        tokenrig.Client(url=sys.argv[1]).chat_batch("m", words, resume=sys.argv[2], concurrency=4)
        """,
        remote.url,
        path,
    )
    wait_until(lambda: remote.hanging == 4)
    with tokenrig.Client(url=remote.url) as client:
        with pytest.raises(TokenrigError, match="Another batch is writing"):
            client.chat_batch("m", WORDS, resume=path)
        script.send_signal(how)
        assert ended(script)[0] == -how
        remote.script = echo
        assert outcomes(client.chat_batch("m", WORDS, resume=path)) == WORDS
    assert len(remote.requests) == 204


def test_a_cancelled_batch_can_be_resumed_at_once(to_remote, remote, tmp_path):
    remote.script = lambda r: [HANG] if r.number == 3 else echo(r)
    options = {"resume": tmp_path / "replies.jsonl", "concurrency": 1}

    async def twice():
        async with tokenrig.AsyncClient(**to_remote) as client:
            first = asyncio.create_task(client.chat_batch("m", WORDS[:5], **options))
            await asyncio.to_thread(wait_until, lambda: remote.hanging)
            first.cancel()
            await asyncio.wait([first])
            return await client.chat_batch("m", WORDS[:5], **options)

    assert outcomes(asyncio.run(twice())) == WORDS[:5]
    assert list(map(asked, remote.requests)) == ["w0", "w1", "w2", "w3", "w3", "w4"]


def hangs_on_w1(request):
    return [HANG] if asked(request) == "w1" else echo(request)


def finished(results):
    return [r.code if isinstance(r, TokenrigError) else r.text for r in results]


def test_ctrl_c_still_ends_the_program_which_can_first_take_what_was_finished(remote):
    remote.script = lambda r: [HANG] if asked(r) in ("w1", "w3") else echo(r)
    script = start_script(
        """
        import sys, tokenrig
        words = [f"w{i}" for i in range(5)]
        try:
            tokenrig.Client(url=sys.argv[1]).chat_batch("m", words, concurrency=2)
        except KeyboardInterrupt as error:
            assert tokenrig.partial_results(error) == tokenrig.partial_results()
            print(*(getattr(r, "text", "-") for r in tokenrig.partial_results()))
            raise
        """,
        remote.url,
    )
    wait_until(lambda: remote.hanging == 2)
    script.send_signal(signal.SIGINT)
    code, out, err = ended(script)
    assert (code, out) == (-signal.SIGINT, "w0 - w2 - -\n")
    assert "had 2 of its 5 replies. tokenrig.partial_results()" in err


def test_a_cancelled_batch_stays_cancelled_and_gives_what_was_finished(to_remote, remote):
    remote.script = hangs_on_w1

    async def in_time(client, limit):
        async with limit:
            await client.chat_batch("m", ["other", "w1"], concurrency=1)

    async def interrupt():
        async with tokenrig.AsyncClient(**to_remote) as client:
            cancelled = asyncio.create_task(client.chat_batch("m", WORDS[:3], concurrency=1))
            late = asyncio.create_task(in_time(client, limit := asyncio.timeout(None)))
            await asyncio.to_thread(wait_until, lambda: remote.hanging == 2)
            limit.reschedule(0)
            await asyncio.wait([late])
            cancelled.cancel()
            await asyncio.wait([cancelled])
            return cancelled, late.exception()

    cancelled, timeout = asyncio.run(interrupt())
    assert cancelled.cancelled()
    assert finished(tokenrig.partial_results()) == ["w0", "unfinished", "unfinished"]
    assert type(timeout) is TimeoutError
    assert finished(tokenrig.partial_results(timeout)) == ["other", "unfinished"]


def test_closing_the_client_keeps_what_was_finished_until_another_batch_begins(scripted, remote):
    remote.script = hangs_on_w1
    threading.Thread(target=lambda: wait_until(lambda: remote.hanging) and scripted.close()).start()
    with pytest.raises(TokenrigError, match="closed") as caught:
        scripted.chat_batch("m", WORDS[:2], concurrency=1)
    assert finished(tokenrig.partial_results()) == ["w0", "unfinished"]
    with pytest.raises(TokenrigError, match="concurrency") as refused:
        scripted.chat_batch("m", WORDS[:2], concurrency=0)
    assert tokenrig.partial_results() == tokenrig.partial_results(refused.value) == []
    assert finished(tokenrig.partial_results(caught.value)) == ["w0", "unfinished"]


def test_failed_items_are_tried_again_and_new_ones_added(scripted, remote, tmp_path):
    path = tmp_path / "replies.jsonl"
    remote.script = lambda r: refuse(500) if asked(r) == "w1" else echo(r)
    for _ in range(2):
        assert outcomes(scripted.chat_batch("m", WORDS[:3], resume=path)) == ["w0", 500, "w2"]
    remote.script = echo
    assert outcomes(scripted.chat_batch("m", WORDS[:4], resume=path)) == WORDS[:4]
    assert sorted(map(asked, remote.requests)) == ["w0", "w1", "w1", "w1", "w2", "w3"]
    assert json.loads(path.read_text().splitlines()[0])["format"] == 1


def test_progress_shows_in_a_notebook_or_when_asked(scripted, remote, capsys, monkeypatch):
    remote.script = lambda r: refuse(400) if asked(r) == "w1" else echo(r)

    def shown(**options):
        scripted.chat_batch("m", WORDS[:4], **options)
        return capsys.readouterr().err

    assert shown() == ""
    assert shown(progress=True).startswith("0/4 (0%)\n4/4 (100%), 1 failed, ")
    monkeypatch.setitem(sys.modules, "ipykernel", object())
    assert "\r4/4 (100%), 1 failed, " in shown()
    assert shown(progress=False) == ""
