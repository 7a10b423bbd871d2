import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.capabilities import check_capabilities
from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Message, NamedTool, ToolCall
from tokenrig.protocol.body import BodyDecoder, nests_deeper
from tokenrig.protocol.chat import ChatRequest
from tokenrig.protocol.completions import CompletionRequest
from tokenrig.protocol.tokens import TokenizeRequest

CHAT = {"messages": [{"role": "user", "content": "hi"}]}
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TRICKY = st.text('[]{}"\\a', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TRICKY,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TRICKY, inner, max_size=3),
)


def read(body, shape=ChatRequest):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    body, extra = BodyDecoder(64).decode(data, shape)
    return body.generation(Limits(), extra)


def refusal(body, shape=ChatRequest):
    with pytest.raises(InvalidInput) as raised:
        check_capabilities(read(body, shape), "plain", ())
    return raised.value


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@given(VALUES, st.integers(1, 4))
def test_nesting_is_counted_exactly_whatever_the_strings_hold(value, limit):
    assert nests_deeper(json.dumps(value).encode(), limit) == (depth(value) > limit)


def test_nesting_is_allowed_up_to_the_limit():
    def nested(levels):
        return CHAT | {"metadata": json.loads("[" * levels + "]" * levels)}

    assert read(nested(63)).n == 1
    assert "json_depth" in refusal(nested(64)).message


@given(st.sampled_from([ChatRequest, CompletionRequest]), st.data())
def test_any_value_in_any_field_is_read_or_refused_by_name(shape, data):
    field = data.draw(st.sampled_from([*shape.__struct_fields__, *shape.unsupported]))
    body = CHAT | {
        "prompt": "a",
        field: data.draw(VALUES.filter(lambda v: "Inf" not in json.dumps(v))),
    }
    try:
        outcome = read(body, shape).choices > 0
    except InvalidInput as error:
        outcome = error.param.startswith(field)
    assert outcome


@given(st.binary(max_size=40))
def test_arbitrary_bytes_are_refused(data):
    assert refusal(data).status == 400


@pytest.mark.parametrize("text", [b'"\\ud83d"', b'"\xff"', b"NaN"])
def test_what_is_not_text_is_refused(text):
    body = b'{"messages": [{"role": "user", "content": %b}]}' % text
    assert "not valid JSON" in refusal(body).message


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"temperature": 2.1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 129}, "n"),
        ({"stop": list("abcdefghijklmnopq")}, "stop"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 1}, "top_logprobs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"seed": 2**63}, "seed"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [TOOL] * 1025}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ({"messages": [{"role": "user", "content": [{}]}]}, "messages[0].content[0].type"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"a": 10**30}}, "chat_template_kwargs"),
    ],
)
def test_a_wrong_field_is_named(change, param):
    assert refusal(CHAT | change).param == param


def test_the_limits_themselves_are_allowed():
    most = {"n": 128, "stop": list("abcdefghijklmnop"), "logprobs": True, "top_logprobs": 20}
    request = read(CHAT | most)
    assert (request.n, len(request.stop), request.top_logprobs) == (128, 16, 20)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"tools": [TOOL]}, "tools"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"continue_final_message": True}, "continue_final_message"),
        ({"best_of": 2}, "best_of"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "messages[0].tool_calls"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_not_dropped(change, param):
    error = refusal(CHAT | change)
    assert (error.param, error.code) == (param, "unsupported_parameter")


@pytest.mark.parametrize(
    "change",
    [
        {"echo": True},
        {"suffix": "x"},
        {"best_of": 2},
        {"prompt": [1, "a"]},
        {"prompt": [""] * 2049},
    ],
)
def test_a_text_completion_refuses_what_it_cannot_do(change):
    assert [refusal({"prompt": "a"} | change, CompletionRequest).param] == list(change)


def test_an_unknown_stream_option_is_logged(caplog):
    read(CHAT | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}})
    (message,) = caplog.messages
    assert "stream_options.continuous_usage_stats" in message


def test_an_unknown_key_of_messages_is_logged_once(caplog):
    read({"messages": [{"role": "user", "content": "a", "prefix": True, "audio": None}] * 2})
    (message,) = caplog.messages
    assert "'messages.prefix', which only the openai and azure" in message


def test_options_that_ask_for_nothing_are_accepted():
    idle = {"tools": [], "response_format": {"type": "text"}, "stop": "", "top_logprobs": 0}
    assert read(CHAT | idle) == read(CHAT)


def test_an_earlier_reply_can_be_sent_back_as_it_came():
    said = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [], "audio": None}
    assert read({"messages": [said]}).prompts[0].messages == (Message("assistant", ""),)


def test_the_smallest_of_several_length_limits_holds():
    lengths = {"max_tokens": 9, "max_completion_tokens": 7, "max_length": 8}
    assert read(CHAT | lengths).sampling.max_tokens == 7


def test_hints_and_unknown_fields_are_kept_apart_but_not_max_length_or_engine():
    request = read(CHAT | {"user": "u", "novel": [1], "max_length": 5, "engine": "llama-cpp"})
    assert request.extra == {"user": "u", "novel": [1]}


def test_tools_and_earlier_calls_are_typed():
    messages = [{"role": "assistant", "tool_calls": [CALL]}]
    request = read({"messages": messages, "tools": [TOOL], "tool_choice": TOOL})
    assert (request.tools[0].name, request.tool_choice) == ("f", NamedTool("f"))
    assert request.prompts[0].messages[0].tool_calls == (ToolCall("1", "f", "{}"),)


def test_a_text_to_tokenize_is_bounded():
    request = BodyDecoder(64).decode(b'{"prompt": "abcd"}', TokenizeRequest).body
    assert request.to_prompt(Limits(tokenize_length=4)).text == "abcd"
    with pytest.raises(InvalidInput, match="tokenize_length"):
        request.to_prompt(Limits(tokenize_length=3))
