"""The end of what a program has printed, fit to be logged."""

import logging
import re
import time
from collections import deque

from tokenrig.protocol.secrets import Secrets

log = logging.getLogger("tokenrig")

_KEPT, _SHOWN, _CAUSES = 500, 10, 3
# An older error is some request's own, and no cause of the end.
_RECENT_S = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CAUSE = re.compile(r"\b\w*(Error|Exception): .*|GGML_ASSERT.*")


class LastLines:
    def __init__(self, model: str, secrets: Secrets) -> None:
        self._model = model
        self._secrets = secrets
        self._lines: deque[tuple[float, str]] = deque(maxlen=_KEPT)

    def add(self, raw: str) -> None:
        line = self._secrets.quote(_COLOUR.sub("", raw))
        if line and not (self._lines and self._lines[-1][1] == line):
            self._lines.append((time.monotonic(), line))
            log.debug("%s: %s", self._model, line)

    def report(self, what: str) -> None:
        """vLLM ends with a long traceback that says "see above", so earlier errors come first."""
        lines = list(self._lines.copy())
        if not lines:
            log.error("%s It printed nothing.", what)
            return
        last = [line for _, line in lines[-_SHOWN:]]
        earlier = (line for when, line in lines[:-_SHOWN] if when > lines[-1][0] - _RECENT_S)
        found = dict.fromkeys(cause[0] for line in earlier if (cause := _CAUSE.search(line)))
        causes = [cause for cause in found if not any(cause in line for line in last)][-_CAUSES:]
        log.error("%s Its last lines:", what)
        # The log would escape the newlines in a single record.
        for line in [*causes, "...", *last] if causes else last:
            log.error("  | %s", line)
