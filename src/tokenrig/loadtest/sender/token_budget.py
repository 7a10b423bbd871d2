"""Keeps a run within `--max-total-tokens`."""

import math
import re

from tokenrig.loadtest.exchange import Exchange

# The estimate until the server has counted a prompt. English takes over 4 bytes a token, and
# Chinese 3.
_TOKENS_A_BYTE = 1 / 3
# Usage comes last, so only the end is searched. Parsing the whole reply would delay the sender.
_TAIL_BYTES = 4096
_COUNT = re.compile(rb'"(prompt|completion|total)_tokens"\s*:\s*(\d{1,15})')

_BLOCK_COUNT = re.compile(rb'"(input|output|cache_\w+_input)_tokens"\s*:\s*(\d{1,15})')
_FINAL = re.compile(rb'"stop_reason"\s*:\s*"|"total_tokens"')


class TokenBudget:
    """Charges each request the most that it may cost, then corrects that by the server's count."""

    def __init__(self, tokens: int) -> None:
        self.spent = 0
        self.ran_out = False
        self._tokens = tokens
        self._densest: float | None = None

    def charge(self, body: bytes, max_tokens: int | None) -> int | None:
        """Returns the tokens charged, or None if the request doesn't fit in the budget."""
        cost = math.ceil(len(body) * (self._densest or _TOKENS_A_BYTE)) + (max_tokens or 0)
        if self.spent + cost > self._tokens:
            self.ran_out = True
            return None
        self.spent += cost
        return cost

    def settle(
        self, charged: int, body: bytes, exchange: Exchange, *, refused: bool = False
    ) -> None:
        """Corrects a charge. Set `refused` for a refusal that came with status 200."""
        never_written = exchange.started == exchange.ended
        if refused or never_written or (exchange.status or 0) >= 300:
            self.spent -= charged
            return
        counts = {name: int(n) for name, n in _COUNT.findall(exchange.body[-_TAIL_BYTES:])}
        if b"prompt" not in counts:
            counts |= _in_other_words(exchange.body)
        if prompt := counts.get(b"prompt"):
            self._densest = max(self._densest or 0, prompt / len(body))
            used = max(prompt + counts.get(b"completion", 0), counts.get(b"total", 0))
            # The server may have generated more after a cut-off reply's last count, so nothing is
            # refunded.
            self.spent += max(used - charged, 0) if exchange.fault else used - charged


def _in_other_words(body: bytes) -> dict[bytes, int]:
    """Reads the token usage of the Responses and Messages APIs.

    The Messages API may count the prompt only in its first event.
    """
    tail = body[-_TAIL_BYTES:]
    if not _FINAL.search(tail):
        return {}
    found = _BLOCK_COUNT.findall(body[:_TAIL_BYTES]) + _BLOCK_COUNT.findall(tail)
    counts = {name: int(n) for name, n in found if int(n)}
    completion = counts.pop(b"output", 0)
    return {b"prompt": sum(counts.values()), b"completion": completion}
