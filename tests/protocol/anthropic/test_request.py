import json

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Message, NamedTool, ToolCall
from tokenrig.protocol.anthropic.request import MessagesRequest
from tokenrig.protocol.body import BodyDecoder

BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=1fdf3;"
READ = {"name": "read", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}


def user(content):
    return {"role": "user", "content": content}


def text(words):
    return {"type": "text", "text": words}


def decode(**fields):
    data = json.dumps({"messages": [user("a")], "max_tokens": 9} | fields).encode()
    body, extra = BodyDecoder(64).decode(data, MessagesRequest)
    return body.generation(Limits(), extra)


def test_blocks_become_the_chat_that_they_came_from():
    reply = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        text("Yes."),
        {"type": "tool_use", "id": "a", "name": "read", "input": {"é": 1}},
        {"type": "tool_use", "id": "b", "name": "read", "input": {}},
    ]
    source = {"type": "base64", "media_type": "image/png", "data": "AA=="}
    results = [
        {
            "type": "tool_result",
            "tool_use_id": "a",
            "content": [{"type": "image", "source": source}],
        },
        {"type": "tool_result", "tool_use_id": "b", "content": "No file.", "is_error": True},
        text("Go on."),
    ]
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy milk."}}
    turns = [user([note]), {"role": "assistant", "content": reply}, user(results)]
    calls = (ToolCall("a", "read", '{"é": 1}'), ToolCall("b", "read", "{}"))
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    assert decode(messages=turns).prompts[0].messages == (
        Message("user", "Note\n\nBuy milk."),
        Message("assistant", "Yes.", reasoning_content="Hm.", tool_calls=calls),
        Message("tool", "", tool_call_id="a"),
        Message("tool", "The tool failed.\n\nNo file.", tool_call_id="b"),
        Message("user", "Go on.", parts=(picture, text("Go on."))),
    )


@pytest.mark.parametrize(
    ("blocks", "kept"),
    [
        ([BILLING, "One.", "Two."], ["One.\n\nTwo."]),
        ([BILLING], []),
        ([f"{BILLING}\nOne."], [f"{BILLING}\nOne."]),
        (["One.", BILLING], [f"One.\n\n{BILLING}"]),
    ],
)
def test_only_a_leading_block_that_is_all_billing_is_dropped(blocks, kept):
    *system, _ = decode(system=list(map(text, blocks))).prompts[0].messages
    assert [message.content for message in system] == kept


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "none"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31999}}, "high"),
    ],
)
def test_thinking_is_an_effort(fields, effort):
    assert decode(**fields).reasoning_effort == effort


def test_choices_of_tools():
    request = decode(tools=[SEARCH, READ], tool_choice={"type": "any"})
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["read"], "required")
    choice = {"type": "tool", "name": "read", "disable_parallel_tool_use": True}
    request = decode(tools=[READ], tool_choice=choice)
    assert (request.tool_choice, request.parallel_tool_calls) == (NamedTool("read"), False)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [SEARCH]}, "tools[0].type"),
        ({"tools": [READ, {"type": "bash_20250124", "name": "bash"}]}, "tools[1].type"),
        ({"tools": [READ, SEARCH], "tool_choice": SEARCH | {"type": "tool"}}, "tool_choice.name"),
        ({"tools": [{"name": "read"}]}, "tools[0].input_schema"),
        ({"messages": [user("a"), {"role": "assistant", "content": "{"}]}, "messages[1].role"),
        ({"messages": [user([{"type": "container_upload"}])]}, "messages[0].content[0].type"),
        ({"messages": [user([{"type": "image"}])]}, "messages[0].content[0].source"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences"),
    ],
)
def test_a_refusal_names_its_field(fields, param):
    with pytest.raises(InvalidInput) as raised:
        decode(**fields)
    assert raised.value.param == param
    assert f"'{param}'" in raised.value.message


def test_the_last_turn_with_an_effort_sets_it_and_need_say_nothing(caplog):
    low, high = (
        {"role": "system", "content": [], "output_config": {"effort": effort}}
        for effort in ("low", "high")
    )
    request = decode(messages=[high, user("a"), low], output_config={"effort": "medium"})
    assert request.reasoning_effort == "low"
    assert request.prompts[0].messages == (Message("user", "a"),)
    assert not caplog.records
