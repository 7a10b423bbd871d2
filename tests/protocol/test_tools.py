"""What a chat request says of tools and formats, and what a remote is then sent."""

import json

import pytest

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Message, NamedTool, ToolCall
from tokenrig.protocol.body import BodyDecoder
from tokenrig.protocol.chat import ChatRequest
from tokenrig.protocol.upstream.bodies import generation_body

HI = {"role": "user", "content": "Hi"}
F, G = {"name": "f"}, {"name": "g"}
TOOL_F, TOOL_G = ({"type": "function", "function": function} for function in (F, G))
CALLED = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
RESULT = {"role": "function", "name": "f", "content": "7"}


def read(**fields):
    body, extra = BodyDecoder(64).decode(
        json.dumps({"messages": [HI], **fields}).encode(), ChatRequest
    )
    return body.generation(Limits(tools=2), extra)


def sent(**fields):
    return generation_body(read(**fields), "m")[1]


def allowing(*tools, mode="auto"):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def test_functions_are_tools_of_which_one_may_be_called():
    request = read(functions=[F, G], function_call=G)
    assert [tool.name for tool in request.tools] == ["f", "g"]
    assert (request.tool_choice, request.parallel_tool_calls) == (NamedTool("g"), False)


def test_past_functions_get_ids_that_tie_results_to_calls_and_last_from_turn_to_turn():
    def history(turns):
        return read(messages=[HI, *[CALLED, RESULT] * turns]).prompts[0].messages

    _, first, one, second, two = history(2)
    assert first.tool_calls == (ToolCall(one.tool_call_id, "f", "{}"),)
    assert second.tool_calls[0].id == two.tool_call_id != one.tool_call_id
    assert (one.role, one.content) == ("tool", "7")
    assert history(1) == history(2)[:3]


def test_a_functions_result_without_its_call_is_told_by_the_user():
    told = read(messages=[HI, RESULT]).prompts[0].messages[1]
    assert told == Message("user", "The function f returned: 7")


def test_older_fields_that_ask_for_nothing_go_with_tools():
    idle = {"role": "assistant", "content": "a", "function_call": {}}
    request = read(messages=[idle], tools=[TOOL_F], functions=[], function_call="auto")
    assert request == read(messages=[{"role": "assistant", "content": "a"}], tools=[TOOL_F])


def test_a_remote_gets_functions_as_tools_with_their_unknown_fields():
    called = {"role": "assistant", "function_call": CALLED["function_call"] | {"x": 1}}
    body = sent(messages=[called, RESULT], functions=[F | {"y": 2}])
    assert body["tools"] == [{"type": "function", "function": F | {"y": 2}}]
    assert body["messages"][0]["tool_calls"][0]["function"] == called["function_call"]
    assert not {"functions", "parallel_tool_calls"} & body.keys()
    assert "function_call" not in body["messages"][0]


def test_only_allowed_tools_are_offered_and_keep_their_unknown_fields():
    tools = [TOOL_F | {"x": 1}, TOOL_G | {"y": 2}]
    body = sent(tools=tools, tool_choice=allowing(TOOL_G, mode="required"))
    assert (body["tools"], body["tool_choice"]) == (tools[1:], "required")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_past_reasoning_has_two_names_and_a_remote_gets_the_clients(name):
    said = {"role": "assistant", "content": "a", name: "Hm."}
    assert read(messages=[said]).prompts[0].messages[0].reasoning_content == "Hm."
    assert sent(messages=[said])["messages"] == [said]


@pytest.mark.parametrize(
    ("given", "schema", "strict"),
    [
        ({"type": "json_object"}, {"type": "object"}, False),
        ({"type": "json_object", "schema": {"type": "array"}}, {"type": "array"}, False),
        ({"type": "json_schema", "schema": {"type": "array"}}, {"type": "array"}, False),
        ({"type": "json_schema", "json_schema": {"name": "any"}}, {}, False),
        ({"type": "json_schema", "json_schema": {"schema": F, "strict": True}}, F, True),
    ],
)
def test_a_format_gives_its_schema_and_reaches_a_remote_as_it_came(given, schema, strict):
    assert read(response_format=given).json_format()[:2] == (schema, strict)
    assert sent(response_format=given)["response_format"] == given


def test_a_type_of_a_remotes_own_is_passed_on_but_has_no_schema():
    given = {"type": "grammar", "grammar": "root ::= [a-z]"}
    assert sent(response_format=given)["response_format"] == given
    with pytest.raises(InvalidInput, match=r"response_format\.type"):
        read(response_format=given).json_format()


def schema(**fields):
    return {"response_format": {"type": "json_schema", "json_schema": fields}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"functions": [F], "tools": [TOOL_G]}, "functions"),
        ({"functions": [F], "tool_choice": "auto"}, "functions"),
        ({"functions": [F], "parallel_tool_calls": True}, "functions"),
        ({"functions": [F, G, {"name": "h"}]}, "functions"),
        ({"functions": [{}]}, "functions[0].name"),
        ({"functions": [F], "function_call": G}, "function_call"),
        ({"functions": [F], "function_call": "required"}, "function_call"),
        ({"tools": [TOOL_F], "function_call": F}, "function_call"),
        ({"messages": [{"role": "function", "content": "7"}]}, "messages[0].name"),
        (
            {"messages": [CALLED | {"function_call": {"arguments": "{}"}}]},
            "messages[0].function_call.name",
        ),
        (
            {
                "messages": [
                    CALLED | {"tool_calls": [{"id": "1", "function": F | {"arguments": ""}}]}
                ]
            },
            "messages[0].function_call",
        ),
        (
            {"tools": [TOOL_F], "tool_choice": allowing(TOOL_G)},
            "tool_choice.allowed_tools.tools[0]",
        ),
        ({"tools": [TOOL_F], "tool_choice": allowing(mode="required")}, "tool_choice"),
        (
            {"tools": [TOOL_F], "tool_choice": {"type": "allowed_tools"}},
            "tool_choice.allowed_tools",
        ),
        ({"response_format": {}}, "response_format.type"),
        ({"response_format": {"type": ["text"]}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "json_object", "schema": "{}"}}, "response_format.schema"),
        (schema(schema=[]), "response_format.json_schema.schema"),
        (schema(schema={}, strict="yes"), "response_format.json_schema.strict"),
    ],
)
def test_a_wrong_field_is_named(fields, param):
    with pytest.raises(InvalidInput) as refusal:
        read(**fields)
    assert refusal.value.param == param
