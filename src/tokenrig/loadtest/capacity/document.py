"""The `capacity` key of a result document. Its names are a promise, as the result's are."""

from typing import Literal

import msgspec

By = Literal["concurrency", "rate"]
# Why a level failed. `quota` is one that the endpoint didn't say the unit of.
Cause = Literal["slo", "queue", "requests_quota", "tokens_quota", "quota", "tester"]


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """What the search made of the level with the same index."""

    load: int | float
    # None if it shows neither: the run ended in it, or it was too short for a quota.
    passed: bool | None
    cause: Cause | None = None
    # The SLO that it missed by the most.
    slo: str | None = None
    left_early: bool = False
    # It passed only without each user's first request, which all come at once.
    burst_excused: bool = False
    # Whether no request overlapped another, so that less load would not help.
    alone: bool = False
    # The largest share of an SLO's bound on a time that it used.
    used: float | None = None
    # The load at which its figures suggest that the server or the quota is full.
    knee: float | None = None


class Quota(msgspec.Struct, frozen=True):
    """Per minute, as the endpoint's headers state it. Both are None if only 429s showed it."""

    requests: int | None = None
    tokens: int | None = None


class Capacity(msgspec.Struct, frozen=True, kw_only=True):
    # The answer is in one of these. Both are None if no load passed.
    concurrency: int | None = None
    rate: float | None = None
    by: By
    max: int | float
    # The true capacity lies from the answer up to this.
    lowest_failed: int | float | None = None
    # Whether the answer passed twice in a row, and whether the search came to its end.
    confirmed: bool = False
    finished: bool = False
    # What kept the answer from being higher, and the SLO that gave way there.
    limit: Cause | Literal["max"] | None = None
    slo: str | None = None
    # The index of the answer's level, and what succeeded in it. Tokens are those in and out.
    level: int | None = None
    requests_per_min: float | None = None
    tokens_per_min: float | None = None
    quota: Quota | None = None
    summary: str = "No level has ended."
    probes: list[Probe] = []

    @property
    def load(self) -> float | None:
        return self.concurrency or self.rate

    def probe(self, level: int) -> Probe | None:
        """None for the level in which the tester was killed."""
        return self.probes[level] if level < len(self.probes) else None
