"""From one exchange to its record."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from operator import attrgetter, sub
from typing import Any

import msgspec

from tokenrig.loadtest.exchange import MS, SECOND, Exchange, Sent
from tokenrig.loadtest.model_names import declared_fallback, is_same_model
from tokenrig.loadtest.recording.measurement_tpot import tpot_ms
from tokenrig.loadtest.recording.reply_reader import Reply, call_text
from tokenrig.loadtest.result import Settings, TokenSource
from tokenrig.protocol.secrets import one_line
from tokenrig.store.records import OK, Chunks, Record, Transcript

_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
_CREDENTIALS = (b"set-cookie", b"authorization", b"api-key", b"x-api-key")
_CALLS = attrgetter("tool_calls")
_ERROR_BODY_BYTES = 2**16
_STREAM_END_BYTES = 2**12


class _Asked(msgspec.Struct):
    model: str | None = None


class Yardstick:
    def __init__(self, settings: Settings, count_tokens: Callable[[str], int] | None) -> None:
        self._stream, self._model = settings.stream, settings.model
        self._endpoint = settings.endpoint
        self._embeddings = settings.endpoint == "embeddings"
        self._count = count_tokens
        # Most chunks are one common token.
        self._count_piece = count_tokens and functools.lru_cache(2**14)(count_tokens)

    def measure(self, sent: Sent) -> Record:
        exchange, started = sent.exchange, sent.exchange.started
        reply = Reply(exchange, self._endpoint)
        failure = reply.failure or declared_fallback(exchange, reply.model)
        usage, timings = reply.usage, reply.timings
        chunks = _chunks(reply, started, self._other_model(reply.model, sent.body))
        pieces = chunks.pieces()
        tokens, source = self._output_tokens(reply, pieces)
        self._count_each(reply, chunks, tokens if source == "usage" else None)
        timed = self._stream and reply.streamed
        times = reply.times if timed else []
        answers = (t for t, c in zip(times, reply.chunks, strict=False) if c.text or call_text(c))

        def since_start(time: int | None) -> float | None:
            return None if time is None else (time - started) / MS

        return Record(
            level=sent.level,
            warmup=sent.warmup,
            number=sent.number,
            user=sent.user,
            turn=sent.turn,
            outcome=failure.cause if failure else OK,
            detail=one_line(failure.detail) if failure else None,
            http_status=exchange.status,
            request_id=one_line(next(filter(None, map(exchange.header, _REQUEST_IDS)), "")) or None,
            finish_reason=reply.finish_reason and one_line(reply.finish_reason),
            start_s=(started - sent.origin) / SECOND,
            start_delay_ms=None if sent.due is None else (started - sent.due) / MS,
            wait_ms=(started - sent.asked) / MS,
            connect_ms=None if exchange.connect is None else exchange.connect / MS,
            first_byte_ms=since_start(exchange.first_read),
            ttft_ms=since_start(times[0] if times else None),
            first_answer_ms=since_start(next(answers, None)),
            elapsed_ms=(reply.ended - started) / MS,
            tpot_ms=self._tpot_ms(reply, chunks, tokens) if timed and not failure else None,
            longest_gap_ms=max(map(sub, times[1:], times)) / MS if len(times) > 1 else None,
            queue_ms=timings.queue_ms if timings else None,
            prefill_ms=timings.prefill_ms if timings else None,
            input_tokens=usage.input_tokens or self._input_tokens(sent.body),
            output_tokens=tokens,
            cached_tokens=usage.cached_tokens,
            reasoning_tokens=usage.reasoning_tokens,
            max_tokens=sent.max_tokens,
            token_source=source,
            characters=sum(map(len, pieces)),
            chunk_count=len(times) if timed else None,
            chunks=chunks,
            transcript=Transcript(
                sent.body, _headers(exchange), _error_body(reply, exchange) if failure else None
            ),
        )

    def _count_each(self, reply: Reply, chunks: Chunks, reported: int | None) -> None:
        if self._count_piece and reply.streamed:
            chunks.tokens.extend(map(self._count_piece, chunks.pieces()))
        elif reported == len(chunks.texts):
            chunks.tokens.extend([1] * len(chunks.texts))

    def _tpot_ms(self, reply: Reply, chunks: Chunks, tokens: int | None) -> float | None:
        """Choices are made side by side, so each is timed alone. Longer ones weigh more."""
        choices = reply.choices()
        if choices == [reply]:
            return tpot_ms(reply, chunks, tokens)
        total_ms = total_tokens = 0.0
        for choice in choices:
            own = _chunks(choice, 0, None)
            count, source = self._output_tokens(choice, own.pieces())
            self._count_each(choice, own, count if source == "usage" else None)
            if count and (pace := tpot_ms(choice, own, count)):
                total_ms, total_tokens = total_ms + pace * count, total_tokens + count
        return total_ms / total_tokens if total_tokens else None

    def _other_model(self, named: str | None, body: bytes) -> str | None:
        if named is None or named == self._model:
            return None
        asked = self._model
        # --extra or a dataset's row may have asked for another. A hidden key can break the JSON.
        with contextlib.suppress(msgspec.DecodeError):
            asked = msgspec.json.decode(body, type=_Asked).model or asked
        named = one_line(named)
        return None if asked is None or is_same_model(one_line(asked), named) else named

    def _output_tokens(
        self, reply: Reply, pieces: list[str]
    ) -> tuple[int | None, TokenSource | None]:
        if self._embeddings:
            counted: TokenSource | None = "tokenizer" if self._count else None
            return None, "usage" if reply.usage.input_tokens else counted
        reported = reply.usage.output_tokens
        # Some servers fill in a usage of zeros, whatever they generated.
        if reported or (reported == 0 and not pieces):
            return reported, "usage"
        if reply.failure and not pieces:
            return None, None
        if self._count:
            return self._count("".join(pieces)), "tokenizer"
        return (len(pieces), "chunks") if reply.streamed else (None, None)

    def _input_tokens(self, body: bytes) -> int | None:
        if self._count is None:
            return None
        try:
            fields = msgspec.json.decode(body)
        except msgspec.DecodeError:
            # A hidden key can fall on an escape.
            return None
        prompt = fields.get("messages") or fields.get("prompt") or fields.get("input")
        prompt = [fields.get("system"), fields.get("instructions"), prompt]
        return sum(1 if isinstance(part, int) else self._count(part) for part in _parts(prompt))


def _chunks(reply: Reply, started: int, other_model: str | None) -> Chunks:
    chunks = reply.chunks
    reasonings = [chunk.reasoning for chunk in chunks]
    return Chunks(
        [(time - started) // 1000 for time in reply.times],
        [chunk.text for chunk in chunks],
        reasonings if any(reasonings) else [],
        list(map(call_text, chunks)) if any(map(_CALLS, chunks)) else [],
        other_model=other_model,
    )


def _parts(prompt: Any) -> Iterator[str | int]:
    """Its texts, and its token ids."""
    if isinstance(prompt, str | int):
        yield prompt
    elif isinstance(prompt, dict):
        yield from _parts(prompt.get("content", prompt.get("text", prompt.get("output"))))
    elif isinstance(prompt, list):
        for part in prompt:
            yield from _parts(part)


def _headers(exchange: Exchange) -> dict[str, str]:
    kept = (pair for pair in exchange.headers.items() if pair[0] not in _CREDENTIALS)
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in kept}


def _error_body(reply: Reply, exchange: Exchange) -> str | None:
    if reply.failure and reply.failure.cause == "cancelled":
        return None
    body = exchange.body
    kept = body[-_STREAM_END_BYTES:] if reply.streamed else body[:_ERROR_BODY_BYTES]
    return kept.decode(errors="replace") or None
