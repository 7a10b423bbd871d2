import json
from dataclasses import replace

import jsonschema
import pytest

from tests.support.grammars import Grammar
from tests.support.replies import parse_pieces
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.requests import NamedTool, Tool

PLACE = {
    "type": "object",
    "properties": {
        "at": {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
        "near": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    },
    "required": ["at"],
}
TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["m", "mm", 'f"t', None]},
        "code": {"type": "string", "minLength": 2, "maxLength": 3},
        "note": {"type": ["string", "null"]},
        "high": {"type": "boolean"},
        "place": {"$ref": "#/$defs/Place"},
    },
    "required": ["port", "days"],
    "$defs": {"Place": PLACE},
}
TALLY = {"type": "object", "additionalProperties": {"type": "boolean"}}
SCHEMAS = {"tide": TIDE, "tide_now": {"maxProperties": 0}, "tally": TALLY}
TOOLS = (Tool("tide", None, TIDE, True), Tool("tide_now"), Tool("tally", None, TALLY, True))
FULL = {"port": 'B"r\nést', "days": 2, "unit": None, "code": "ab", "high": True}
CALLS = [("tide", FULL | {"place": {"at": [1, 2], "near": {"at": [3]}}}), ("tide_now", {})]
ANSWER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "answer", "schema": ANSWER}}

FORMATS = {
    f"{name}-{place}": version
    for name, versions in VERSIONS.items()
    for place, version in enumerate(versions)
}
each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=list(FORMATS))


def walks(grammar, count):
    texts = [text for seed in range(count) if (text := grammar.walk(seed)) is not None]
    assert len(texts) > count / 2
    for text in texts:
        parsed = parse_pieces(grammar.expected, [text])
        for name, arguments in parsed.values:
            assert jsonschema.Draft202012Validator(SCHEMAS[name]).is_valid(arguments), text
        yield text, parsed


@each_format
def test_whatever_a_required_call_allows_is_valid_calls(format):
    grammar = Grammar(format, tools=TOOLS, tool_choice="required")
    names = set()
    for text, parsed in walks(grammar, 20):
        assert (parsed.reason, parsed.text) == ("tool_calls", ""), text
        assert format.parallel or len(parsed.calls) == 1
        names.update(name for name, _ in parsed.calls)
    assert len(names) > 1


@each_format
def test_a_call_that_begins_in_free_text_is_valid(format):
    lures = ('{"name": "tide"', "[tide(")
    grammar = Grammar(format, tools=TOOLS, tool_choice="auto", lures=lures)
    assert {parsed.reason for _, parsed in walks(grammar, 25)} == {"stop", "tool_calls"}


@each_format
def test_after_opened_reasoning_comes_a_call_or_the_json(format):
    grammar = Grammar(format, format.thoughts[0].open, tools=TOOLS, response_format=AS_JSON)
    assert not grammar.accepts("Still thinking")
    reasons = set()
    for text, parsed in walks(grammar, 20):
        reasons.add(parsed.reason)
        assert (parsed.text == "") if parsed.calls else json.loads(parsed.text).keys() == {"n"}, (
            text
        )
    assert reasons == {"stop", "tool_calls"}


@each_format
def test_the_calls_that_we_write_are_allowed_and_wrong_ones_are_not(format):
    calls = CALLS if format.parallel else CALLS[:1]
    required = Grammar(format, tools=TOOLS, tool_choice="required")
    assert required.accepts(write_calls(format.calls[0], calls) + format.closing)
    free = Grammar(format, tools=TOOLS)
    for syntax in format.calls:
        before = "" if syntax.first else "Let me look. "
        assert free.accepts(before + write_calls(syntax, calls) + format.closing)
        for wrong in ({"port": "a"}, FULL | {"days": 10}, FULL | {"unit": "km"}, FULL | {"x": 1}):
            assert not free.accepts(write_calls(syntax, [("tide", wrong)]) + format.closing)
        assert (
            free.accepts(write_calls(syntax, [("other", {})]) + format.closing) == syntax.unmarked
        )


@each_format
@pytest.mark.parametrize("tool_choice", ["auto", "required", NamedTool("tide_now")])
def test_one_call_can_be_all_that_is_allowed(format, tool_choice):
    grammar = Grammar(format, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False)
    for count in (1, 2):
        text = write_calls(format.calls[0], CALLS[1:] * count) + format.closing
        assert grammar.accepts(text) == (count == 1)
    other = write_calls(format.calls[0], CALLS[:1]) + format.closing
    assert grammar.accepts(other) != isinstance(tool_choice, NamedTool)


@each_format
def test_tool_choice_none_forbids_the_marker(format):
    grammar = Grammar(format, tools=TOOLS, tool_choice="none")
    assert grammar.accepts("Any <text> at {all}.")
    for syntax in format.calls:
        assert grammar.accepts(write_calls(syntax, CALLS)) == syntax.unmarked


@pytest.mark.parametrize("name", ["llama", "pythonic"])
@pytest.mark.parametrize(
    "text", ['{"name": "Bob"}', '{"name": "tides"} {', "[1, 2]", "[tide is high](link)", "[[{{", ""]
)
def test_text_that_begins_like_an_unmarked_call_stays_free(name, text):
    assert Grammar(any_version(name), tools=TOOLS).accepts(text)


def test_a_strict_tool_is_not_escaped_by_naming_it_last():
    text = '{"parameters": {"days": 99}, "name": "tide"}'
    assert not Grammar(any_version("llama"), tools=TOOLS).accepts(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<think>Try <tool_call> nonsense</think>No call."),
        (
            "hermes",
            '<tool_call>{\n  "name":"tally",\n  "arguments":{"a":true}\n}</tool_call> Done.',
        ),
        ("llama", '{"type": "function", "name": "tally", "parameters": {"a": true}}'),
        ("pythonic", "<|python_start|>[tide(days=2, high=True, port='B\\'t')]<|python_end|>"),
        ("pythonic", "[tide(port='', days=1, unit='mm', place={'near': None, 'at': [1]})]"),
        ("mistral", '[TOOL_CALLS] [{"name": "tally", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("mistral", "[THINK]So.[/THINK][TOOL_CALLS]tally[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("glm", "<tool_call>tally<arg_key>a</arg_key><arg_value>true</arg_value></tool_call>"),
        ("gemma", '<|tool_call>call:tide{days:2,port:<|"|>Brest<|"|>}<tool_call|>Wait.'),
        ("harmony", "<|channel|>commentary to=functions.tally<|message|>{}"),
        (
            "qwen-xml",
            "<tool_call>\n<function=tally>\n<parameter=a>\nTrue\n</parameter>\n</function>\n"
            "</tool_call>",
        ),
    ],
)
def test_the_spellings_of_models_are_allowed(name, text):
    assert Grammar(any_version(name), tools=TOOLS).accepts(text)


def test_json_stands_in_the_section_of_the_visible_text():
    harmony = Grammar(FORMATS["harmony-0"], "<|start|>assistant", response_format=AS_JSON)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert harmony.accepts(thought + '<|channel|>final<|message|>{"n": 1}')
    kimi = Grammar(FORMATS["kimi-1"], "<|open|>response<|sep|>", response_format=AS_JSON)
    assert kimi.accepts('{"n": 1}<|close|>response<|sep|><|close|>message<|sep|>')


@pytest.mark.parametrize(
    ("prompt", "reasons", "allowed"),
    [("", True, True), ("", False, False), ("<think>\n\n</think>\n\n", True, False)],
)
def test_only_a_model_that_reasons_may_do_so_before_json(prompt, reasons, allowed):
    grammar = Grammar(FORMATS["hermes-0"], prompt, reasons=reasons, response_format=AS_JSON)
    assert grammar.accepts('<think>Hm.</think>\n\n{"n": 1}') == allowed


@each_format
def test_markers_in_the_strings_of_json_content_are_data(format):
    grammar = Grammar(format, tools=TOOLS, response_format={"type": "json_object"})
    content = json.dumps({"said": write_calls(format.calls[0], CALLS) + format.thoughts[0].open})
    text = content.join(format.answer) + format.closing
    assert grammar.accepts(text)
    assert parse_pieces(replace(grammar.expected, json=True), text) == (content, (), "", "stop")


def test_whitespace_is_bounded():
    grammar = Grammar(FORMATS["hermes-0"], response_format={"type": "json_object"})
    assert grammar.accepts(json.dumps({"a": [{"b": 1}]}, indent=4))
    for text in ("{" + " " * 40 + "}", "{\n\n}", "\n" * 9 + "{}", "{} ", "[]"):
        assert not grammar.accepts(text)
