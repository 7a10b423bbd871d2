"""What really happened, for `/stats`: the truth that a load tester's figures are compared with."""

import math

import numpy as np

# Bins are 0.05% wide, from a microsecond to more than a week.
_BINS_PER_E = 2000
_BINS = 28 * _BINS_PER_E


class Histogram:
    """Append seconds to `fresh`, which is cheap enough for every token, and `fold` now and then."""

    def __init__(self) -> None:
        self.fresh: list[float] = []
        self._bins = np.zeros(_BINS, np.int64)
        self._sum_ms = self._max_ms = 0.0

    def fold(self) -> None:
        if not self.fresh:
            return
        ms = np.array(self.fresh) * 1000
        self.fresh.clear()
        self._sum_ms += float(ms.sum())
        self._max_ms = max(self._max_ms, float(ms.max()))
        places = (np.log(np.maximum(ms * 1000, 1)) * _BINS_PER_E).astype(np.int64)
        np.add.at(self._bins, np.minimum(places, _BINS - 1), 1)

    def summary(self) -> dict[str, float | None]:
        self.fold()
        running = self._bins.cumsum()
        count = int(running[-1])
        if not count:
            return {"count": 0} | dict.fromkeys(("mean", "p50", "p99", "max"))

        def percentile(share: float) -> float:
            # The bin's upper edge, so that a token on time never looks early.
            edge = int(np.searchsorted(running, share * count)) + 1
            return min(math.exp(edge / _BINS_PER_E) / 1000, self._max_ms)

        times = {
            "mean": self._sum_ms / count,
            "p50": percentile(0.5),
            "p99": percentile(0.99),
            "max": self._max_ms,
        }
        return {"count": count} | {name: round(ms, 3) for name, ms in times.items()}


class Stats:
    def __init__(self) -> None:
        self.active_streams = 0
        self.reset()

    def reset(self) -> None:
        self.started = self.completed = self.aborted = self.refused = self.stalls = 0
        self.peak_streams = self.active_streams
        self.first_request: float | None = None
        self.last_content: float | None = None
        self.ttft, self.gap, self.late = Histogram(), Histogram(), Histogram()

    def begin(self, now: float, *, streamed: bool) -> None:
        self.started += 1
        self.first_request = self.first_request or now
        self.active_streams += streamed
        self.peak_streams = max(self.peak_streams, self.active_streams)

    def end(self, *, streamed: bool, completed: bool) -> None:
        self.active_streams -= streamed
        self.completed += completed
        self.aborted += not completed

    def fold(self) -> None:
        for histogram in (self.ttft, self.gap, self.late):
            histogram.fold()

    def document(self) -> dict[str, object]:
        late = self.late.summary()
        return {
            "requests_started": self.started,
            "requests_completed": self.completed,
            "requests_aborted": self.aborted,
            "requests_refused": self.refused,
            "content_chunks": late["count"],
            "active_streams": self.active_streams,
            "peak_streams": self.peak_streams,
            "write_stalls": self.stalls,
            "first_request_monotonic_s": self.first_request,
            "last_content_monotonic_s": self.last_content,
            "ttft_ms": self.ttft.summary(),
            "gap_ms": self.gap.summary(),
            "late_ms": late,
        }
