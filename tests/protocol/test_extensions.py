import json

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Sampling
from tokenrig.protocol.anthropic.request import MessagesRequest
from tokenrig.protocol.body import BodyDecoder
from tokenrig.protocol.chat import ChatRequest
from tokenrig.protocol.extensions import with_extensions
from tokenrig.protocol.responses.request import ResponseRequest

HI = {"role": "user", "content": "hi"}
SCHEMA = {"type": "array"}
TOOL = {"type": "function", "function": {"name": "f"}}


def read(shape=ChatRequest, **fields):
    usual = {"input": "hi"} if shape is ResponseRequest else {"messages": [HI]}
    body, extra = BodyDecoder(64).decode(json.dumps(usual | fields).encode(), shape)
    return with_extensions(body.generation(Limits(), extra))


@pytest.mark.parametrize(
    "fields", [{"guided_choice": ["a", "b"]}, {"structured_outputs": {"choice": ["a", "b"]}}]
)
def test_a_choice_is_kept(fields, caplog):
    assert read(**fields).allowed_replies == ("a", "b")
    assert not caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA, "regex": None, "disable_fallback": False}},
    ],
)
def test_a_schema_becomes_the_response_format(fields):
    assert read(**fields).json_format().schema == SCHEMA


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"n_predict": 3, "max_new_tokens": 9, "max_tokens": 5}, {"max_tokens": 3}),
        ({"n_predict": -1, "typical_p": 1.0, "stop_token_ids": [], "grammar": ""}, {}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2}),
        ({"do_sample": False, "temperature": 1}, {"temperature": 0}),
    ],
)
def test_other_names_for_sampling_options_are_read(fields, sampling):
    assert read(**fields).sampling == Sampling(**sampling)


@pytest.mark.parametrize("fields", [{"think": False}, {"thinking": {"type": "disabled"}}])
def test_a_switch_for_thinking_reaches_the_template(fields):
    assert read(**fields).prompts[0].template_options == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"add_special_tokens": True}, "add_special_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking"),
        (
            {"messages": [HI, {"role": "assistant", "content": "a", "prefix": True}]},
            "messages[1].prefix",
        ),
        ({"guided_choice": "red"}, "guided_choice"),
        ({"guided_choice": [""]}, "guided_choice"),
        ({"guided_choice": ["a"], "tools": [TOOL]}, "guided_choice"),
        ({"guided_choice": ["a"], "guided_json": SCHEMA}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"shape": ResponseRequest, "guided_choice": ["a"]}, "guided_choice"),
        ({"shape": MessagesRequest, "max_tokens": 1, "min_tokens": 1}, "min_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    with pytest.raises(InvalidInput) as refused:
        read(**fields)
    assert refused.value.param == param
