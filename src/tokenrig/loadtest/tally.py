"""Sums up the exchanges of a level, one at a time. It keeps numbers, never replies."""

from array import array
from collections import Counter
from itertools import pairwise

from tokenrig.loadtest.exchange import MS, SECOND, Exchange
from tokenrig.loadtest.measurement import Measurement, Yardstick, measure
from tokenrig.loadtest.reply import Failed, read_reply
from tokenrig.loadtest.result import Client, Counts, Distribution, Level, TokenSource

_LEAST_SURE_FIRST: tuple[TokenSource | None, ...] = (None, "chunks", "tokenizer", "usage")


class Tally:
    def __init__(self, yardstick: Yardstick) -> None:
        self.errors: Counter[str] = Counter()
        # The first failure of each cause.
        self.examples: dict[str, Failed] = {}
        self._yardstick = yardstick
        self._cancelled = 0
        self._span: tuple[int, int] | None = None
        self._ttft, self._first_answer, self._gaps = array("d"), array("d"), array("d")
        self._tpot, self._latency, self._connect = array("d"), array("d"), array("d")
        self._input: int | None = 0
        self._output: int | None = 0
        self._cached: int | None = None
        self._sources: set[TokenSource | None] = set()

    def add(self, exchange: Exchange) -> None:
        first, last = self._span or (exchange.started, exchange.ended)
        self._span = min(first, exchange.started), max(last, exchange.ended)
        if exchange.connect is not None:
            self._connect.append(exchange.connect / MS)
        reply = read_reply(exchange)
        if not isinstance(reply, Failed):
            self._add_success(measure(reply, self._yardstick))
        elif reply.cause == "cancelled":
            self._cancelled += 1
        else:
            self.errors[reply.cause] += 1
            self.examples.setdefault(reply.cause, reply)

    @property
    def counts(self) -> Counts:
        return Counts(len(self._latency), self.errors.total(), self._cancelled)

    def level(self, users: int, warmup: Counts, lag: Distribution | None, peak: int) -> Level:
        """`client.limited` is left false: that is judged from these figures."""
        ok = len(self._latency)
        duration = (self._span[1] - self._span[0]) / SECOND if self._span else None
        output = self._output
        chunks = len(self._ttft) + len(self._gaps)
        # Chunks have the same stamp only when they came in the same read.
        merged = self._gaps.count(0) / chunks if chunks else None
        return Level(
            concurrency=users,
            duration_s=duration,
            requests=self.counts,
            errors=dict(self.errors.most_common()),
            warmup_requests=warmup,
            input_tokens=self._input,
            output_tokens=output,
            cached_tokens=self._cached,
            chunks=chunks if self._yardstick.stream else None,
            token_source=next((s for s in _LEAST_SURE_FIRST if s in self._sources), None),
            requests_per_s=ok / duration if duration else None,
            output_tokens_per_s=output / duration if duration and output is not None else None,
            ttft_ms=Distribution.of(self._ttft),
            first_answer_ms=Distribution.of(self._first_answer),
            chunk_gap_ms=Distribution.of(self._gaps),
            tpot_ms=Distribution.of(self._tpot),
            latency_ms=Distribution.of(self._latency),
            connect_ms=Distribution.of(self._connect),
            client=Client(False, lag, merged, peak),
        )

    def _add_success(self, request: Measurement) -> None:
        self._latency.append(request.latency_ms)
        self._ttft.extend(request.chunks_ms[:1])
        self._gaps.extend(later - earlier for earlier, later in pairwise(request.chunks_ms))
        if request.first_answer_ms is not None:
            self._first_answer.append(request.first_answer_ms)
        if request.tpot_ms is not None:
            self._tpot.append(request.tpot_ms)
        self._input = _sum_if_known(self._input, request.input_tokens)
        self._output = _sum_if_known(self._output, request.output_tokens)
        # Some servers mention cached tokens only when there are some.
        if request.cached_tokens is not None:
            self._cached = (self._cached or 0) + request.cached_tokens
        self._sources.add(request.token_source)


def _sum_if_known(total: int | None, count: int | None) -> int | None:
    return None if total is None or count is None else total + count
