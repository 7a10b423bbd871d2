"""Parses service-level objectives (SLOs), such as 'ttft_p95<500ms'."""

import re
from collections.abc import Iterable

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import suggest
from tokenrig.loadtest.metrics.definitions import SLO_TIMES
from tokenrig.loadtest.result import STATISTICS

ERRORS = "errors"

_DEFAULT_ERROR_SLO = "errors<1%"
_PATTERN = re.compile(r"([a-z0-9_.]+)(<=?)(\d+(?:\.\d*)?|\.\d+)(ms|s|m|%)?")
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000}
_EXAMPLES = "Write it as 'ttft_p95<500ms' or 'errors<1%', in quotes."


class Slo(msgspec.Struct, frozen=True):
    text: str
    # `ERRORS`, or a key of `SLO_TIMES`.
    metric: str
    statistic: str | None
    # In milliseconds, or in percent for errors.
    bound: float
    or_equal: bool


def read_slos(texts: Iterable[str]) -> list[Slo]:
    """Adds a bound on errors if there is none. Otherwise a server that fails fast would pass."""
    slos = [_read(text) for text in texts]
    if slos and not any(slo.metric == ERRORS for slo in slos):
        slos.append(_read(_DEFAULT_ERROR_SLO))
    return slos


def _read(typed: str) -> Slo:
    text = "".join(typed.lower().split())
    match = _PATTERN.fullmatch(text)
    if match is None:
        raise InvalidInput(f"--slo '{typed}' cannot be read. {_EXAMPLES}")
    name, sign, number, unit = match.groups()
    or_equal = sign == "<="
    if unit not in (("%",) if name == ERRORS else _MILLISECONDS):
        raise InvalidInput(f"--slo '{typed}' needs a unit: ms or s, or % for errors. {_EXAMPLES}")
    if not float(number) and not or_equal:
        raise InvalidInput(f"--slo '{typed}' can never be met. Use <= to allow zero.")
    if name == ERRORS:
        return Slo(text, ERRORS, None, float(number), or_equal)
    metric, _, statistic = name.replace("_ms_", "_").replace("p99.9", "p999").rpartition("_")
    if name in SLO_TIMES:
        raise InvalidInput(f"--slo '{typed}' needs a statistic, as in {name}_p95.")
    for word, known in ((metric or name, tuple(SLO_TIMES)), (statistic, STATISTICS)):
        if word not in known:
            raise InvalidInput(f"--slo '{typed}' has an unknown '{word}'. {suggest(word, known)}")
    return Slo(text, metric, statistic, float(number) * _MILLISECONDS[unit], or_equal)
