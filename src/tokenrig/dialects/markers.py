"""Keeps special tokens that were typed into a message apart from those a template writes.

A typed one gets a lone surrogate after its first character before the template sees it. No valid
text holds a surrogate, so the mark can't be forged, and it comes out again before tokenizing.
"""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any

MARK = "\udfff"
_ESCAPED_MARK = r"\udfff"


class Markers:
    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
        self.texts = longest_first
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def defuse(self, value: Any) -> Any:
        """Marks every marker, overlapping ones too, in a string or any JSON value."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.defuse, value))
        if isinstance(value, dict):
            return {self.defuse(key): self.defuse(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        pieces, done = [], 0
        while found := self._pattern.search(value, done):
            pieces.append(value[done : found.start() + 1])
            done = found.start() + 1
        return MARK.join([*pieces, value[done:]])

    def split(self, rendered: str) -> list[str]:
        """Plain text at even indexes, with the marks gone; the template's markers at odd ones."""
        return [part.replace(MARK, "") for part in self._pattern.split(rendered)]

    def unescaped(self, rendered: str) -> str:
        """Restores marks that a template escaped, by printing a list or writing JSON in ASCII."""
        return self._escaped.sub(MARK, rendered) if _ESCAPED_MARK in rendered else rendered

    @functools.cached_property
    def _escaped(self) -> re.Pattern[str]:
        rests = {rest for text in self.texts for rest in (text[1:], json.dumps(text[1:])[1:-1])}
        ahead = "|".join(map(re.escape, rests)) or "(?!)"
        return re.compile(f"{re.escape(_ESCAPED_MARK)}(?={ahead})")
