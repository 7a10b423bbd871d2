"""Replies with no max_tokens never outgrow the room that was kept in llama-server's cache."""

import asyncio

import pytest

from tests.engines.managed.test_chat_prompts import CHAT, PLAIN, SEEING, folded, prompt
from tests.support.managed import answer, asking, until
from tokenrig.core.errors import Overloaded
from tokenrig.core.events import Finish, Logprobs
from tokenrig.engines.managed.request import AdmissionQueue

LETTERS = list("ABCDEFGHIJKLMNOPQRST")


def running(stand_in, script, **settings):
    stand_in.give("script", script)
    return stand_in.running("llama-server", **{"cache_tokens": 32, "slots": 8} | settings)


async def test_replies_that_together_outgrow_the_cache_all_arrive_whole(stand_in):
    async with running(stand_in, [*LETTERS, ""]) as engine:
        replies = await asyncio.gather(*(answer(engine, p, top_logprobs=1) for p in "abcd"))
        assert engine.activity[:3] == (0, 0, 0)
    for events in replies:
        usage = events[-1]
        assert (folded(events).text, events[-2]) == ("".join(LETTERS), Finish(0, "stop"))
        assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (1, 20, 1)
        assert [event.offset for event in events if isinstance(event, Logprobs)] == [*range(20)]
    asked = [(len(b["prompt"]), b["max_tokens"]) for b in stand_in.bodies if b["prompt"][0] == 97]
    assert asked == [(1, 4), (5, 4), (9, 8), (17, 15)]


async def test_the_context_and_stop_strings_end_a_reply_in_a_later_part(stand_in):
    async with running(stand_in, LETTERS, context=12) as engine:
        cut, stopped = await answer(engine, "a"), await answer(engine, "a", stop=("DEF",))
    assert (folded(cut).text, cut[-2].reason) == ("ABCDEFGHIJK", "length")
    assert (folded(stopped).text, stopped[-1].output_tokens) == ("ABC", 6)


async def test_a_character_of_several_tokens_is_in_the_next_parts_prompt(stand_in):
    async with running(stand_in, ["A", ["", "é"], "B", "C", ""]) as engine:
        events = await answer(engine, "a")
    assert (folded(events).text, events[-1].output_tokens) == ("AéBC", 5)
    assert prompt(stand_in.bodies[1]).startswith("aAéB")


async def test_a_grammar_goes_on_where_the_last_part_ended(stand_in):
    stand_in.give("template", PLAIN)
    stand_in.set("toolless")
    async with running(stand_in, ["{", "}", ""], slots=32) as engine:
        events = await answer(engine, CHAT, response_format={"type": "json_object"})
    first, second, last = stand_in.bodies
    assert (folded(events).text, prompt(second)[-1]) == ("{}", "{")
    assert second["grammar"].startswith("root ::= r0-rest")
    assert not first["grammar"].startswith("root ::= r0-rest")
    assert "r0-" not in last["grammar"].partition("\n")[0]


async def test_a_reply_outlives_an_overflow_unless_that_keeps_happening(stand_in):
    async with running(stand_in, [*LETTERS, ""]) as engine:
        stand_in.set("overflow")
        assert folded(await answer(engine, "a")).text == "".join(LETTERS)
        stand_in.set("overflow", "always")
        with pytest.raises(Overloaded, match="raise cache_tokens"):
            await answer(engine, "a")


@pytest.mark.parametrize(("chat", "sampling"), [(CHAT, {}), (SEEING, {"max_tokens": 5})])
async def test_a_reply_on_the_chat_route_gets_room_for_its_longest(stand_in, chat, sampling):
    stand_in.set("mute", "sees")
    async with running(stand_in, LETTERS, cache_tokens=500, context=300) as engine:
        starting = asyncio.create_task(engine.generate(asking(chat, sampling=sampling)))
        await until(lambda: stand_in.bodies)
        assert engine.activity[:3] == (1, 0, 300)
        starting.cancel()
        await asyncio.wait([starting])


async def test_a_reply_that_needs_more_room_waits_ahead_of_newcomers():
    admission, order, ended = AdmissionQueue(slots=4, tokens=10), [], asyncio.Event()

    async def use(name, tokens, then=None):
        async with admission.reserve(tokens) as resize:
            if then:
                await until(lambda: admission.waiting)
                await resize(then)
            order.append((name, admission.held))
            await ended.wait()

    tasks = [asyncio.create_task(use(*u)) for u in (("other", 5), ("long", 5, 8), ("new", 3))]
    await until(lambda: admission.waiting == 2)
    ended.set()
    await asyncio.gather(*tasks)
    assert order == [("other", 5), ("long", 8), ("new", 3)]
    assert (admission.held, admission.running) == (0, 0)
