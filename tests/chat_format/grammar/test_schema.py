import datetime
import enum
import json
import uuid
from typing import Annotated, Literal

import openai
import pydantic
import pytest

from tests.support.grammars import Grammar
from tests.support.replies import parse_pieces
from tokenrig.chat_format.expected_reply import expect
from tokenrig.chat_format.grammar import schema as fitting
from tokenrig.chat_format.grammar import shapes
from tokenrig.chat_format.grammar.reply import reply_grammar, rules_for
from tokenrig.chat_format.tool_formats import any_version
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Generation, Tool
from tokenrig.inference import structured_output

HERMES = any_version("hermes")
STYLES = ["hermes", "qwen-xml", "pythonic", "gemma"]


def for_content(schema, strict=False):
    named = {"name": "answer", "schema": schema, "strict": strict}
    return Grammar(HERMES, response_format={"type": "json_schema", "json_schema": named})


def around(part):
    properties = {"odd": part, "n": {"type": "integer", "maximum": 5}}
    return {"type": "object", "properties": properties, "required": ["odd", "n"]}


BEYOND = [
    ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 1]),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}, {"ab": 1}),
    ("not", {"type": "integer", "not": {"const": 1}}, 1),
    ("if", {"type": "integer", "if": {"const": 1}, "then": False}, 1),
    ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1),
    ("format", {"type": "string", "format": "color"}, "red"),
    ("pattern", {"type": "string", "pattern": "^(?!a)"}, "a"),
    ("$ref", {"$ref": "urn:example:elsewhere"}, 1),
    ("$ref", {"$ref": "#/$defs/missing"}, 1),
    ("$ref", {"$ref": "#/properties/odd"}, 1),
    ("maximum", {"type": "integer", "minimum": 3, "maximum": 1}, 3),
    ("type", {"type": "str"}, "a"),
    ("required", {"type": "object", "required": True}, {}),
    ("properties", {"type": "object", "properties": ["a"]}, {"b": 1}),
    ("allOf", {"allOf": 1}, 1),
]


@pytest.mark.parametrize(("keyword", "part", "value"), BEYOND)
def test_what_cannot_be_enforced_is_refused_if_strict_and_else_left_out(keyword, part, value):
    with pytest.raises(InvalidInput) as refusal:
        for_content(around(part), strict=True)
    assert f"'{keyword}' at #/properties/odd" in refusal.value.message
    assert refusal.value.param == "response_format.json_schema.schema"
    for format in map(any_version, STYLES):
        grammar = Grammar(format, tools=(Tool("f", None, around(part)),), tool_choice="required")
        for n in (5, 6):
            text = write_calls(format.calls[0], [("f", {"odd": value, "n": n})])
            assert grammar.accepts(text) == (n == 5), text


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string"},
        {"$ref": "#"},
        {"enum": [1]},
        {"properties": {"a": {"type": "integer", "minimum": 2, "maximum": 1}}},
        {"properties": {"a": False, "b\n=": 3}, "required": ["a", "b\n="]},
        {"properties": {"a": {"type": ["string", "null"], "minLength": 3, "maxLength": 1}}},
        {"anyOf": [around({"type": "null"}), {"properties": {"k": {"const": "v"}}}]},
        {"allOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": {"const": 2}}}]},
        {"properties": {f"k{i}": {"type": "null"} for i in range(70)}, "required": ["k69"]},
    ],
)
def test_arguments_are_an_object_whatever_the_schema(name, schema):
    grammar = Grammar(
        any_version(name),
        reasons=False,
        tools=(Tool("f", None, schema),),
        tool_choice="required",
        parallel_tool_calls=False,
    )
    texts = list(filter(None, map(grammar.walk, range(4))))
    assert texts
    for text in texts:
        ((_, arguments),) = parse_pieces(grammar.expected, [text]).values
        assert isinstance(arguments, dict)


@pytest.mark.parametrize("name", STYLES)
def test_a_thousand_tools_and_a_huge_enum_are_enforced(name):
    format, many = any_version(name), {"enum": [f"v{i}" for i in range(5000)]}
    tools = [Tool(f"f{i}", None, around({"const": i})) for i in range(1023)]
    grammar = Grammar(format, tools=(*tools, Tool("g", None, around(many))))
    for call, odd, valid in (
        ("f77", 77, True),
        ("f77", 7, False),
        ("g", "v4999", True),
        ("g", "v", False),
    ):
        assert (
            grammar.accepts(write_calls(format.calls[0], [(call, {"odd": odd, "n": 1})])) == valid
        )


def test_two_tools_may_define_one_name_differently():
    def tool(name, kind):
        return Tool(name, None, around({"$ref": "#/$defs/T"}) | {"$defs": {"T": {"type": kind}}})

    grammar = Grammar(HERMES, tools=(tool("a", "string"), tool("b", "null")))
    for name in "ab":
        text = write_calls(HERMES.calls[0], [(name, {"odd": None, "n": 1})])
        assert grammar.accepts(text) == (name == "b")


def test_a_schema_cannot_set_the_compilers_options():
    options = {"x-guidance": {"whitespace_pattern": "x+", "lenient": True, "key_separator": "="}}
    assert for_content(around({}) | options, strict=True).accepts('{"odd": 1, "n": 1}')


def test_keys_that_look_like_keywords_are_only_keys():
    schema = {"properties": {"not": {"const": {"$ref": "x"}}, "x-guidance": {"type": "null"}}}
    assert for_content(schema, strict=True).accepts('{"not": {"$ref": "x"}, "x-guidance": null}')


def test_a_character_may_be_escaped_but_not_to_dodge_its_schema():
    schema = around({"type": "string"})
    assert for_content(schema).accepts(json.dumps({"odd": "é🌊", "n": 1}))
    grammar = for_content(schema | {"additionalProperties": True})
    assert not grammar.accepts(r'{"odd": "", "n": 1, "\u006e": 9}')


def test_keys_are_invented_only_where_the_schema_invites_them():
    text = '{"odd": {"any": 1}, "n": 1, "more": 2}'
    schema = around({"type": "object"})
    assert not for_content(schema).accepts(text)
    assert for_content(schema | {"additionalProperties": True}).accepts(text)
    assert for_content({"allOf": [schema, {"required": ["more"]}]}).accepts(text)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colour: Colour = pydantic.Field(description="Of its fur.")


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = pydantic.Field(max_length=1)


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    woke: datetime.time | None
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    pair: tuple[bool, Annotated[float, pydantic.Field(gt=0, le=1)]]


@pytest.mark.parametrize(
    "schema",
    [Owner.model_json_schema(), openai.pydantic_function_tool(Owner)["function"]["parameters"]],
)
def test_pydantic_takes_all_that_its_schema_allows(schema):
    grammar = for_content(schema, strict=True)
    owner = Owner(id=uuid.UUID(int=1), woke=None, pet=Dog(kind="dog", pups=[]), pair=(True, 0.5))
    assert grammar.accepts(owner.model_dump_json())
    for seed in range(15):
        text = parse_pieces(grammar.expected, [grammar.walk(seed)]).text
        Owner.model_validate_json(text)


def test_zods_optional_is_enforced():
    grammar = for_content(around({"anyOf": [{"not": {}}, {"type": "null"}]}), strict=True)
    assert grammar.accepts('{"odd": null, "n": 1}')
    assert not grammar.accepts('{"odd": 1, "n": 1}')


def test_a_required_key_that_is_not_described_invites_no_others():
    grammar = for_content(around({}) | {"required": ["more"]})
    assert grammar.accepts('{"n": 1, "more": [2]}')
    assert not grammar.accepts('{"n": 1}')
    assert not grammar.accepts('{"n": 1, "more": [2], "most": 3}')


def linked(count, properties, link=lambda to: {"type": "object", "properties": {"next": to}}):
    """Each definition refers to the one before it, and the first is a small integer."""
    definitions = {"0": {"type": "integer", "maximum": 5}}
    definitions |= {str(n): link({"$ref": f"#/$defs/{n - 1}"}) for n in range(1, count)}
    named = {f"p{n}": {"$ref": f"#/$defs/{n}"} for n in properties}
    return {"type": "object", "properties": named, "$defs": definitions}


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("merging", [False, True])
def test_the_work_grows_in_step_with_the_definitions(name, merging, monkeypatch):
    monkeypatch.setattr(shapes, "_SPARE_CHARACTERS", 0)
    monkeypatch.setattr(fitting, "_BASE_CHARACTERS", 0)
    format = any_version(name)

    def characters_compiled(count):
        links = [lambda to: {"allOf": [to, {"minimum": 0}]}] * merging
        schema, checked = linked(count, range(count), *links), []
        schema["properties"]["odd"] = {"type": "string", "pattern": "unenforceable"}

        def check(part):
            checked.append(json.dumps(part))
            return "unenforceable" not in checked[-1]

        request = Generation((), tools=(Tool("f", None, schema),))
        rules = rules_for(request, expect(format, request, ""), "", reasons=False)
        return len(reply_grammar(rules, check)) + sum(map(len, checked))

    assert characters_compiled(200) < 4.5 * characters_compiled(50)


def test_a_thousand_definitions_are_enforced_beside_a_pattern_that_cannot_be():
    schema = linked(1000, range(1000))
    schema["properties"]["odd"] = {"type": "string", "pattern": "^(?!a)"}
    grammar = for_content(schema)
    assert grammar.accepts('{"p1": {"next": 5}, "p999": {"next": {}}, "odd": "a"}')
    assert not grammar.accepts('{"p1": {"next": 6}}')
    assert not grammar.accepts('{"p999": {"next": 5}}')


def test_a_long_chain_of_references_does_not_overflow_the_compilers_stack():
    def entered_at_its_far_end(count):
        # Our own walk meets the near end first, so it never goes deep.
        schema = linked(count, range(count))
        far = {"$ref": f"#/$defs/{count - 1}"}
        return {
            "type": ["array", "object"],
            "additionalProperties": {"anyOf": list(schema["properties"].values())},
            "items": far,
            "$defs": schema["$defs"],
        }

    grammar = for_content(entered_at_its_far_end(2000), strict=True)
    assert grammar.accepts('[{"next": {}}]')
    assert not grammar.accepts('[{"next": 5}]')


def test_definitions_that_could_overflow_even_a_large_stack_are_refused(monkeypatch):
    monkeypatch.setattr(structured_output, "_MOST_LEVELS", 100)
    with pytest.raises(InvalidInput, match=r"'\$ref'"):
        for_content(linked(50, range(50)), strict=True)


def test_a_fault_that_shows_only_where_two_definitions_meet_is_left_out_alone():
    both = {"allOf": [{"$ref": "#/$defs/low"}, {"$ref": "#/$defs/high"}]}
    definitions = {
        "low": {"type": "integer", "maximum": 1},
        "high": {"type": "integer", "minimum": 3},
    }
    grammar = for_content(around(both) | {"$defs": definitions})
    assert grammar.accepts('{"odd": 2, "n": 5}')
    assert not grammar.accepts('{"odd": 2, "n": 6}')
