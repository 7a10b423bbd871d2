import asyncio

import pytest

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.tool_formats import any_version
from tokenrig.core.events import Finish, Text, ToolCallArguments, ToolCallStart, Usage
from tokenrig.core.reply import Reply
from tokenrig.engines.remote.tool_prompt import ParsedStream
from tokenrig.engines.stream import BufferedStream

CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'


def parsed(events, *, name="hermes", choices=1, stops=(), **expected):
    """The reply, and whether its source was closed early."""

    async def read():
        source = BufferedStream(lambda: closed.append(True))
        source.put(events)
        async for batch in ParsedStream(
            source, Expected(any_version(name), **expected), choices, stops
        ):
            reply.add(batch)

    reply, closed = Reply(choices), []
    asyncio.run(read())
    return reply, bool(closed)


@pytest.mark.parametrize(
    ("text", "theirs", "ours"),
    [
        (CALL, "eos_token", "tool_calls"),
        (CALL, "STOP", "tool_calls"),
        (CALL, "content_filter", "content_filter"),
        (CALL, "model_length", "model_length"),
        ("a", "tool_calls", "stop"),
        ("a", "eos_token", "eos_token"),
    ],
)
def test_a_servers_word_for_the_end_stays_unless_calls_say_more(text, theirs, ours):
    reply, _ = parsed([Text(0, text), Finish(0, theirs), Usage()])
    assert reply.choices[0].finish.reason == ours


def test_a_choice_that_has_stopped_leaves_the_others_and_the_counts_alone():
    texts = [Text(0, "a;"), Text(1, "b"), Text(0, CALL), Text(1, "c")]
    events = [*texts, Finish(0, "length"), Finish(1, "length"), Usage(1, 9)]
    reply, closed = parsed(events, choices=2, stops=[";"])
    assert [(c.text, c.calls, c.finish) for c in reply.choices] == [
        ("a", [], Finish(0, "stop", ";")),
        ("bc", [], Finish(1, "length")),
    ]
    assert (reply.usage, closed) == (Usage(1, 9), False)


def test_the_last_choice_to_stop_closes_the_source():
    reply, closed = parsed([Text(1, "a;"), Text(0, "b;")], choices=2, stops=[";"])
    assert (reply.usage, closed) == (Usage(), True)


@pytest.mark.parametrize("single", [False, True])
def test_the_servers_calls_and_ours_share_no_index_or_id(single):
    ours = '<|tool_call_begin|>functions.g:0<|tool_call_argument_begin|>{"b": 2}<|tool_call_end|>'
    events = [
        ToolCallStart(0, 0, "functions.g:0", "f"),
        Text(0, ours),
        ToolCallArguments(0, 0, '{"a": 1}'),
        Finish(0, "stop"),
        Usage(),
    ]
    calls = parsed(events, name="kimi", single=single)[0].choices[0].tool_calls
    expected = [("f", '{"a": 1}'), ("g", '{"b": 2}')][: 2 - single]
    assert [(call.name, call.arguments) for call in calls] == expected
    assert len({call.id for call in calls}) == len(expected)
