"""Rubra's fine-tunes."""

from tokenrig.dialects.formats.syntax import Envelope, Format, Syntax

VERSIONS = (Format("rubra", (Syntax(("starttoolcall",), Envelope(), ("endtoolcall",)),)),)
