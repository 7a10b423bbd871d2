"""Texts as models write them, well and badly, written out and not made by our own writer."""

import json
from typing import get_args

import pytest

from tests.support.replies import Parsed, parse
from tokenrig.chat_format.expected_reply import Expected, expect
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.config.settings import ToolFormat
from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Finish, Reasoning, Text, ToolCallArguments, ToolCallStart
from tokenrig.core.requests import Generation, NamedTool, Tool

TYPES = {"s": "string", "n": "integer", "b": "boolean", "l": "array", "u": ["string", "null"]}
TOOLS = (
    Tool("f", parameters={"properties": {k: {"type": t} for k, t in TYPES.items()}}),
    Tool("g"),
)
F, G = ("f", {"s": "Oslo", "n": 3}), ("g", {})
OSLO = ("f", {"s": "Oslo"})
ARGS = '{"s": "Oslo", "n": 3}'


def offered(name, **options):
    return Expected(any_version(name), tools=TOOLS, **options)


def hermes(arguments):
    return f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>'


def xml(key, value):
    return f"<tool_call>\n<function=f>\n<parameter={key}>{value}</parameter>\n</function>"


def dsml(outer, space=""):
    o, c = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    return (
        f'{o}{outer}>\n{o}invoke name="f">\n{o}parameter name="s" string="true">Oslo{c}parameter>\n'
        f'{o}parameter name="n" string="false">3{c}parameter>\n{c}invoke>\n{c}{outer}>'
    )


SPELLINGS = [
    ("hermes", f'{hermes(ARGS)}\n\n<tool_call>\n{{"name": "g"}}\n</tool_call>\n', [F, G]),
    ("hermes", f'<tool_call>{{"arguments": {ARGS}, "name": "f"}}</tool_call>', [F]),
    ("hermes", hermes(json.dumps(ARGS)), [F]),
    ("hermes", f'<tool_call>{{"name": "f", "arguments": {ARGS}</tool_call>', [F]),
    ("hermes", '<tool_call>{"name": "g", "arguments": null}', [G]),
    ("qwen-xml", "<function=g>\n</function>\n</tool_call>", [G]),
    ("llama", f'<|python_tag|>{{"type": "function", "name": "f", "arguments": {ARGS}}}', [F]),
    (
        "llama",
        f'{{"name": "f", "parameters": {ARGS}}}; {{"name": "g", "parameters": {{}}}}',
        [F, G],
    ),
    ("function-tag", f"<function=f>{ARGS}</function><function=g></function>", [F, G]),
    ("pythonic", "<|python_start|>[f(s='Oslo', n = 3,), g()]<|python_end|>", [F, G]),
    (
        "rubra",
        "starttoolcall{'arguments': {'s': 'Oslo', 'n': 3}, 'name': 'f'}endtoolcall"
        'starttoolcall{"name": "g", "arguments": {}}endtoolcall',
        [F, G],
    ),
    ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {ARGS}, "id": "k9k9k9k9k"}}]', [F]),
    ("mistral", f"[TOOL_CALLS]f[CALL_ID]k9k9k9k9k[ARGS]{ARGS}[TOOL_CALLS]g[ARGS]{{}}", [F, G]),
    ("mistral", f"[TOOL_CALLS]f{ARGS}", [F]),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{ARGS}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        [F],
    ),
    ("deepseek", dsml("function_calls"), [F]),
    ("deepseek", dsml("tool_calls"), [F]),
    ("deepseek", dsml("calls", " "), [F]),
    (
        "glm",
        "<tool_call>f<arg_key>s</arg_key><arg_value>Oslo</arg_value><arg_key>n</arg_key>"
        "<arg_value>3</arg_value></tool_call><tool_call>g</tool_call>",
        [F, G],
    ),
    (
        "kimi",
        '<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|><|open|>json type="object"'
        f"<|sep|>{ARGS}<|close|>json<|sep|><|close|>call<|sep|><|close|>tools<|sep|>",
        [F],
    ),
    ("harmony", f" to=functions.f<|channel|>commentary json<|message|>{ARGS}<|call|>", [F]),
    ("harmony", f"<|channel|>commentary to=functions.f<|message|>{ARGS}", [F]),
    ("gemma", '<|tool_call>call:f{s:<|"|>Oslo<|"|>,n:3}<tool_call|><|tool_response>', [F]),
]


def test_the_setting_names_every_format():
    assert get_args(ToolFormat) == ("auto", *VERSIONS)


@pytest.mark.parametrize(("name", "text", "calls"), SPELLINGS)
def test_other_spellings_are_read(name, text, calls):
    parsed = parse(offered(name), text)
    assert (parsed.values, parsed.text, parsed.reason) == (calls, "", "tool_calls")


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "\n  x\n\n", "  x\n"),
        ("s", "\n", ""),
        ("s", "\n42\n", "42"),
        ("s", "\nnull\n", "null"),
        ("s", '\n{"a": 1}\n', '{"a": 1}'),
        ("n", "\n 42 \n", 42),
        ("n", "\nmany\n", "many"),
        ("b", "\nTrue\n", True),
        ("l", "\n['a', None, \"</parameter>\"]\n", ["a", None, "</parameter>"]),
        ("u", "\nNone\n", None),
        ("u", "\n42\n", "42"),
        ("unknown", "\n1e3\n", 1000.0),
        ("unknown", "\n007\n", "007"),
        ("unknown", "\n[1]\n", [1]),
        ("unknown", "\n[1] and [2]\n", "[1] and [2]"),
        ("unknown", "\n[NaN]\n", "[NaN]"),
    ],
)
def test_raw_values_are_typed_by_the_schema(key, written, value):
    assert parse(offered("qwen-xml"), xml(key, written)).calls == (
        ("f", json.dumps({key: value}).replace("1000.0", "1e3")),
    )


@pytest.mark.parametrize(
    "literal",
    [
        r"'it\'s \x41\101\u00e9\U0001F600\a\v\0'",
        r"'a \/ b'",
        "'''two\n'lines'\\\n'''",
        '""',
        r"r'\d+\'\n\\'",
        "[1.e100, +.5e-120]",
        "[1_000, 0x1f, .5, 2., -1e-3, +4, (1, 2,), True, None]",
        "{'k': {'\"': False}}",
    ],
)
@pytest.mark.filterwarnings("ignore:invalid escape")
def test_python_literals_mean_what_python_says(literal):
    meant = json.loads(json.dumps(eval(literal)))
    assert parse(offered("pythonic"), f"[g(v={literal})]").values == [("g", {"v": meant})]


@pytest.mark.parametrize("key", ["filter[x]", "f(x)", "a=b", "og:title", "http://a:80", "12:30"])
def test_a_bare_key_may_hold_punctuation(key):
    text = f'<|tool_call>call:g{{{key}:<|"|>a:b<|"|>,n:{{{key}:1,m:[2]}}}}<tool_call|>'
    assert parse(offered("gemma"), text).values == [("g", {key: "a:b", "n": {key: 1, "m": [2]}})]


def test_a_raw_integer_of_any_length_stays_a_number():
    digits = "7" * 5000
    assert parse(offered("qwen-xml"), xml("n", digits)).calls == (("f", f'{{"n": {digits}}}'),)


@pytest.mark.parametrize(
    ("name", "text", "rest"),
    [
        ("hermes", '<tool_call>{"name": "g", "arguments": {}}}\n</tool_call>', "}"),
        ("hermes", '<tool_call>{"name": "g"}.</tool_call> a </tool_call>', ". a </tool_call>"),
        ("qwen-xml", "<tool_call><function=g>none\n</function>\n</tool_call>", "none"),
        ("gemma", "<|tool_call>call:g{}}<tool_call|>", "}"),
        ("rubra", "starttoolcall{'name': 'g'};endtoolcall", ";"),
        ("pythonic", "[g() and [1]", " and [1]"),
    ],
)
def test_a_closing_marker_after_stray_text_is_still_markup(name, text, rest):
    assert parse(offered(name), text) == Parsed(rest, (("g", "{}"),), reason="tool_calls")


def test_a_broken_type_swallows_no_value():
    text = dsml("tool_calls").replace('"true">Oslo', '"true>Oslo">')
    assert "Oslo" in parse(offered("deepseek"), text).text


def test_an_end_marker_is_no_part_of_arguments_left_open():
    text = '<|channel|>commentary to=functions.f<|message|>{"n": 7<|call|>'
    assert parse(offered("harmony"), text)[:2] == ("", (("f", '{"n": 7'),))


def test_valid_json_passes_unchanged():
    arguments = '{ "s" :"\\u00e9\\/\\ud83d\\ude00</tool_call>",\n\t"n":1.50E+400 , "l":[ ] }'
    assert parse(offered("hermes"), hermes(arguments)).calls == (("f", arguments),)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "a < b, <tool> and <tool_call> are tags\n"),
        ("hermes", '<tool_call>{"arguments": {"s": "x"}}</tool_call>'),
        ("hermes", "Write <think>so</think>."),
        ("hermes", "\n  indented"),
        ("llama", '{"name": "Ann", "age": 3} {x} {'),
        ("pythonic", "[f](link) [1, 2] [g is it] ["),
        ("glm", "<tool_call>f"),
    ],
)
def test_what_only_looks_like_markup_is_text(name, text):
    assert parse(offered(name), text) == Parsed(text)


def test_an_unmarked_call_after_text_needs_a_tool_of_that_name():
    text = f'So: {{"name": "f", "parameters": {ARGS}}}'
    assert parse(offered("llama"), text)[:2] == ("So: ", (("f", ARGS),))
    assert parse(Expected(any_version("llama")), text) == Parsed(text)


@pytest.mark.parametrize(
    ("name", "text", "arguments", "rest"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 7</tool_call>', '{"n": 7', ""),
        ("hermes", '<tool_call>{"name": "f" oops', "{}", "oops"),
        (
            "hermes",
            '<tool_call>{"name": "f", "why": [1], "arguments": {"n":1}}',
            '{"n":1}',
            '"why": [1]',
        ),
        ("function-tag", "<function=f>oops", "{}", "oops"),
        ("qwen-xml", "<function=f>\n<parameter=s>\nOs", '{"s": "Os"}', ""),
    ],
)
def test_a_call_that_breaks_after_its_name_stays_a_call(name, text, arguments, rest):
    parsed = parse(offered(name), text)
    assert (parsed.calls, parsed.text.strip()) == ((("f", arguments),), rest)


def test_a_call_after_an_unknown_one_is_still_found():
    bad, good = (
        f"<|tool_call_begin|>functions.{name}:{i}<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
        for i, name in enumerate("hg")
    )
    start = "<|tool_calls_section_begin|>"
    parser = ReplyParser(0, offered("kimi"))
    assert parser.feed(f"{start}{bad}{good}<|tool_calls_section_end|>") + parser.end("stop") == [
        Text(0, start + bad),
        ToolCallStart(0, 0, "functions.g:1", "g"),
        ToolCallArguments(0, 0, "{}"),
        Finish(0, "tool_calls"),
    ]


def test_events_come_as_soon_as_they_are_certain():
    parser = ReplyParser(2, offered("hermes"))
    assert parser.feed("hi ") == [Text(2, "hi ")]
    assert parser.feed("<") == []
    assert parser.feed("b> <tool_call>{") == [Text(2, "<b> ")]
    assert parser.feed('"name": "h') == [Text(2, '<tool_call>{"name": "h')]
    assert parser.feed('\n<tool_call>{"name": "f') == []
    assert [(e.choice, e.index, e.name) for e in parser.feed('"')] == [(2, 0, "f")]
    assert parser.feed(', "arguments": {"s": "Os') == [ToolCallArguments(2, 0, '{"s": "Os')]
    assert parser.end("length") == [Finish(2, "length")]


def test_the_prompt_may_have_opened_the_reasoning():
    request = Generation((), tools=TOOLS)
    parser = ReplyParser(0, expect(any_version("hermes"), request, "assistant\n<think>\n"))
    assert (parser.feed("Hm"), parser.thinking) == ([Reasoning(0, "Hm")], True)
    assert (parser.feed("\n</think>\n\nNo"), parser.thinking) == ([Text(0, "No")], False)
    opened = expect(any_version("hermes"), request, "<think>")
    assert parse(opened, "<think>\nHm</think>No") == Parsed("No", reasoning="Hm")
    closed = expect(any_version("hermes"), request, "<think>\n\n</think>\n\n")
    assert parse(closed, "No") == parse(closed, "</think>\nNo") == Parsed("No")


def test_harmony_channels():
    text = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "One moment. <|end|><|start|>assistant<|channel|>final<|message|>Done<|return|>"
    )
    assert parse(offered("harmony"), text) == Parsed("One moment. Done", reasoning="Hm")


def test_text_may_follow_a_call():
    assert parse(offered("gemma"), "So<|tool_call>call:g{}<tool_call|> done").text == "So done"


def test_stop_strings_count_only_in_the_content():
    text = f'<think>a\nb</think>So<tool_call>\n{{"name": "f"}}</tool_call>end\nmore{hermes(ARGS)}'
    parsed = parse(offered("hermes"), text, stops=("\n", "oe"), reason="length")
    assert parsed == Parsed("Soend", (("f", "{}"),), "a\nb", "tool_calls")


def test_what_the_request_allows():
    def calls(**options):
        expected = expect(any_version("hermes"), Generation((), tools=TOOLS, **options), "")
        return parse(expected, hermes(ARGS) + '<tool_call>{"name": "g"}</tool_call>').values

    assert calls() == [F, G]
    assert calls(parallel_tool_calls=False) == [F]
    assert calls(tool_choice=NamedTool("g")) == [G]
    assert calls(tool_choice="none") == []


@pytest.mark.parametrize(("names", "cause"), [(["a b"], "1 to 128"), (["a", "a"], "Two tools")])
def test_names_that_could_not_be_read_back_are_refused(names, cause):
    with pytest.raises(InvalidInput, match=cause):
        expect(any_version("glm"), Generation((), tools=tuple(map(Tool, names))), "")


CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGS}}}', '{"name":"g","arguments":{}}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f"<tool_call>[{CALL_F},{CALL_G}]</tool_call>"),
        ("hermes", f"<tool_call>\n[\n  {CALL_F},\n  {CALL_G},\n]\n</tool_call>"),
        ("hermes", f"<tool_call>[{CALL_F}]</tool_call>\n<tool_call>[{CALL_G}]</tool_call>"),
        ("hermes", f"<tool_call>[{CALL_F}, {CALL_G}</tool_call>"),
        ("hermes", f"<tool_call>[{CALL_F}, {CALL_G}]"),
        ("hermes", f"<tool_call>\n{CALL_F}\n{CALL_G}\n</tool_call>"),
        ("hermes", f"<tool_call>{CALL_F}, {CALL_G}</tool_call>"),
        ("rubra", f"starttoolcall[{CALL_F}, {CALL_G}]endtoolcall"),
        ("llama", f"<|python_tag|>[{CALL_F}, {CALL_G}]"),
        ("llama", f"[{CALL_F}, {CALL_G}]"),
    ],
)
def test_several_objects_where_one_belongs_are_several_calls(name, text):
    parsed = parse(offered(name), text)
    assert (parsed.values, parsed.text, parsed.reason) == ([F, G], "", "tool_calls")
    assert parse(offered(name, single=True), text).values == [F]


@pytest.mark.parametrize("text", ["[]", "[1, 2]", '[{"name": "Ann"}]', f"[[{CALL_G}]]"])
def test_a_list_of_anything_else_is_text(text):
    text = f"<tool_call>{text}</tool_call>"
    assert parse(offered("hermes"), text) == Parsed(text)


CALL_H = '{"name": "h", "arguments": {"s": "}]"}}'


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    ("name", "around"),
    [
        ("hermes", "<tool_call>[{}]</tool_call>"),
        ("rubra", "starttoolcall[{}]endtoolcall"),
        ("llama", "<|python_tag|>[{}]"),
        ("mistral", "[TOOL_CALLS][{}]"),
    ],
)
def test_an_unknown_name_in_a_list_is_text_and_costs_no_other_call(name, around, place):
    items = [CALL_F, CALL_G]
    items.insert(place, CALL_H)
    parsed = parse(offered(name), around.format(", ".join(items)))
    assert (parsed.values, parsed.text) == ([F, G], CALL_H)


@pytest.mark.parametrize(
    ("name", "text", "rest"),
    [
        ("hermes", f"<tool_call>{CALL_F}\n{CALL_H}\n{CALL_G}</tool_call>", CALL_H),
        ("llama", f"[{CALL_F}, {CALL_H}, {CALL_G}]", CALL_H),
        ("pythonic", "[f(s='Oslo', n=3), h(s=')'), g()]", "h(s=')')"),
    ],
)
def test_calls_go_on_after_an_unknown_one(name, text, rest):
    parsed = parse(offered(name), text)
    assert (parsed.values, parsed.text) == ([F, G], rest)


def test_a_repeated_argument_is_text():
    text = xml("s", "\nOslo\n</parameter>\n<parameter=s>\nCork\n")
    assert parse(offered("qwen-xml"), text)[:2] == ("s: Cork", (("f", '{"s": "Oslo"}'),))


@pytest.mark.parametrize("tools", [(), (Tool("f"),)])
def test_a_value_with_no_closing_tag_ends_at_the_next_one(tools):
    text = (
        "<tool_call>\n<function=f>\n<parameter=x>\n1\n<parameter=y>\n2\n</parameter>\n</function>"
    )
    parsed = parse(Expected(any_version("qwen-xml"), tools=tools), text)
    assert (parsed.values, parsed.text) == ([("f", {"x": 1, "y": 2})], "")


@pytest.mark.parametrize(
    ("name", "text", "calls", "rest"),
    [
        ("qwen-xml", "<function=f><parameter=s>Oslo<parameter=n>3</function>", [F], ""),
        ("qwen-xml", "<function=f><parameter=n>3</function> Done.", [("f", {"n": 3})], " Done."),
        (
            "qwen-xml",
            "<function=f><parameter=l>[1]\n<parameter=n>3\n<tool_call>\n<function=g>",
            [("f", {"l": [1], "n": 3}), G],
            "",
        ),
        (
            "qwen-xml",
            "<tool_call><function=g><parameter=n>1</function><function=f><parameter=s>Oslo</parameter>",
            [("g", {"n": 1}), OSLO],
            "",
        ),
        ("glm", "<tool_call>f<arg_key>s</arg_key><arg_value>Oslo</tool_call>", [OSLO], ""),
    ],
)
def test_a_value_with_no_closing_tag_ends_with_its_call(name, text, calls, rest):
    parsed = parse(offered(name), text)
    assert (parsed.values, parsed.text) == (calls, rest)


@pytest.mark.parametrize(
    "value",
    [
        "a\n<parameter=s>\nrepeated",
        "a\n<parameter=other>\nunknown",
        "a\n</function>\n</tool_call>\nb",
        "<tool_call>\n<function=h>",
        "use <parameter=n> here",
        "<parameter=n> is a tag",
        "a\n<parameter=n> is a tag",
        "write <tool_call><function=g></function></tool_call> to call",
    ],
)
def test_markup_that_cannot_end_a_value_is_part_of_it(value):
    parsed = parse(offered("qwen-xml"), xml("s", f"\n{value}\n"))
    assert (parsed.values, parsed.text) == ([("f", {"s": value})], "")


def test_a_strict_tools_arguments_are_read_as_its_grammar_checked_them():
    strict, value = (Tool("f", None, TOOLS[0].parameters, True),), "Oslo\n<parameter=n>\n3"
    for constrained, call in ((True, ("f", {"s": value})), (False, F)):
        expected = Expected(any_version("qwen-xml"), tools=strict, constrained=constrained)
        assert parse(expected, xml("s", f"\n{value}\n")).values == [call]


def test_with_nothing_expected_markup_is_content_and_stop_strings_still_count():
    parser = ReplyParser(1, None, ["END"])
    assert parser.feed("<think>aE") == [Text(1, "<think>a")]
    assert not parser.thinking
    assert parser.feed("NDb") == parser.feed("c") == []
    assert parser.stopped
    assert parser.end("length") == [Finish(1, "stop", "END")]


def test_the_start_of_a_stop_string_is_released_at_the_end():
    parser = ReplyParser(0, None, ["END"])
    assert parser.feed("EN") == []
    assert parser.end("stop", "theirs") == [Text(0, "EN"), Finish(0, "stop", "theirs")]


def test_text_after_a_broken_header_is_kept_when_the_reply_is_cut_off():
    header = "<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0"
    expected = Expected(any_version("kimi"))
    assert parse(expected, header + " or not", reason="length").text.endswith("or not")
    assert parse(expected, header + "<|tool_call_arg", reason="length").text == ""
    key = '<|open|>tools<|sep|><|open|>call tool="tide"<|sep|><|open|>argument key="port"'
    assert parse(expected, key + " or not", reason="length").text.endswith("or not")
