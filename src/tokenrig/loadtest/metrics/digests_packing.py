"""Samples as bytes. Changing a shape, other than by a field with a default, needs a new kind in
`loadtest/digests.py`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec
import numpy

from tokenrig.loadtest.metrics.distributions import Floats, Histogram
from tokenrig.loadtest.metrics.samples import Outcomes, Samples
from tokenrig.loadtest.metrics.samples_timeline import Timeline

_Columns = dict[str, bytes]
# Distinct microseconds, and how often each came.
_Counted = tuple[bytes, bytes]


class _Outcomes(msgspec.Struct, frozen=True):
    ok: int
    cancelled: int
    errors: dict[str, int]
    examples: dict[str, str]


class _Samples(msgspec.Struct, frozen=True):
    outcomes: _Outcomes
    warmup: _Outcomes
    finish_reasons: dict[str, int]
    token_sources: set[str | None]
    gaps: _Counted
    origin_s: float
    timeline: _Columns
    every: _Columns
    ok: _Columns
    cancelled: _Columns = {}
    other_models: dict[str, int] = {}


def pack_samples(samples: Samples) -> bytes:
    packed = _Samples(
        _pack_outcomes(samples.outcomes),
        _pack_outcomes(samples.warmup),
        dict(samples.finish_reasons),
        samples.token_sources,
        _pack_histogram(samples.gaps),
        samples.timeline.origin_s,
        _pack_columns(samples.timeline.series()),
        _pack_columns(samples.every),
        _pack_columns(samples.ok),
        _pack_columns(samples.cancelled),
        dict(samples.other_models),
    )
    return msgspec.msgpack.encode(packed)


def unpack_samples(content: bytes) -> Samples:
    packed, samples = msgspec.msgpack.decode(content, type=_Samples), Samples(())
    samples.outcomes, samples.warmup = map(_unpack_outcomes, (packed.outcomes, packed.warmup))
    samples.finish_reasons = Counter(packed.finish_reasons)
    samples.token_sources = packed.token_sources
    samples.gaps = _unpack_histogram(packed.gaps)
    samples.timeline = Timeline.of(packed.origin_s, _unpack_columns(packed.timeline))
    samples.every, samples.ok = _unpack_columns(packed.every), _unpack_columns(packed.ok)
    samples.cancelled |= _unpack_columns(packed.cancelled)
    samples.other_models = Counter(packed.other_models)
    return samples


def pack_histograms(histograms: Sequence[Histogram]) -> bytes:
    return msgspec.msgpack.encode(list(map(_pack_histogram, histograms)))


def unpack_histograms(content: bytes) -> list[Histogram]:
    return list(map(_unpack_histogram, msgspec.msgpack.decode(content, type=list[_Counted])))


def _pack_outcomes(outcomes: Outcomes) -> _Outcomes:
    return _Outcomes(outcomes.ok, outcomes.cancelled, dict(outcomes.errors), outcomes.examples)


def _unpack_outcomes(packed: _Outcomes) -> Outcomes:
    return Outcomes(packed.ok, packed.cancelled, Counter(packed.errors), packed.examples)


def _pack_histogram(histogram: Histogram) -> _Counted:
    values, counts = histogram.microseconds()
    return values.astype("<i8").tobytes(), counts.astype("<i8").tobytes()


def _unpack_histogram(packed: _Counted) -> Histogram:
    values, counts = (numpy.frombuffer(part, "<i8") for part in packed)
    return Histogram.of(values, counts)


def _pack_columns(columns: Mapping[str, Floats]) -> _Columns:
    return {name: values.astype("<f8").tobytes() for name, values in columns.items()}


def _unpack_columns(packed: _Columns) -> dict[str, Floats]:
    return {name: numpy.frombuffer(content, "<f8") for name, content in packed.items()}
