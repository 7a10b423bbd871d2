"""Gemma 4."""

from tokenrig.chat_format.tool_formats.syntax import Format, Name, Syntax, Thought, Value

_CALL = Syntax(("<|tool_call>", "call:", Name("{<")), Value("bare", '<|"|>'), ("<tool_call|>",))
_THOUGHT = Thought("<|channel>thought", "<channel|>", anywhere=True)

VERSIONS = (Format("gemma", (_CALL,), (_THOUGHT,), ends=("<|tool_response>",)),)
