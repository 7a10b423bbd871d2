"""A string's schema holds whether the format writes it as JSON or as it is."""

import datetime
import ipaddress
import uuid

import pydantic
import pytest

from tests.support.grammars import Grammar
from tests.support.replies import parse_pieces
from tokenrig.chat_format.tool_formats import any_version
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Tool

STYLES = ["hermes", "qwen-xml", "glm", "gemma"]


def for_string(name, strict=True, **keywords):
    schema = {"properties": {"s": {"type": "string", **keywords}}, "required": ["s"]}
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    tools = (Tool("f", None, schema, strict),)
    return Grammar(any_version(name), reasons=False, tools=tools, **options)


def call(name, value):
    return write_calls(any_version(name).calls[0], [("f", {"s": value})])


def walked(grammar):
    texts = list(filter(None, map(grammar.walk, range(6))))
    assert texts
    return [parse_pieces(grammar.expected, [text]).values[0][1]["s"] for text in texts]


@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize(
    ("keywords", "valid", "invalid"),
    [
        ({"pattern": r"^\d{2}\/\w$"}, ["12/a"], ["12/ab", "x12/a", "१२/a", "12/é"]),
        ({"pattern": "^a|b$|c"}, ["ax", "xb", "xcx"], ["xa", "bx"]),
        ({"pattern": "^[a-z]+$", "maxLength": 2000}, ["a" * 300], ["", "A"]),
        ({"pattern": "^[^a]{2,3}$"}, ["</", "\n\n"], ["b", "ab", "bbbb"]),
        ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["1900-02-29", "0000-01-01"]),
        ({"format": "date-time"}, ["2023-12-31T23:59:59.5+01:00"], ["2023-12-31T23:59:60Z"]),
        ({"format": "email"}, ["a.b@example.com"], ["a..b@example.com", "a"]),
        ({"format": "uri", "maxLength": 2083}, ["https://example.com/a?b=%20#c"], ["a b"]),
        ({"format": "hostname"}, ["a-b.example"], ["-a"]),
        ({"enum": ["a", "bb"], "minLength": 2}, ["bb"], ["a"]),
        ({"maxLength": 255}, ["", "é" * 255], ["é" * 256]),
        ({"minLength": 1, "maxLength": 65536}, ["<", "</b>" * 99], [""]),
        ({"minLength": 3, "maxLength": 30}, ["a" * n for n in range(3, 31)], ["aa", "a" * 31]),
    ],
)
def test_a_strict_string_is_enforced(name, keywords, valid, invalid):
    grammar = for_string(name, **keywords)
    assert [text for text in valid + invalid if grammar.accepts(call(name, text))] == valid


@pytest.mark.parametrize("name", STYLES[1:])
@pytest.mark.parametrize(
    "keywords",
    [{"minLength": 4, "maxLength": 255}, {"minLength": 4}, {"pattern": r"^[\s\S]{4,40}$"}],
)
def test_a_marker_cannot_end_a_raw_string_early(name, keywords):
    values = walked(for_string(name, **keywords))
    assert all(4 <= len(value) <= keywords.get("maxLength", len(value)) for value in values)


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("date-time", datetime.datetime),
        ("time", datetime.time),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid", uuid.UUID),
    ],
)
def test_pydantic_reads_all_that_a_raw_format_allows(format, kind):
    for value in walked(for_string("qwen-xml", format=format)):
        assert isinstance(pydantic.TypeAdapter(kind).validate_python(value), kind)


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("pattern", "(^a$)|b"), ("pattern", "^.{1,999}$"), ("minLength", 500), ("type", None)],
)
def test_what_a_raw_string_cannot_be_held_to_is_named(keyword, value):
    keywords = {keyword: value or ["string", "integer"], "maxLength": 600}
    if keyword == "pattern":
        keywords["maxLength"] = 9
    with pytest.raises(InvalidInput, match=f"not JSON, '{keyword}' at #/properties/s"):
        for_string("qwen-xml", **keywords)
    loose = for_string("qwen-xml", strict=False, **keywords)
    assert loose.accepts(call("qwen-xml", "x"))
    assert not loose.accepts(call("qwen-xml", "x" * 601))
