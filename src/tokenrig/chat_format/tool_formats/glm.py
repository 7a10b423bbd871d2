"""GLM 4.5 and later. From 4.7 on, the gaps are empty."""

from tokenrig.chat_format.tool_formats.syntax import Format, Key, Name, Syntax, Tagged

_ARGUMENTS = Tagged(("\n", "<arg_key>", Key(), "</arg_key>", "\n", "<arg_value>"), "</arg_value>")
_CALL = Syntax(
    ("<tool_call>", Name("\n<")), _ARGUMENTS, ("\n", "</tool_call>"), between=("\n",), lead="\n"
)

VERSIONS = (Format("glm", (_CALL,), ends=("<|observation|>",)),)
