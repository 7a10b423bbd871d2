"""gpt-oss. A reply is a row of sections, and the prompt has begun the first."""

from tokenrig.chat_format.tool_formats.syntax import Filler, Format, Name, Syntax, Thought, Value

_MESSAGE = "<|message|>"
_START = "<|start|>assistant"
_TYPE = r" ?(<\|constrain\|> ?)?[a-z]{0,8}"


def _call(before: str, rest: Filler, *, first: bool = False) -> Syntax:
    head = (f"{before}to=functions.", Name(" <"), rest, _MESSAGE)
    return Syntax((" ", *head) if first else head, Value(), between=(_START,), first=first)


_REST = Filler(_TYPE, " <|constrain|>json")
_CHANNEL = Filler(rf" ?<\|channel\|>(commentary|analysis){_TYPE}", "<|channel|>commentary json")
_CALLS = (
    _call("<|channel|>commentary ", _REST),
    _call("<|channel|>analysis ", _REST),
    _call("", _CHANNEL, first=True),
)
_VISIBLE = ("commentary", "final json", "final <|constrain|>json", "final<|constrain|>json")

VERSIONS = (
    Format(
        "harmony",
        _CALLS,
        (Thought(f"<|channel|>analysis{_MESSAGE}", "<|end|>", anywhere=True),),
        answer=(f"<|channel|>final{_MESSAGE}", ""),
        next_section=_START,
        aside=(f"<|channel|>commentary{_MESSAGE}", "<|end|>"),
        ends=("<|call|>", "<|return|>"),
        ignored=("<|end|>", *(f"<|channel|>{channel}{_MESSAGE}" for channel in _VISIBLE)),
        parallel=False,
    ),
)
