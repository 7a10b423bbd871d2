"""Mistral: since Small 3.2, and before."""

from tokenrig.chat_format.tool_formats.syntax import (
    THINK,
    Envelope,
    Filler,
    Format,
    Name,
    Syntax,
    Thought,
    Value,
)

_ID = Filler(r"(\[CALL_ID\][A-Za-z0-9_-]{1,32})?")
_NEW = Syntax(("[TOOL_CALLS]", Name("[{"), _ID, "[ARGS]"), Value())
_OLD = Syntax((), Envelope(), open=("[TOOL_CALLS]", "["), between=(",", " "), close=("]",))
_THOUGHTS = (Thought("[THINK]", "[/THINK]"), THINK)

VERSIONS = tuple(Format("mistral", (call,), _THOUGHTS, short_ids=True) for call in (_NEW, _OLD))
