"""Kimi K2 and K3."""

from tokenrig.chat_format.tool_formats.syntax import (
    Filler,
    Format,
    Key,
    Kind,
    Name,
    Syntax,
    Tagged,
    Thought,
    Value,
)

_SEP = "<|sep|>"


def _opens(tag: str) -> str:
    return f"<|open|>{tag}{_SEP}"


def _closes(tag: str) -> str:
    return f"<|close|>{tag}{_SEP}"


_K2 = Syntax(
    (
        "<|tool_call_begin|>",
        "functions.",
        Name(":"),
        Filler(":[0-9]{1,6}", ":{index}"),
        "<|tool_call_argument_begin|>",
    ),
    Value(),
    ("<|tool_call_end|>",),
    open=("<|tool_calls_section_begin|>",),
    close=("<|tool_calls_section_end|>",),
    id="functions.{name}{filler}",
)
_K3 = Syntax(
    (
        '<|open|>call tool="',
        Name('"'),
        Filler('"( index="[0-9]{1,6}")?', '" index="{number}"'),
        _SEP,
    ),
    Tagged(
        ('<|open|>argument key="', Key(escaped=True), '" type="', Kind("string"), f'"{_SEP}'),
        _closes("argument"),
        whole=(_opens('json type="object"'), _closes("json")),
    ),
    (_closes("call"),),
    open=(_opens("tools"),),
    close=(_closes("tools"),),
)

VERSIONS = (
    Format("kimi", (_K2,)),
    Format(
        "kimi",
        (_K3,),
        (Thought(_opens("think"), _closes("think"), anywhere=True),),
        answer=(_opens("response"), _closes("response")),
        closing=_closes("message"),
        ends=("<|end_of_msg|>",),
    ),
)
