import json

import pytest
from openai.types.responses import ResponseToolSearchCall

from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Finish, ToolCallArguments, ToolCallStart, Usage
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Message, NamedTool, ToolCall
from tokenrig.protocol.body import BodyDecoder
from tokenrig.protocol.responses.encoder import ResponseEncoder
from tokenrig.protocol.responses.request import ResponseRequest

SHELL = {"type": "function", "name": "shell", "parameters": {"type": "object"}, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
GROUP = {"type": "namespace", "name": "mcp__files__", "description": "", "tools": [SHELL]}
SEARCH = {"type": "web_search", "external_web_access": False}
FINDER = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
PICTURE = "data:image/png;base64,AA=="


def decode(**fields):
    body, extra = BodyDecoder(64).decode(
        json.dumps({"input": "a"} | fields).encode(), ResponseRequest
    )
    return body, body.generation(Limits(), extra)


def text(words, kind="input_text"):
    return {"type": kind, "text": words}


def test_items_become_the_chat_that_they_came_from():
    shown = [text("A cat."), {"type": "input_image", "image_url": PICTURE, "detail": "auto"}]
    items = [
        {"role": "developer", "content": [text("One."), text("Two.")]},
        {"type": "message", "role": "user", "content": "Go."},
        {"type": "reasoning", "id": "r", "summary": [], "content": [text("Hm.", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text("Yes.", "output_text")]},
        {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": 'é"'},
        {"type": "function_call_output", "call_id": "a", "output": shown},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."},
        {"type": "reasoning", "summary": [], "encrypted_content": "another provider's"},
    ]
    calls = (ToolCall("a", "n__f", "{}"), ToolCall("b", "patch", '{"input": "é\\""}'))
    assert decode(instructions="Be brief.", input=items)[1].prompts[0].messages == (
        Message("system", "Be brief."),
        Message("developer", "One.\n\nTwo."),
        Message("user", "Go."),
        Message("assistant", "Yes.", reasoning_content="Hm.", tool_calls=calls),
        Message("tool", "A cat.", tool_call_id="a"),
        Message("tool", "Done.", tool_call_id="b"),
        Message("user", "", parts=({"type": "image_url", "image_url": {"url": PICTURE}},)),
    )


def test_every_kind_of_tool_is_a_function_and_is_called_as_it_was_offered():
    body, request = decode(tools=[SHELL, PATCH, SEARCH, GROUP])
    assert [tool.name for tool in request.tools] == ["shell", "patch", "mcp__files__shell"]
    assert 'start: "x"' in request.tools[1].description
    assert body.left_out() == ["the hosted tool web_search"]
    encoder = ResponseEncoder("m", request, body)
    for index, tool in enumerate(request.tools):
        start = ToolCallStart(0, index, f"c{index}", tool.name)
        encoder.gather([start, ToolCallArguments(0, index, '{"input": "x"}')])
    encoder.gather([Finish(0, "tool_calls"), Usage(1, 1)])
    reply = json.loads(encoder.gathered())
    assert [tool["type"] for tool in reply["tools"]] == ["function", "custom", "namespace"]
    assert [
        (i["type"], i["name"], i.get("namespace"), i.get("input")) for i in reply["output"]
    ] == [
        ("function_call", "shell", None, None),
        ("custom_tool_call", "patch", None, "x"),
        ("function_call", "shell", "mcp__files__", None),
    ]


def test_choices_of_tools():
    named = {"type": "custom", "name": "patch"}
    assert decode(tools=[SHELL, PATCH], tool_choice=named)[1].tool_choice == NamedTool("patch")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    request = decode(tools=[SHELL, PATCH], tool_choice=allowed)[1]
    assert ([tool.name for tool in request.tools], request.tool_choice) == (["patch"], "required")


def test_a_remote_gets_only_the_hints_that_a_chat_has_too():
    hints = {"store": True, "prompt_cache_key": "k", "client_metadata": {}, "novel": 1}
    assert decode(**hints, include=["reasoning.encrypted_content"])[1].extra == {
        "prompt_cache_key": "k"
    }


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
        ({"conversation": "conv_1"}, "conversation", "keeps no state"),
        ({"background": True}, "background", "keeps no state"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type", "keeps no state"),
        ({"input": [{"type": "web_search_call", "action": {}}]}, "input[0].type", "hosted"),
        ({"tools": [SEARCH]}, "tools[0].type", "hosted"),
        ({"tools": [FINDER | {"execution": "server"}]}, "tools[0].type", "hosted"),
        ({"input": [{"type": "tool_search_call", "arguments": {}}]}, "input[0].type", "hosted"),
        ({"tools": [SHELL, {"type": "file_search"}]}, "tools[1].type", "hosted"),
        ({"tools": [SHELL, SEARCH], "tool_choice": SEARCH}, "tool_choice.type", "hosted"),
        ({"tools": [SHELL], "tool_choice": PATCH}, "tool_choice", "lacks"),
        ({"tools": [SHELL, PATCH | {"name": "shell"}]}, "tools[1].name", "Rename"),
        ({"tools": [{"type": "function", "function": SHELL}]}, "tools[0].name", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": [{"type": "function_call", "arguments": {}}]}, "input[0].arguments", "text"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.name", "required"),
        ({"max_tokens": 5}, "max_tokens", "max_output_tokens"),
    ],
)
def test_a_refusal_names_its_field(fields, param, words):
    with pytest.raises(InvalidInput, match=words) as raised:
        decode(**fields)
    assert raised.value.param == param


def test_what_codex_always_sends_is_no_unknown_field(caplog):
    decode(tools=[SHELL, FINDER, SEARCH | {"search_content_types": ["text"]}])
    assert not caplog.records


@pytest.mark.parametrize(("written", "sent"), [('{"q":\n"é"}', {"q": "é"}), ('{"q', '{"q')])
def test_a_search_for_tools_runs_in_the_client_and_what_it_finds_is_offered(written, sent):
    body, request = decode(tools=[FINDER])
    assert ([tool.name for tool in request.tools], body.left_out()) == (["tool_search"], [])
    call = [ToolCallStart(0, 0, "c", "tool_search"), ToolCallArguments(0, 0, written)]
    data = ResponseEncoder("m", request, body).stream([*call, Finish(0, "tool_calls"), Usage(1, 1)])
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: ")]
    _, _, added, done, _ = events
    assert added["item"]["status"] == "in_progress"
    assert ResponseToolSearchCall.model_validate(done["item"]).arguments == sent

    found = {"type": "tool_search_output", "call_id": "c", "execution": "client"}
    request = decode(tools=[FINDER], input=[done["item"], found | {"tools": [GROUP, PATCH]}])[1]
    assert [tool.name for tool in request.tools] == ["tool_search", "mcp__files__shell", "patch"]
    assert request.prompts[0].messages == (
        Message(
            "assistant", "", tool_calls=(ToolCall("c", "tool_search", written.replace("\n", " ")),)
        ),
        Message("tool", "These tools are available: mcp__files__shell, patch.", tool_call_id="c"),
    )
