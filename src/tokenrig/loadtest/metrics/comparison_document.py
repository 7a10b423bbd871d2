"""The comparison document. Its names are a promise: add to them, and never rename one."""

from typing import Any, Literal

import msgspec

from tokenrig.core.textfile import json_text
from tokenrig.loadtest.metrics.definitions import BY_NAME, ERROR_SHARE, Metric

Judgement = Literal["better", "worse", "noise", "too_few_samples"]


class Change(msgspec.Struct, frozen=True, kw_only=True):
    # The name of a metric; and for a time, its percentile.
    figure: str
    statistic: str | None
    a: float
    b: float
    # B / A - 1, which is None from an A of zero. For the error share it is B - A.
    change: float | None
    # The change's interval. Both are None with too few samples, or if the verdict rests on one
    # run's requests having mostly failed. `high` is None when it has no end.
    low: float | None
    high: float | None
    verdict: Judgement

    @property
    def metric(self) -> Metric:
        return BY_NAME[self.figure]

    @property
    def title(self) -> str:
        metric = self.metric
        return f"{metric.label} {self.statistic} {metric.unit}" if self.statistic else metric.label

    def cells(self) -> tuple[str, str, str, str, str]:
        """A, B, the change, its interval and the verdict, as text for a table."""
        shares = self.metric is ERROR_SHARE
        unit = " pt" if shares else "%"
        a, b = (f"{_number(100 * x)}%" if shares else _number(x) for x in (self.a, self.b))
        change = "-" if self.change is None else _signed(self.change) + unit
        if self.low is None:
            interval = "-"
        elif self.high is None:
            interval = f"over {_signed(self.low)}{unit}"
        else:
            interval = f"{_signed(self.low)} to {_signed(self.high)}{unit}"
        return a, b, change, interval, self.verdict.replace("_", " ")


class LevelPair(msgspec.Struct, frozen=True, kw_only=True):
    label: str
    # Indexes into each run's `levels`.
    a_level: int
    b_level: int
    changes: list[Change]


class Difference(msgspec.Struct, frozen=True):
    setting: str
    a: Any
    b: Any


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    format: int = 1
    # The runs' ids. A is the baseline.
    a: str
    b: str
    levels: list[LevelPair]
    differences: list[Difference]
    notes: list[str]
    # Why --fail-on-regression fails. None without it.
    failures: list[str] | None = None

    def to_json(self) -> str:
        return json_text(self)


def _number(value: float) -> str:
    if 0 < value < 0.01:
        return f"{value:.2g}"
    return f"{value:.{0 if value >= 999.95 else 1 if value >= 9.995 else 2}f}"


def _signed(share: float) -> str:
    return f"{100 * share:+z.{0 if abs(share) >= 0.9995 else 1}f}"
