"""What holds for every syntax of every format."""

import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replies import parse, parse_pieces
from tokenrig.chat_format.argument_types import kind_of
from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.chat_format.tool_formats import VERSIONS, any_version
from tokenrig.chat_format.tool_formats.syntax import Envelope, Tagged, Value, markers_in
from tokenrig.chat_format.tool_prompt import write_calls
from tokenrig.core.events import ToolCallArguments
from tokenrig.core.requests import Tool

SYNTAXES = [
    pytest.param(version, syntax, id=f"{name}-{i}-{j}")
    for name, versions in VERSIONS.items()
    for i, version in enumerate(versions)
    for j, syntax in enumerate(version.calls)
]
every_syntax = pytest.mark.parametrize(("version", "syntax"), SYNTAXES)
every_format = pytest.mark.parametrize("name", VERSIONS)
quick = settings(max_examples=30, derandomize=True, deadline=None, database=None)

AWKWARD = [
    '"',
    "'",
    "\\",
    "\\n",
    "\n",
    "  ",
    "\t",
    "满",
    "😀",
    "{",
    "}",
    "[",
    ")",
    ",",
    "null",
    "1e5",
]
NAMES = ["tide", "tide_2", "a.b-c", "function", "潮"]
cuts = st.lists(st.integers(0, 10**4), max_size=12)


def raw_terminator(syntax):
    body = syntax.body
    return body.end if isinstance(body, Tagged) else getattr(body, "quote", None)


def calls_for(version, syntax):
    end = raw_terminator(syntax)
    pieces = st.sampled_from([*AWKWARD, *sorted(version.markers)]) | st.text(max_size=3)
    texts = st.lists(pieces, max_size=5).map("".join).filter(lambda t: not end or end not in t)
    keys = st.sampled_from(["port", "days", "name", "arguments", "x_1", "港"])
    numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(
        st.none() | st.booleans() | numbers | texts,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(
                keys if getattr(syntax.body, "quote", 0) else texts, inner, max_size=3
            )
        ),
        max_leaves=6,
    )
    call = st.tuples(st.sampled_from(NAMES), st.dictionaries(keys, values, max_size=3))
    return st.lists(call, min_size=1, max_size=3, unique_by=lambda call: call[0])


def tools_for(calls):
    return tuple(
        Tool(name, parameters={"properties": {k: {"type": kind_of(v)} for k, v in given.items()}})
        for name, given in calls
    )


@every_syntax
@quick
@given(data=st.data(), cuts=cuts, thinks=st.booleans(), speaks=st.booleans(), known=st.booleans())
def test_written_calls_parse_back(version, syntax, data, cuts, thinks, speaks, known):
    calls = data.draw(calls_for(version, syntax))
    thought, (before, after) = version.thoughts[0], version.answer
    drafted = f"Maybe {write_calls(syntax, [('tide', {})])}?" if thinks else ""
    prose = "Let me [look] at {it} <now>." if speaks else ""
    text = f"{thought.open}\n{drafted}\n{thought.close}{version.next_section}" if thinks else ""
    text += f"{before}{prose}{after}{version.next_section}{syntax.lead}" if speaks else ""
    text += write_calls(syntax, calls) + version.closing

    format = version if known else any_version(version.name)
    parsed = parse(Expected(format, tools=tools_for(calls)), text, cuts=cuts)

    # By their JSON, since True == 1.
    assert json.dumps(parsed.values) == json.dumps(calls)
    assert (parsed.text, parsed.reasoning, parsed.reason) == (prose, drafted, "tool_calls")


@every_syntax
def test_a_reply_cut_anywhere_never_passes_for_whole(version, syntax):
    calls = [("tide", {"port": 'Br"est\n', "days": [2, None]}), ("tide_2", {"far": True})]
    expected, text = Expected(version, tools=tools_for(calls)), write_calls(syntax, calls)
    whole = parse(expected, text)
    for size in range(len(text)):
        parsed = parse_pieces(expected, [text[:size]], reason="length")
        assert parsed == parse_pieces(expected, text[:size], reason="length")
        assert parsed.reason == "length"
        # Only a call whose name is not complete is text.
        assert text[:size].endswith(parsed.text)
        assert "Br" not in parsed.text
        assert parsed.calls or parsed.text == text[:size]
        for (name, begun), (meant, arguments) in zip(parsed.calls, whole.calls, strict=False):
            assert name == meant
            if begun not in ("{}", arguments):
                with pytest.raises(json.JSONDecodeError):
                    json.loads(begun)
                assert arguments.startswith(begun) or syntax.body not in (Envelope(), Value())


@pytest.mark.parametrize(
    ("version", "syntax"), [one for one in SYNTAXES if isinstance(one.values[1].body, Tagged)]
)
@quick
@given(left_out=st.lists(st.booleans(), min_size=4, max_size=4), cuts=cuts)
def test_any_closing_tags_of_values_may_be_missing(version, syntax, left_out, cuts):
    calls = [("tide", {"port": "a < b", "days": [2], "far": 1}), ("tide_2", {"port": "Cork"})]
    end = "\n" * syntax.body.padded + syntax.body.end
    *pieces, last = write_calls(syntax, calls).split(end)
    text = "".join(piece + end * (not gone) for piece, gone in zip(pieces, left_out, strict=True))
    parsed = parse(Expected(version, tools=tools_for(calls)), text + last, cuts=cuts)
    assert (parsed.values, parsed.text) == (calls, "")


@pytest.mark.parametrize(
    ("version", "syntax"), [one for one in SYNTAXES if isinstance(one.values[1].body, Tagged)]
)
@pytest.mark.parametrize("gap", [" ", "\n"])
def test_a_value_may_hold_the_opening_tag_of_a_later_argument(version, syntax, gap):
    written = write_calls(syntax, [("tide", {"days": "¤"})])
    opener = next(piece for piece in syntax.body.key if piece != "\n")
    tag = written[written.index(opener) : written.index("¤")].strip()
    calls = [("tide", {"port": f"use{gap}{tag}{gap}here", "days": 1})] * 2
    parsed = parse(Expected(version, tools=tools_for(calls)), write_calls(syntax, calls))
    assert (parsed.values, parsed.text) == (calls, "")


@every_syntax
def test_a_long_string_streams(version, syntax):
    calls = [("tide", {"port": "word " * 200})]
    text = write_calls(syntax, calls)
    for tools in (tools_for(calls), ()):
        events = ReplyParser(0, Expected(version, tools=tools)).feed(text[: text.rindex("word")])
        streamed = "".join(e.text for e in events if isinstance(e, ToolCallArguments))
        assert streamed.count("word") == 199


@every_syntax
def test_a_call_to_a_tool_that_was_not_offered_is_text(version, syntax):
    text = write_calls(syntax, [("tides", {"port": "Brest"})])
    assert parse(Expected(version, tools=(Tool("tide"),)), text) == (text, (), "", "stop")
    assert parse(Expected(version, calls=False), text) == (text, (), "", "stop")
    assert parse(Expected(version), text).values == [("tides", {"port": "Brest"})]


def debris(format):
    """Markers, their halves and bits of calls, among characters that no markup holds."""
    written = [write_calls(syntax, [("tide", {"§": "¤"})]) for syntax in format.calls]
    halves = [text[: len(text) * part // 4] for text in written for part in (1, 2, 3)]
    halves += [marker[: len(marker) // 2] for marker in sorted(format.markers)]
    pieces = [*sorted(format.markers), *written, *halves, *AWKWARD, '"name": "tide"', ":", "¤", "§"]
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


@every_format
@settings(quick, max_examples=150)
@given(data=st.data(), cuts=cuts, offered=st.booleans(), reason=st.sampled_from(["stop", "length"]))
def test_any_text_parses_alike_however_split_and_loses_nothing(name, data, cuts, offered, reason):
    format = any_version(name)
    text = data.draw(debris(format))
    expected = Expected(format, tools=(Tool("tide"),) if offered else ())
    parsed = parse(expected, text, cuts=cuts, reason=reason)
    # The limit may cut a call off inside a key, which JSON has no way to keep.
    whole = parse(expected, text, cuts=cuts, reason="stop") if parsed.calls else parsed
    kept = whole.text + whole.reasoning + "".join(arguments for _, arguments in whole.calls)
    assert kept.count("¤") == text.count("¤")
    markup = {*format.framing, *(m for t in format.thoughts for m in (t.open, t.close))}
    if not parsed.calls and not any(marker in text for marker in markup):
        assert parsed.text == text


def lines_run(work):
    """A measure of time that doesn't vary."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


@every_format
def test_work_grows_in_step_with_the_text(name):
    format = any_version(name)
    syntax = format.calls[0]
    call = write_calls(syntax, [("tide", {"port": "¤"})])
    units = [call, call[: len(call) // 3], syntax.trigger, "\n", f'{syntax.trigger}{{"arguments":']
    inside = ("1", "[", "\\<", syntax.trigger, *markers_in(syntax.tail))
    texts = [lambda n, unit=unit: unit * n for unit in units]
    texts += [lambda n, unit=unit: call.replace("¤", unit * n) for unit in inside]
    for text in texts:
        small, large = (
            lines_run(lambda n=n, text=text: parse_pieces(Expected(format), text(n)))
            for n in (20, 80)
        )
        assert large < 4.5 * small, text(2)
