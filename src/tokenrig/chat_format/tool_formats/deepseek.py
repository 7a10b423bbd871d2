"""DeepSeek V3.1; V3 and R1; V3.2; V4; V4.1. The bars are U+FF5C, and the low blocks U+2581."""

from tokenrig.chat_format.tool_formats.syntax import (
    Format,
    Key,
    Kind,
    Name,
    Pattern,
    Syntax,
    Tagged,
    Value,
)

_SEPARATOR = "<｜tool▁sep｜>"


def _json(head: Pattern, tail: Pattern, between: Pattern) -> Syntax:
    return Syntax(
        ("<｜tool▁call▁begin｜>", *head),
        Value(),
        (*tail, "<｜tool▁call▁end｜>"),
        open=("<｜tool▁calls▁begin｜>",),
        between=between,
        close=("<｜tool▁calls▁end｜>",),
    )


def _dsml(outer: str, space: str = "") -> Syntax:
    opens, closes = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    key = ("\n", f'{opens}parameter name="', Key(), '" string="', Kind("true", "false"), '">')
    return Syntax(
        (f'{opens}invoke name="', Name('"'), '">'),
        Tagged(key, f"{closes}parameter>"),
        ("\n", f"{closes}invoke>"),
        open=(f"{opens}{outer}>", "\n"),
        between=("\n",),
        close=("\n", f"{closes}{outer}>"),
        lead="\n\n",
    )


_CALLS = (
    _json((Name("<"), _SEPARATOR), (), ()),
    _json((f"function{_SEPARATOR}", Name("\n`"), "\n", "```json", "\n"), ("\n", "```"), ("\n",)),
    _dsml("function_calls"),
    _dsml("tool_calls"),
    _dsml("calls", " "),
)

VERSIONS = tuple(Format("deepseek", (call,)) for call in _CALLS)
