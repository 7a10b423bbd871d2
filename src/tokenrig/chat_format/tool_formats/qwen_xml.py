"""Qwen3-Coder, and Qwen3.5 and later."""

from tokenrig.chat_format.tool_formats.syntax import Format, Key, Name, Syntax, Tagged

_FUNCTION = ("<function=", Name(">"), ">")
_ARGUMENTS = Tagged(("\n", "<parameter=", Key(), ">"), "</parameter>", padded=True)
_TAIL = ("\n", "</function>", "\n", "</tool_call>")
_CALLS = (
    Syntax(("<tool_call>", "\n", *_FUNCTION), _ARGUMENTS, _TAIL, between=("\n",), lead="\n\n"),
    # Qwen3-Coder often leaves the first marker out after text.
    Syntax(_FUNCTION, _ARGUMENTS, _TAIL, lead="\n\n"),
)

VERSIONS = (Format("qwen-xml", _CALLS),)
