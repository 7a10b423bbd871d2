"""Text from models and servers must not be able to command the terminal."""

import re

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Shows control characters as escapes. Tabs and line feeds stay; carriage returns go."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))
