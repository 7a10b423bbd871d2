"""The same events say the same through all three APIs, as the providers' own SDKs read them."""

import json
from typing import get_args

import anthropic
import httpx2
import msgspec
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.core.errors import Overloaded
from tokenrig.core.events import Finish, Reasoning, Text, ToolCallArguments, ToolCallStart, Usage
from tokenrig.core.limits import Limits
from tokenrig.core.reply import Reply
from tokenrig.protocol.anthropic.reply import MessagesEncoder
from tokenrig.protocol.chat import ChatEncoder
from tokenrig.protocol.responses.encoder import ResponseEncoder
from tokenrig.protocol.responses.request import ResponseRequest
from tokenrig.protocol.responses.shapes import OutputItem

BODY = ResponseRequest(input="a")
REQUEST = BODY.generation(Limits(), {})
ASK = {"model": "m", "messages": [{"role": "user", "content": "a"}]}
WORDS = st.text(st.sampled_from('a \n"\\}é😀\u2028'), min_size=1, max_size=4)
ARGUMENTS = st.dictionaries(WORDS, WORDS | st.dictionaries(WORDS, st.integers(0, 9)), max_size=2)


class Canned:
    """Strict clients of both SDKs, which get whatever `reply` holds."""

    def __init__(self):
        self.reply = b""
        self.openai, self.anthropic = (
            kind(
                base_url="http://127.0.0.1",
                api_key="none",
                http_client=httpx2.Client(transport=httpx2.MockTransport(self._answer)),
                _strict_response_validation=True,
            )
            for kind in (openai.OpenAI, anthropic.Anthropic)
        )

    def _answer(self, request):
        kind = "application/json" if self.reply.startswith(b"{") else "text/event-stream"
        return httpx2.Response(200, content=self.reply, headers={"content-type": kind})

    def encode(self, encoder, events, streamed):
        if streamed:
            self.reply = b"".join(encoder.stream([event]) for event in events)
        else:
            encoder.gather(events)
            self.reply = encoder.gathered()

    def chat(self, events, streamed):
        self.encode(ChatEncoder("m", REQUEST, include_usage=True), events, streamed)
        if streamed:
            with self.openai.chat.completions.stream(**ASK) as stream:
                said = stream.get_final_completion().choices[0].message
        else:
            said = self.openai.chat.completions.create(**ASK).choices[0].message
        calls = [(c.id, c.function.name, c.function.arguments) for c in said.tool_calls or ()]
        return said.content or "", getattr(said, "reasoning_content", ""), parsed(calls)

    def responses(self, events, streamed):
        self.encode(ResponseEncoder("m", REQUEST, BODY), events, streamed)
        if streamed:
            with self.openai.responses.stream(model="m", input="a") as stream:
                seen = list(stream)
                response = stream.get_final_response()
            check_order(seen, response)
        else:
            response = self.openai.responses.create(model="m", input="a")
        of = {
            k: [i for i in response.output if i.type == k] for k in ("reasoning", "function_call")
        }
        calls = [(call.call_id, call.name, call.arguments) for call in of["function_call"]]
        thought = "".join(item.content[0].text for item in of["reasoning"])
        return response.output_text, thought, parsed(calls)

    def messages(self, events, streamed):
        self.encode(MessagesEncoder("m", REQUEST), events, streamed)
        if streamed:
            with self.anthropic.messages.stream(**ASK, max_tokens=9) as stream:
                steps = [(e.type, e.index) for e in stream if e.type.startswith("content_block")]
                blocks = stream.get_final_message().content
            assert [index for _, index in steps] == sorted(index for _, index in steps)
            assert sum(step.endswith("stop") for step, _ in steps) == len(blocks)
        else:
            blocks = self.anthropic.messages.create(**ASK, max_tokens=9).content
        text, thought = (
            "".join(getattr(block, kind) for block in blocks if block.type == kind)
            for kind in ("text", "thinking")
        )
        return text, thought, [(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"]


def parsed(calls):
    return [(id, name, json.loads(arguments)) for id, name, arguments in calls]


def check_order(seen, response):
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    names = [event.type.removeprefix("response.") for event in seen]
    assert (names[:2], names[-1]) == (["created", "in_progress"], "completed")
    indexes = [event.output_index for event in seen[2:-1]]
    assert indexes == sorted(indexes)
    for index, item in enumerate(response.output):
        own = [event for event in seen[2:-1] if event.output_index == index]
        assert (own[0].type[-10:], own[-1].type[-9:]) == ("item.added", "item.done")
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith("delta")) == whole


@pytest.fixture(scope="module")
def canned():
    return Canned()


@st.composite
def replies(draw):
    """Text, reasoning and calls in any order, and calls even between each other's arguments."""
    strands = [
        [kind(0, w) for w in draw(st.lists(WORDS, max_size=3))] for kind in (Text, Reasoning)
    ]
    waiting = []
    for index, arguments in enumerate(draw(st.lists(ARGUMENTS, max_size=3))):
        text, size = json.dumps(arguments, ensure_ascii=False), draw(st.integers(1, 9))
        pieces = [
            ToolCallArguments(0, index, text[i : i + size]) for i in range(0, len(text), size)
        ]
        waiting.append([ToolCallStart(0, index, f"call_{index}", f"f{index}"), *pieces])
    chance, events, calls = draw(st.randoms(use_true_random=False)), [], bool(waiting)
    while open_strands := [strand for strand in (*strands, *waiting[:1]) if strand]:
        strand = chance.choice(open_strands)
        if waiting and strand is waiting[0]:
            strands.append(waiting.pop(0))
        events.append(strand.pop(0))
    return [*events, Finish(0, "tool_calls" if calls else "stop"), Usage(5, 3, 2)]


@settings(max_examples=60)
@given(replies())
def test_every_api_gives_the_same_text_reasoning_and_calls(canned, events):
    reply = Reply(1)
    reply.add(events)
    (choice,) = reply.choices
    calls = parsed((call.id, call.name, call.arguments) for call in choice.tool_calls)
    for read in (canned.chat, canned.responses, canned.messages):
        for streamed in (True, False):
            assert read(events, streamed) == (choice.text, choice.reasoning, calls)


CUT_CALL = [Text(0, "a"), ToolCallStart(0, 0, "c", "f"), ToolCallArguments(0, 0, '{"a": "b')]


def test_a_limit_marks_the_response_and_only_the_item_that_it_cut(canned):
    canned.encode(
        ResponseEncoder("m", REQUEST, BODY), [*CUT_CALL, Finish(0, "length"), Usage()], True
    )
    *_, last = canned.openai.responses.create(model="m", input="a", stream=True)
    assert (last.type, last.response.usage) == ("response.incomplete", None)
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in last.response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize(
    ("events", "reason"),
    [
        ([Text(0, "a"), Finish(0, "stop")], "end_turn"),
        ([Text(0, "a"), Finish(0, "stop", "END")], "stop_sequence"),
        ([Text(0, "no", refusal=True), Finish(0, "stop")], "refusal"),
        ([Finish(0, "content_filter")], "refusal"),
        ([*CUT_CALL, ToolCallArguments(0, 0, '"}'), Finish(0, "stop")], "tool_use"),
        ([*CUT_CALL, Finish(0, "length")], "max_tokens"),
    ],
)
def test_a_message_has_its_stop_reason_and_counts_the_cache_apart(canned, events, reason):
    canned.encode(MessagesEncoder("m", REQUEST), [*events, Usage(10, 3, 8)], False)
    said = canned.anthropic.messages.create(**ASK, max_tokens=9)
    assert (said.stop_reason, said.stop_sequence) == (reason, events[-1].stop_reason)
    assert (said.usage.input_tokens, said.usage.cache_read_input_tokens) == (2, 8)
    if reason == "max_tokens":
        assert said.content[-1].input == {"INVALID_JSON": '{"a": "b'}


def test_a_refusal_is_a_part_of_its_own(canned):
    events = [Text(0, "no", refusal=True), Finish(0, "stop"), Usage(1, 1)]
    canned.encode(ResponseEncoder("m", REQUEST, BODY), events, True)
    seen = list(canned.openai.responses.create(model="m", input="a", stream=True))
    assert [e.refusal for e in seen if e.type == "response.refusal.done"] == ["no"]
    assert seen[-1].response.output[0].content[0].refusal == "no"


def test_a_failure_in_a_stream_raises_in_both_sdks_and_leaves_no_half_call(canned):
    encoder = MessagesEncoder("m", REQUEST)
    canned.reply = encoder.stream(CUT_CALL) + encoder.failure(Overloaded("busy"))
    with pytest.raises(anthropic.APIStatusError, match=r"busy.*rate_limit_error"):
        list(canned.anthropic.messages.create(**ASK, max_tokens=9, stream=True))
    encoder = ResponseEncoder("m", REQUEST, BODY)
    canned.reply = encoder.stream(CUT_CALL) + encoder.failure(Overloaded("busy"))
    with pytest.raises(openai.APIError, match="busy"):
        list(canned.openai.responses.create(model="m", input="a", stream=True))
    last = msgspec.json.decode(canned.reply.rpartition(b"data: ")[2])
    failed = openai.types.responses.ResponseFailedEvent.model_validate(last).response
    assert (failed.error.code, [i.type for i in failed.output]) == (
        "rate_limit_exceeded",
        ["message"],
    )


@pytest.mark.parametrize("item", get_args(OutputItem), ids=lambda item: item.__name__)
def test_the_document_requires_no_field_that_an_item_may_lack(item):
    required = [field for field in msgspec.structs.fields(item) if field.required]
    assert not [field.name for field in required if msgspec.UnsetType in get_args(field.type)]
