"""What would be sent to a host. Nothing here is sent."""

import json

import pytest

from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.workload.bodies import Bodies, is_reasoning_model
from tokenrig.protocol.urls import parse_address


def make(host="localhost", fields=None, **settings):
    bodies = Bodies(Settings(url="", model="m", max_tokens=9, **settings), parse_address(host))
    body, asked = bodies.make(Row((), fields or {}), Turn(), [])
    return json.loads(body), asked


@pytest.mark.parametrize(
    ("host", "field", "value"),
    [
        ("localhost", "chat_template_kwargs", {"enable_thinking": False}),
        ("api.openai.com", "reasoning_effort", "none"),
        ("x.openai.azure.com", "reasoning_effort", "none"),
        ("api.deepseek.com", "thinking", {"type": "disabled"}),
        ("dashscope.aliyuncs.com", "enable_thinking", False),
    ],
)
def test_thinking_is_switched_in_each_providers_way(host, field, value):
    assert make(host, thinking=False)[0] == make(host)[0] | {field: value}


def test_a_providers_known_ways_change_a_rows_hints_but_not_extra():
    hint = {"prompt_cache_key": "k"}
    assert "prompt_cache_key" in make(fields=hint)[0]
    assert "prompt_cache_key" not in make("api.groq.com", fields=hint)[0]
    assert "prompt_cache_key" in make("api.groq.com", extra=hint)[0]


def test_a_rows_fields_give_way_to_options_and_those_to_extra():
    row = {"temperature": 1, "top_p": 1, "n": 3, "chat_template_kwargs": {"a": 1}}
    extra = {"top_p": 0.5, "chat_template_kwargs": {"b": 2}}
    body, asked = make(fields=row, temperature=0, thinking=True, extra=extra)
    assert (body["temperature"], body["top_p"], asked) == (0, 0.5, 27)
    assert body["chat_template_kwargs"] == {"a": 1, "enable_thinking": True, "b": 2}


@pytest.mark.parametrize(
    ("model", "reasons"),
    [("o1", True), ("o4-mini", True), ("gpt-5.1", True), ("gpt-5-chat", False), ("o1x", False)],
)
def test_openais_reasoning_models_are_known_by_name(model, reasons):
    assert is_reasoning_model(Settings(url="", model=model)) == reasons
