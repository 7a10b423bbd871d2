"""The `capacity` key of a result document. Its field names are public and must not change."""

from typing import Literal

import msgspec

By = Literal["concurrency", "rate"]
# Why a level failed. `quota` means that the endpoint didn't say whether it limits requests or
# tokens.
Cause = Literal["slo", "queue", "requests_quota", "tokens_quota", "quota", "tester"]


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """What the search made of the level with the same index."""

    load: int | float
    # None if the level is inconclusive: the run ended during it, or it was too short to test a
    # quota.
    passed: bool | None
    cause: Cause | None = None
    # The SLO that the level missed by the most.
    slo: str | None = None
    left_early: bool = False
    # The level passed only after leaving out each user's first request, since those are all sent at
    # once.
    burst_excused: bool = False
    # Whether no request overlapped another, so that less load would not help.
    alone: bool = False
    # The largest ratio of a measured time to its SLO's bound.
    used: float | None = None
    # The load at which the server or the quota would be full, estimated from this level.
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
    # The true capacity lies between the answer and this load.
    lowest_failed: int | float | None = None
    # Whether the answer passed twice in a row, and whether the search came to its end.
    confirmed: bool = False
    finished: bool = False
    # What kept the answer from being higher, and the SLO that was missed at the higher load.
    limit: Cause | Literal["max"] | None = None
    slo: str | None = None
    # The index of the answer's level, and its rates of successful requests and of their tokens,
    # both input and output.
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
        """The verdict on a level, or None if the tester was killed during that level."""
        return self.probes[level] if level < len(self.probes) else None
