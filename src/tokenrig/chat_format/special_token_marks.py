"""Keeps special tokens that were typed into a message apart from those a template writes.

A typed one gets a lone surrogate after its first character before the template sees it. No valid
text holds a surrogate, so the mark can't be forged, and it comes out again before tokenizing.
"""

import functools
import itertools
import json
import os.path
import re
from collections.abc import Collection, Iterable
from typing import Any

MARK = "\udfff"
_ESCAPED_MARK = r"\udfff"
_WORD = re.compile(r"\w+")
_TAG = re.compile(r"\W+\w.*[>\]]")


class Markers:
    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
        self.texts = longest_first
        self._pattern = re.compile(f"({_any_of(longest_first)})")

    def escape(self, value: Any) -> Any:
        """Marks every marker, overlapping ones too, in a string or any JSON value."""
        if isinstance(value, list | tuple):
            return type(value)(map(self.escape, value))
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return self._marked(value) if isinstance(value, str) else value

    def _marked(self, value: str) -> str:
        pieces, done = [], 0
        while found := self._pattern.search(value, done):
            pieces.append(value[done : found.start() + 1])
            done = found.start() + 1
        return MARK.join([*pieces, value[done:]])

    def split(self, rendered: str) -> list[str]:
        """Plain text at even indexes, with the marks gone; the template's markers at odd ones."""
        return [part.replace(MARK, "") for part in self._pattern.split(rendered)]

    def found_in(self, rendered: str) -> list[str]:
        """The markers that will become tokens, in order."""
        return self._pattern.findall(rendered)

    def unescaped(self, rendered: str) -> str:
        """Restores marks that a template escaped, by printing a list or writing JSON in ASCII."""
        return self._escaped.sub(MARK, rendered) if _ESCAPED_MARK in rendered else rendered

    @functools.cached_property
    def _escaped(self) -> re.Pattern[str]:
        rests = {rest for text in self.texts for rest in (text[1:], json.dumps(text[1:])[1:-1])}
        return re.compile(f"{re.escape(_ESCAPED_MARK)}(?={_any_of(rests)})")


class PartialMarkers(Markers):
    """Also marks what a template could make into a marker by deleting, changing or joining text.

    That is each bracket with which a marker begins, and each text that lacks only its brackets to
    be one. The `sought` strings are left whole, so that the template still finds them.
    """

    def __init__(self, texts: Iterable[str], sought: Collection[str]) -> None:
        super().__init__(texts)
        self._sought = sought
        tags = (text.strip() for text in sought if _TAG.fullmatch(text.strip()))
        whole = [tag for tag in tags if not any(text.startswith(tag) for text in self.texts)]
        brackets = {text[0] for text in self.texts if not (text[0].isalnum() or text[0].isspace())}
        self._bracket = re.compile(f"(?={_any_of(brackets)})(?!{_any_of(whole)}).(?!{MARK})")
        # By its first word, what is left of each marker without one or more of its opening signs.
        self._rests: dict[str, list[str]] = {}
        for text in self.texts:
            if word := _WORD.search(text):
                rests = (text[start:] for start in range(1, word.start() + 1))
                self._rests.setdefault(word[0], []).extend(rests)

    def unescaped(self, rendered: str) -> str:
        return rendered.replace(_ESCAPED_MARK, MARK)

    def _marked(self, value: str) -> str:
        text = value.strip()
        marked = self._bracket.sub(rf"\g<0>{MARK}", super()._marked(value))
        if (word := _WORD.search(text)) is None or text in self._sought:
            return marked
        rests = self._rests.get(word[0], ())
        if any(text.startswith(rest) or rest.startswith(text) for rest in rests):
            return _WORD.sub(rf"{MARK}\g<0>", marked, count=1)
        return marked


def _any_of(texts: Iterable[str]) -> str:
    """Matches the longest. Texts that begin alike share a branch, so that a vocabulary's thousand
    reserved tokens are not each tried at every bracket, with the GIL held."""
    branches = []
    for _, alike in itertools.groupby(sorted(set(texts), reverse=True), lambda text: text[:1]):
        group = list(alike)
        shared = os.path.commonprefix(group)  # noqa: RUF071 (these are not paths)
        rests = (text[len(shared) :] for text in group)
        branches.append(re.escape(shared) + (f"(?:{_any_of(rests)})" if len(group) > 1 else ""))
    return "|".join(branches) if branches else "(?!)"
