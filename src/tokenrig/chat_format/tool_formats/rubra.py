"""Rubra's fine-tunes."""

from tokenrig.chat_format.tool_formats.syntax import Envelope, Format, Syntax

VERSIONS = (Format("rubra", (Syntax(("starttoolcall",), Envelope(), ("endtoolcall",)),)),)
