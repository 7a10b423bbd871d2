"""Llama 3.1 to 3.3."""

from tokenrig.chat_format.tool_formats.syntax import Envelope, Format, Syntax

_CALLS = tuple(
    Syntax((), Envelope("parameters"), open=tag, between=(";", " "))
    for tag in ((), ("<|python_tag|>",))
)

VERSIONS = (Format("llama", _CALLS, ends=("<|eom_id|>",), parallel=False),)
