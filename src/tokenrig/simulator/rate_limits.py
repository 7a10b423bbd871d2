"""Requests and tokens per minute, charged on arrival, over a window that slides."""

import math
from collections import deque
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from tokenrig.core.errors import Overloaded

WINDOW_S = 60


class Verdict(NamedTuple):
    headers: dict[str, str]
    refusal: Overloaded | None


class _SlidingWindow:
    def __init__(self, unit: str, limit: int) -> None:
        self.unit, self.limit, self.left = unit, limit, limit
        # When each charge lapses, and its size.
        self._charges: deque[tuple[float, int]] = deque()

    def wait_s(self, cost: int, now: float) -> float:
        """Until there is room for `cost`."""
        while self._charges and self._charges[0][0] <= now:
            self.left += self._charges.popleft()[1]
        if cost > self.limit:
            return WINDOW_S
        available, when = self.left, now
        for lapse, size in self._charges:
            if available >= cost:
                break
            available, when = available + size, lapse
        return when - now

    def take(self, cost: int, now: float) -> None:
        self.left -= cost
        self._charges.append((now + WINDOW_S, cost))

    def headers(self, now: float, *, anthropic: bool) -> dict[str, str]:
        full_in = self._charges[-1][0] - now if self._charges else 0
        if anthropic:
            # In whole seconds, and never early.
            full_at = datetime.now(UTC) + timedelta(seconds=full_in + 1)
            return {
                f"anthropic-ratelimit-{self.unit}-limit": str(self.limit),
                f"anthropic-ratelimit-{self.unit}-remaining": str(self.left),
                f"anthropic-ratelimit-{self.unit}-reset": f"{full_at:%Y-%m-%dT%H:%M:%SZ}",
            }
        return {
            f"x-ratelimit-limit-{self.unit}": str(self.limit),
            f"x-ratelimit-remaining-{self.unit}": str(self.left),
            f"x-ratelimit-reset-{self.unit}": f"{round(full_in, 3):g}s",
        }


class Quota:
    def __init__(self, rpm: int | None, tpm: int | None) -> None:
        limits = {"requests": rpm, "tokens": tpm}
        self._windows = [_SlidingWindow(unit, limit) for unit, limit in limits.items() if limit]

    def charge(self, tokens: int, now: float, *, anthropic: bool = False) -> Verdict:
        """A refused request costs nothing."""
        costs = {"requests": 1, "tokens": tokens}
        waits = {each: each.wait_s(costs[each.unit], now) for each in self._windows}
        headers: dict[str, str] = {}
        refusal = None
        if wait := max(waits.values(), default=0):
            spent = max(waits, key=waits.__getitem__)
            refusal = _refusal(spent, costs[spent.unit], wait)
            headers["retry-after"] = str(math.ceil(wait))
            headers["retry-after-ms"] = str(math.ceil(wait * 1000))
        for each in self._windows:
            if refusal is None:
                each.take(costs[each.unit], now)
            headers |= each.headers(now, anthropic=anthropic)
        return Verdict(headers, refusal)


def _refusal(spent: _SlidingWindow, cost: int, wait: float) -> Overloaded:
    quota = f"quota of {spent.limit} {spent.unit} per minute"
    if cost > spent.limit:
        return Overloaded(
            f"The prompt and max_tokens come to {cost} tokens, more than the whole {quota}. "
            "Ask for less, or raise --tpm."
        )
    return Overloaded(f"The {quota} is used up. Try again in {math.ceil(wait)} s.")
