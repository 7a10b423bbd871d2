"""Hermes, Qwen2.5 and Qwen3. Also the default for a model with no format of its own."""

from tokenrig.chat_format.tool_formats.syntax import Envelope, Format, Syntax

_CALL = Syntax(
    ("<tool_call>", "\n"), Envelope(), ("\n", "</tool_call>"), between=("\n",), lead="\n"
)

VERSIONS = (Format("hermes", (_CALL,)),)
