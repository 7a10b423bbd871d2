"""Slows down the guessing of passwords."""

import contextlib
import ipaddress
import math
import threading
import time
from collections.abc import Callable, Iterator

from tokenrig.core.errors import Overloaded, Unauthorized

_WINDOW_S = 300
_MOST_FOR_A_NAME = 5
_MOST_FOR_A_PEER = 30
_MOST_KEPT = 20_000


class Throttle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        # The times of attempts that failed or have not ended. The least recently tried is first.
        self._tries: dict[tuple[str, str], list[float]] = {}

    @contextlib.contextmanager
    def attempt(self, name: str, peer: str) -> Iterator[None]:
        """It has failed if the block raises `Unauthorized`.

        It counts from its start, or many guesses sent together would all be let through.
        """
        limits = {("name", name): _MOST_FOR_A_NAME, ("peer", _network(peer)): _MOST_FOR_A_PEER}
        began, failed = self._admit(limits), False
        try:
            yield
        except Unauthorized:
            failed = True
            raise
        finally:
            with self._lock:
                for key in limits:
                    if not failed and began in self._tries.get(key, ()):
                        self._tries[key].remove(began)

    def _admit(self, limits: dict[tuple[str, str], int]) -> float:
        with self._lock:
            now = self._clock()
            recent = {k: [t for t in self._tries.get(k, ()) if t > now - _WINDOW_S] for k in limits}
            if oldest := [times[0] for key, times in recent.items() if len(times) >= limits[key]]:
                wait = max(oldest) + _WINDOW_S - now
                refusal = Overloaded(f"Too many attempts. Try again in {math.ceil(wait / 60)} min.")
                refusal.retry_after = wait
                raise refusal
            for key, times in recent.items():
                self._tries.pop(key, None)
                self._tries[key] = [*times, now]
            while len(self._tries) > _MOST_KEPT:
                del self._tries[next(iter(self._tries))]
            return now


def _network(peer: str) -> str:
    """With IPv6, one caller has a whole /64."""
    with contextlib.suppress(ValueError):
        address = ipaddress.IPv6Address(peer)
        return str(address.ipv4_mapped or int(address) >> 64)
    return peer
