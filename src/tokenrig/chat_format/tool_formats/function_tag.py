"""Llama 3.1's form for custom tools, which Functionary 3.1 and cortex use too."""

from tokenrig.chat_format.tool_formats.syntax import Format, Name, Syntax, Value

_CALL = Syntax(("<function=", Name(">"), ">"), Value(), ("</function>",))

VERSIONS = (Format("function-tag", (_CALL,), ends=("<|eom_id|>",)),)
