"""The small Llama 3.2 models, Llama 4 and LFM2."""

from tokenrig.chat_format.tool_formats.syntax import Format, Name, Pattern, Syntax, Value


def _calls(before: Pattern = (), after: Pattern = ()) -> Syntax:
    return Syntax(
        (Name("("),), Value("python"), open=(*before, "["), between=(",", " "), close=("]", *after)
    )


_LLAMA = (
    _calls(),
    _calls(("<|python_start|>",), ("<|python_end|>",)),
    _calls(("<|python_tag|>",)),
)

VERSIONS = (
    Format("pythonic", _LLAMA),
    Format("pythonic", (_calls(("<|tool_call_start|>",), ("<|tool_call_end|>",)),)),
)
