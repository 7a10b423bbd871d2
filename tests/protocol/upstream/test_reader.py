import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted_server import DONE, delta, event, usage
from tokenrig.core.events import (
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Timings,
    TokenLogprob,
    ToolCallArguments,
    ToolCallStart,
    Usage,
)
from tokenrig.core.reply import Reply
from tokenrig.core.requests import Generation, RawText
from tokenrig.protocol import sse
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream import reader as reader_module
from tokenrig.protocol.upstream.reader import ReplyReader

STOP = delta(finish="stop")
END = [Finish(0, "stop"), Usage()]


def read(*pieces, streamed=True, **options):
    reader = ReplyReader(Generation((RawText("p"),), **options), Secrets(), streamed=streamed)
    events = []
    for piece in [*filter(None, pieces), b""]:
        if not reader.ended:
            events += reader.feed(piece)
    assert reader.ended
    return events, reader.error


def events_of(*pieces, **options):
    events, error = read(*pieces, **options)
    assert error is None
    return events


def choice(**fields):
    return event({"choices": [fields]})


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def calls_of(*pieces, **options):
    reply = Reply(1)
    reply.add(events_of(*pieces, **options))
    return reply.choices[0].tool_calls


@pytest.mark.parametrize(
    "noise",
    [
        delta(None, role="assistant"),
        delta("", role="assistant", tool_calls=[]),
        event({"id": "", "choices": [], "prompt_filter_results": []}),
        choice(index=0, finish_reason=None, content_filter_offsets={"check_offset": 4}),
        b":\n\n: ping\n\n",
        b"id: 1\n",
        b"data:\n\n",
        b'event: ping\ndata: {"type": "ping"}\n\n',
    ],
)
def test_what_holds_no_token_gives_no_event(noise):
    assert events_of(noise, delta("hi"), STOP, noise, DONE) == [Text(0, "hi"), *END]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_comes_under_either_name(name):
    assert events_of(delta("a", **{name: "hm"}), STOP) == [Reasoning(0, "hm"), Text(0, "a"), *END]


def test_content_in_parts_is_sorted_into_reasoning_and_text():
    parts = [{"thinking": [{"text": "hm"}]}, {"type": "text", "text": "a"}]
    assert events_of(delta(parts), STOP) == [Reasoning(0, "hm"), Text(0, "a"), *END]


def test_a_refusal_is_marked():
    assert events_of(delta(refusal="No."), STOP)[0] == Text(0, "No.", refusal=True)


def test_a_late_verdict_of_the_filter_overrules_the_finish():
    verdict = choice(index=0, finish_reason="content_filter")
    assert events_of(delta("a"), STOP, verdict, STOP, DONE)[1:-1] == [Finish(0, "content_filter")]


def test_the_last_usage_counts_with_its_details_and_timings():
    details = {
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 500},
    }
    timings = event({"timings": {"queue_ms": 1, "prefill_ms": 2, "decode_ms": 3}})
    events = events_of(usage(7, 1), STOP, usage(7, 502, **details), timings, DONE)
    assert events[-1] == Usage(7, 502, 4, Timings(1, 2, 3), 500)


@pytest.mark.parametrize(("cached", "written", "reasoned"), [(0, 103, 100), (100, 3, None)])
def test_reasoning_that_only_the_total_holds_counts_as_output(cached, written, reasoned):
    counts = usage(7, 3, total_tokens=110, prompt_tokens_details={"cached_tokens": cached})
    assert events_of(STOP, counts, event({"usage": {}}), DONE)[-1] == Usage(
        7, written, cached, None, reasoned
    )


def test_timings_of_another_kind_are_not_filled_in():
    assert events_of(STOP, event({"timings": {"prompt_ms": 2}}), DONE) == END


@pytest.mark.parametrize(("given", "kept"), [("END", "END"), (2, None)])
def test_a_stop_reason_is_a_string(given, kept):
    assert events_of(choice(finish_reason="stop", stop_reason=given))[0] == Finish(0, "stop", kept)


@pytest.mark.parametrize(
    ("failure", "status", "said"),
    [
        (event({"error": {"message": "x"}}), 502, "x"),
        (event({"object": "error", "message": "long", "code": 400}), 400, "long"),
        (event({"error": {"message": "slow", "type": "rate_limit_error"}}), 429, "slow"),
        (b"event: error\ndata: overloaded\n\n", 502, "overloaded"),
        (choice(finish_reason="error", error={"code": 503, "message": "gone"}), 503, "gone"),
        (choice(finish_reason="abort"), 502, "abort"),
        (choice(index=1, delta={"content": "b"}), 502, "not asked for"),
        (choice(index=-1, delta={"content": "b"}), 502, "not asked for"),
        (b"data: {not json\n\n", 502, "not in OpenAI's format"),
        (call(None, "{}", index=0), 502, "no name"),
    ],
)
def test_a_failure_comes_after_the_text_before_it(failure, status, said):
    events, error = read(delta("a") + failure + DONE)
    assert (events, error.status) == ([Text(0, "a")], status)
    assert said in error.message


def test_a_stream_that_ends_early_fails():
    assert read(delta("a"))[1].code == "incomplete_reply"


def test_a_remote_that_ignores_n_fails():
    assert "1 choices of 2" in read(delta("a", "stop"), DONE, n=2)[1].message


def test_an_event_and_a_body_have_limits(monkeypatch):
    _, error = read(b"data: " + b"x" * sse.MAX_EVENT_BYTES + b"x")
    assert (error.status, error.code) == (502, "event_too_large")
    monkeypatch.setattr(reader_module, "MAX_BODY_BYTES", 100)
    assert "over 100 bytes" in read(b"{", b" " * 100, streamed=False)[1].message


def test_a_body_is_known_by_its_first_byte():
    whole = json.dumps({"choices": [{"message": {"content": "a"}}]}, indent=1).encode()
    expected = [Text(0, "a"), *END]
    assert events_of(b"\xef\xbb", b"\xbf\n", whole, streamed=False) == expected
    assert events_of(b"\n", delta("a"), DONE, streamed=False) == expected
    assert read(b"<html>", streamed=False)[1].code == "malformed_reply"


def test_of_a_message_and_a_delta_together_a_whole_reply_means_the_message():
    both = {"message": {"content": "ab"}, "delta": {"content": "b"}, "finish_reason": "stop"}
    assert events_of(json.dumps({"choices": [both]}).encode(), streamed=False)[0] == Text(0, "ab")
    assert events_of(choice(**both))[0] == Text(0, "b")


F, G = '{"x": 1}', '{"y": 2}'
SPELLINGS = {
    "as specified": [
        call("f", "", index=0, id="a"),
        call(None, F[:3], index=0),
        call(None, F[3:], index=0),
        call("g", "", index=1, id="b"),
        call(None, G, index=1),
    ],
    "numbered from 1": [call("f", F, index=1, id="a"), call("g", G, index=3, id="b")],
    "no index": [call("f", F[:3], id="a"), call(None, F[3:]), call("g", G, id="b")],
    "no id": [call("f", F, index=0), call("g", G, index=1)],
    "neither": [call("f", F), call("g", G)],
    "one index": [call("f", F, index=0, id="a"), call("g", G, index=0, id="b")],
    "one index and an empty id": [call("f", F, index=0, id=""), call("g", G, index=0, id="")],
    "one id": [call("f", F, index=0, id="a"), call("g", G, index=1, id="a")],
    "names repeated": [call("f", F[:3], index=0), call("f", F[3:], index=0), call("g", G, index=1)],
    "an id for each piece": [
        call("f", F[:3], index=0, id="a"),
        call("", F[3:], index=0, id="z"),
        call("g", G, index=1, id="b"),
    ],
    "an index for each piece": [call("f", index=0), call(None, F, index=1), call("g", G, index=2)],
    "interleaved": [
        call("f", index=0, id="a"),
        call("g", index=1, id="b"),
        call(None, G, index=1),
        call(None, F, index=0),
    ],
    "sent again whole": [call("f", F, id="a"), call("f", F, id="a"), call("g", G, id="b")],
    "finished after each": [call("f", F, id="a"), delta(finish="tool_calls"), call("g", G, id="b")],
    "objects": [call("f", json.loads(F), id="a"), call("g", json.loads(G), id="b")],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_calls_are_two_calls_however_they_are_sent(spelling):
    calls = calls_of(*SPELLINGS[spelling], DONE)
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("f", {"x": 1}), ("g", {"y": 2})]
    assert len({c.id for c in calls} - {""}) == 2


def test_one_function_can_be_called_twice_with_no_ids():
    assert [c.arguments for c in calls_of(call("f", F), call("f", F), DONE)] == [F, F]


def test_a_name_may_come_in_pieces_and_a_call_always_has_arguments():
    assert events_of(call("get_", index=0, id="a"), call("time", "", index=0), DONE) == [
        ToolCallStart(0, 0, "a", "get_time"),
        ToolCallArguments(0, 0, "{}"),
        Finish(0, "tool_calls"),
        Usage(),
    ]


def test_chat_logprobs_keep_their_bytes_and_are_finite():
    entries = [
        {"token": "?", "logprob": -1, "bytes": [0xC3], "top_logprobs": [{"token": "e"}]},
        {"token": "?", "logprob": -math.inf, "bytes": [0xA9]},
        {"token": "s", "logprob": -2, "bytes": None},
    ]
    data = choice(delta={"content": "és"}, logprobs={"content": entries})
    assert events_of(data, DONE, top_logprobs=1)[:4] == [
        Logprobs(0, TokenLogprob(b"\xc3", -1), (TokenLogprob(b"e", -9999),), 0),
        Logprobs(0, TokenLogprob(b"\xa9", -9999), (), 0),
        Logprobs(0, TokenLogprob(b"s", -2), (), 1),
        Text(0, "és"),
    ]


def test_text_logprobs_are_counted_from_the_reply_and_hold_only_the_likeliest():
    logprobs = {
        "tokens": ["ab", "bytes:\\xc3"],
        "token_logprobs": [-3, -1],
        "top_logprobs": [{"ab": -3, "x": -0.5}, None],
        "text_offset": [40, 42],
    }
    assert events_of(choice(text="ab", logprobs=logprobs), DONE, top_logprobs=1)[:2] == [
        Logprobs(0, TokenLogprob(b"ab", -3), (TokenLogprob(b"x", -0.5),), 0),
        Logprobs(0, TokenLogprob(b"\xc3", -1), (), 2),
    ]


def maybe(**fields):
    return st.fixed_dictionaries({}, optional=fields)


WORDS = st.sampled_from([None, "", " ", "a", "é世", "{}", '{"x":', "1}"])
FUNCTION = maybe(name=WORDS, arguments=WORDS)
CALL = maybe(index=st.sampled_from([None, 0, 1, 5]), id=WORDS, function=FUNCTION)
CHOICE = maybe(
    index=st.sampled_from([None, 0, 1]),
    delta=maybe(content=WORDS, reasoning=WORDS, tool_calls=st.lists(CALL, max_size=3)),
    finish_reason=st.sampled_from([None, "", "stop", "length", "content_filter"]),
)
CHUNKS = st.lists(maybe(choices=st.lists(CHOICE, max_size=2)).map(event), max_size=6)
BOTH_BEGIN = choice(index=0, delta={}) + choice(index=1, delta={})


@settings(max_examples=120)
@given(CHUNKS)
def test_the_contract_holds_whatever_is_sent(chunks):
    events, error = read(BOTH_BEGIN, *chunks, DONE, n=2)
    assert all(getattr(event, "text", "x") for event in events)
    reply = Reply(2)
    reply.add(events)
    for folded in reply.choices:
        assert [start.index for start, _ in folded.calls] == list(range(len(folded.calls)))
    ends = [event for event in events if isinstance(event, Finish | Usage)]
    if error is None:
        assert ends == events[-3:] == [*(folded.finish for folded in reply.choices), Usage()]
        assert all(c.id and c.name and c.arguments for f in reply.choices for c in f.tool_calls)
    else:
        assert "no name" in error.message
        assert not ends


@settings(max_examples=80)
@given(st.data(), st.booleans(), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_any_split_of_the_bytes_gives_the_same_events(data, streamed, line_end):
    parts = [b"\xef\xbb\xbf: hi\n\n", delta("a"), delta(" é世"), *SPELLINGS["as specified"]]
    body = b"".join([*parts, STOP, usage(1, 2), DONE]).replace(b"\n", line_end)
    cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(body)), max_size=40))), len(body)]
    pieces = map(body.__getitem__, map(slice, cuts, cuts[1:]))
    whole = events_of(body)
    assert whole[:2] == [Text(0, "a"), Text(0, " é世")]
    assert events_of(*pieces, streamed=streamed) == whole


@settings(max_examples=150)
@given(st.data())
def test_damaged_bytes_end_in_usage_or_an_error(data):
    body = bytearray(b"".join([delta("a"), *SPELLINGS["no index"], STOP, usage(1, 2), DONE]))
    for place in data.draw(st.lists(st.integers(0, len(body) - 1), max_size=3)):
        body[place] = data.draw(st.sampled_from(b'\n"{}[]0-\xff\\ '))
    events, error = read(bytes(body))
    assert (error is None) == any(isinstance(event, Usage) for event in events)
