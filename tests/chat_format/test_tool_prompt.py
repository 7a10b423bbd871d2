import json
import re

import pytest

from tests.support.replies import parse
from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.tool_declarations import typescript
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.chat_format.tool_history import arguments_of
from tokenrig.chat_format.tool_prompt import describe_response_format, with_tool_prompt
from tokenrig.core.requests import Generation, Message, NamedTool, Tool, ToolCall

PROPERTIES = {"port": {"type": "string", "description": "A harbour."}, "days": {"type": "integer"}}
TIDE = Tool("tide", "Gives tides.", {"properties": PROPERTIES, "required": ["port"]})
TOOLS = (TIDE, Tool("clock"))
CALLS = (ToolCall("a", "tide", '{"port": "Brest", "days": 2}'), ToolCall("b", "clock", ""))
QUESTION = Message("user", "When?")
LOOP = (
    QUESTION,
    Message("assistant", "", tool_calls=CALLS),
    Message("tool", "second", tool_call_id="b"),
    Message("tool", "first", tool_call_id="a"),
)
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def taught(messages, name="hermes", **fields):
    return with_tool_prompt(
        messages, any_version(name), Generation((), **{"tools": TOOLS} | fields)
    )


@pytest.mark.parametrize("name", VERSIONS)
def test_a_loop_becomes_plain_turns_whose_calls_parse_back(name):
    system, question, calls, results = told = taught(LOOP, name)
    assert [m.role for m in told] == ["system", "user", "assistant", "user"]
    assert not any(m.tool_calls or m.tool_call_id for m in told)
    assert all(word in system.content for word in ("tide", "Gives tides.", "A harbour.", "clock"))
    assert question == QUESTION
    read = parse(Expected(any_version(name), tools=TOOLS), calls.content)
    assert read.values == [("tide", {"port": "Brest", "days": 2}), ("clock", {})]
    assert results.content.index("first") < results.content.index("second")


@pytest.mark.parametrize("name", VERSIONS)
def test_the_example_in_the_lesson_is_a_call(name):
    example = taught([QUESTION], name)[0].content.split("form:\n\n")[1].split("\n\n")[0]
    read = parse(Expected(any_version(name)), example)
    assert read.values == [("tool_name", {"argument_name": "value"})]


@pytest.mark.parametrize("name", [name for name in VERSIONS if name != "rubra"])
def test_the_lesson_shows_results_leading_to_another_call_and_to_an_answer(name):
    examples = taught([QUESTION], name)[0].content.partition("Examples, with other tools:")[2]
    _, *turns = re.split("\n+(?:User|You): ", examples)
    replies = [parse(Expected(any_version(name)), reply) for reply in turns[1::2]]
    assert [reply.values or reply.text for reply in replies] == [
        [("find_dentist", {})],
        [("get_phone", {"name": "Dr Rao"})],
        "Your dentist is Dr Rao, and her number is 555 0142.",
        [("get_time", {})],
        "It is 09:15.",
    ]
    real = taught([*LOOP[:2], Message("tool", "09:15")], name)[-1]
    assert turns[-2] == real.content


def test_rubra_declares_in_typescript_and_observes_in_call_order():
    system, *_, results = taught(LOOP, "rubra", tool_choice="required")
    assert (
        "/**\n * Gives tides.\n * @param port - A harbour.\n */\n"
        "function tide(port: string, days?: number): any {}"
    ) in system.content
    assert results.content == 'start observation ["first", "second"] end observation'


def test_typescript_follows_references_but_not_for_ever():
    node = {"properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": ["integer", "null"]}}}
    sides = {"type": "array", "items": {"enum": ["l", "r"]}}
    properties = {"head": {"$ref": "#/$defs/node"}, "a-b": sides}
    text = typescript([Tool("f", None, {"$defs": {"node": node}, "properties": properties})])
    assert 'f(head?: { next?: any, n?: number | null }, "a-b"?: ("l" | "r")[])' in text


def test_only_a_repeated_result_is_followed_by_advice_and_later_turns_leave_it_alone():
    def step(port, result):
        call = ToolCall("a", "tide", json.dumps({"port": port}))
        return Message("assistant", "", tool_calls=(call,)), Message("tool", result)

    messages = [QUESTION, *step("Brest", "low"), *step("Cork", "low"), *step("Brest", "high")]
    messages += [*step("Cork", "low"), Message("assistant", "Low."), QUESTION, *step("Cork", "low")]
    told = taught(messages)
    firm = "If you have everything now, sum it up for me in a sentence."
    reports = (m.content for m in told if m.content.startswith("<tool_response>"))
    advice = [report.partition("</tool_response>\n\n")[2] for report in reports]
    assert advice == ["", "", "", firm, ""]
    for end in range(1, len(messages), 2):
        earlier = taught(messages[:end])
        assert told[: len(earlier)] == earlier


def test_a_demand_for_a_call_changes_only_the_last_message():
    free, required = taught(LOOP), taught(LOOP, tool_choice="required")
    assert required[:-1] == free[:-1]
    assert required[-1].content.startswith(free[-1].content + "\n\nReply with a call")


def test_a_named_choice_and_a_single_call_are_said():
    system, question = taught([QUESTION], tool_choice=NamedTool("clock"), parallel_tool_calls=False)
    assert "at most one call" in system.content
    assert "tide" not in system.content
    assert question.content.endswith("the tool clock.")


def test_with_no_callable_tools_the_history_is_still_told():
    assert taught(LOOP, tool_choice="none") == taught(LOOP)[1:]


def test_images_survive():
    text = {"type": "text", "text": "Look."}
    messages = [
        Message("system", "Look.", parts=(text,)),
        *LOOP[:2],
        Message("tool", "Look.", tool_call_id="a", parts=(text, IMAGE)),
        Message("user", "", parts=(IMAGE,)),
    ]
    system, *_, last = taught(messages, tool_choice="required")
    assert last.parts.count(IMAGE) == 2
    for message in (system, last):
        assert "".join(part.get("text", "") for part in message.parts) == message.content


@pytest.mark.parametrize("text", ['{"a": "cut', "[1]", "7", '{"a": "\\ud800"}', "[" * 9999])
def test_arguments_that_are_no_object_are_kept_as_text(text):
    assert arguments_of(ToolCall("a", "f", text)) == {"arguments": text}


def test_arguments_that_a_client_encoded_twice_are_read():
    assert arguments_of(ToolCall("a", "f", json.dumps('{"n": 1}'))) == {"n": 1}


def test_a_response_format_is_put_in_words():
    named = {"name": "n", "description": "A tide.", "schema": TIDE.parameters}
    given = (None, {"type": "json_object"}, {"type": "json_schema", "json_schema": named})
    plain, free, shaped = (
        describe_response_format(Generation((), response_format=f)) for f in given
    )
    assert plain == ""
    assert "JSON object" in free
    assert json.dumps(TIDE.parameters) in shaped
    assert "A tide." in shaped


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [("null", {}), ('""', {}), (r'{"s": "\udfff"}', {"arguments": r'{"s": "\udfff"}'})],
)
def test_odd_past_arguments_can_be_told(arguments, meant):
    assert arguments_of(ToolCall("1", "f", arguments)) == meant


def test_references_that_nest_without_end_are_cut_short():
    links = []
    for number in range(60):
        link = {"$ref": f"#/links/{number + 1}"}
        for _ in range(20):
            link = {"type": "array", "items": link}
        links.append(link)
    schema = {"properties": {"a": {"$ref": "#/links/0"}}, "links": links}
    assert "function f(a?: any[][]" in typescript([Tool("f", parameters=schema)])
