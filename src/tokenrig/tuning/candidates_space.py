"""The candidates that are worth a trial, the likeliest winners first. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from tokenrig.config.settings import MAX_SLOTS
from tokenrig.tuning.findings import BITS, Candidate

_BATCHES = (2048, 128)
_CACHES = ("q8_0", "f16")


@dataclass(frozen=True)
class Space:
    present: Candidate
    # One candidate for each engine and format of weights. The likely ones are always tried.
    likely: tuple[Candidate, ...]
    others: tuple[Candidate, ...]
    users: int
    cores: int
    # Whether the workload gives speculation an honest trial.
    speculates: bool
    # False if the present engine is measured only for comparison.
    varies_present: bool = True


def neighbours(space: Space, centre: Candidate) -> Iterator[tuple[str, Candidate]]:
    """Each differs from `centre` in the one setting that is named."""
    for knob, value in _moves(space, centre):
        if getattr(centre, knob) not in (None, value):
            yield knob, replace(centre, **{knob: value})


def _moves(space: Space, centre: Candidate) -> Iterator[tuple[str, object]]:
    everyone = min(space.users, MAX_SLOTS)
    if centre.slots is not None and centre.slots < everyone:
        yield "slots", everyone
    if space.speculates:
        yield from (("speculation", on) for on in (True, False))
    yield from (("cache_type", kind) for kind in _CACHES)
    # Batches differ only when several prompts, or a prompt and replies, share them.
    if space.users > 1:
        yield from (("batch_tokens", size) for size in _BATCHES)
        yield "slots", everyone // 2
    for threads in (space.cores, space.cores - 1, space.cores // 2):
        if threads:
            yield "threads", threads
    if space.users == 1:
        yield from (("batch_tokens", size) for size in _BATCHES)


def is_coarse(candidate: Candidate) -> bool:
    return any(BITS.get(kind, 16) < 8 for kind in candidate.numerics[1:])
