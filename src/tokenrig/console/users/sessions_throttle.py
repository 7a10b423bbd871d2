"""Slows down whoever guesses passwords, without locking out the person who knows theirs.

Only a caller's own failures refuse that caller. Those of others can at most leave it fewer tries.
"""

import contextlib
import ipaddress
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tokenrig.core.errors import Overloaded, Unauthorized

# Each of the limits counts the failures in this time.
_WINDOW_S = 300
_MOST_FOR_ONE_NAME = 5
_MOST_FOR_ALL_NAMES = 30
# After this many for a name, from anywhere, each address has a single try at it. Otherwise a
# guesser would gain five tries with every address that it can use.
_MANY_GUESSES = 20
_MOST_KEPT = 20_000

_Key = tuple[str, ...]


class Attempt(NamedTuple):
    # The name and the hash of its password, so that a new password starts with no failures.
    account: str
    address: str
    # When this changes, every address starts with no failures. So a new password also lets its
    # owner in from an address that was refused for guessing at other names.
    passwords_digest: str = ""
    # The id of a browser that has signed in with this password before. It is counted by itself,
    # so a guesser who shares its address can't lock it out.
    browser: str | None = None


class Throttle:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock = clock, threading.Lock()
        # The times of attempts that failed or have not ended. The least recently tried is first.
        self._tries: dict[_Key, list[float]] = {}

    @contextlib.contextmanager
    def counting(self, attempt: Attempt) -> Iterator[None]:
        """The attempt has failed if the block raises `Unauthorized`.

        It counts from its start, or many guesses sent together would all be let through.
        """
        with self._lock:
            began = self._clock()
            keys = self._admit(attempt, began)
        failed = False
        try:
            yield
        except Unauthorized:
            failed = True
            raise
        finally:
            with self._lock:
                for key in keys:
                    if not failed and began in self._tries.get(key, ()):
                        self._tries[key].remove(began)

    def _admit(self, attempt: Attempt, now: float) -> list[_Key]:
        """Returns the keys under which it was counted."""
        keys: list[_Key]
        if attempt.browser is not None:
            keys = [("browser", attempt.account, attempt.browser)]
            free_at = self._free_at(keys[0], _MOST_FOR_ONE_NAME)
        else:
            network = _network(attempt.address)
            pair = ("pair", attempt.account, network)
            address = ("address", attempt.passwords_digest, network)
            account = ("account", attempt.account)
            keys = [pair, address, account]
            free_at = max(
                self._free_at(pair, _MOST_FOR_ONE_NAME),
                self._free_at(address, _MOST_FOR_ALL_NAMES),
                min(self._free_at(pair, 1), self._free_at(account, _MANY_GUESSES)),
            )
        if (wait := free_at - now) > 0:
            refusal = Overloaded(
                f"Too many attempts. Try again in {math.ceil(wait / 60)} min, or ask an admin to "
                "set a new password."
            )
            refusal.retry_after = wait
            raise refusal
        for key in keys:
            self._tries[key] = [*self._tries.pop(key, [])[-_MOST_FOR_ALL_NAMES:], now]
        while len(self._tries) > _MOST_KEPT:
            del self._tries[next(iter(self._tries))]
        return keys

    def _free_at(self, key: _Key, limit: int) -> float:
        """The time from which fewer than `limit` of its tries are within the window."""
        times = self._tries.get(key, [])
        return times[-limit] + _WINDOW_S if len(times) >= limit else -math.inf


def _network(address: str) -> str:
    """With IPv6, one caller has a whole /64."""
    with contextlib.suppress(ValueError):
        parsed = ipaddress.IPv6Address(address)
        return str(parsed.ipv4_mapped or int(parsed) >> 64)
    # A trusted proxy may pass on any text.
    return address[:64]
