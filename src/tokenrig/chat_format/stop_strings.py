"""Ends a text at the first stop string, however the text is split."""

from collections.abc import Sequence


class StopStrings:
    """The winner is the stop string that is complete first; of those, the one that began first."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        text = self._held + text
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.matched = min(found)
            self._held = ""
            return text[:start]
        start = min(_unfinished_from(text, stop) for stop in self._stops)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished_from(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
