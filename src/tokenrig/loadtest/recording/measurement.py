"""Computes one request's record from its exchange: its times, token counts and TPOT.

TPOT (time per output token) needs care, because a server counts tokens that no chunk shows: hidden
or summarized reasoning, special tokens, and the end of the sequence. Those generated before the
first chunk are left out of the count, and those generated after the last are timed by the event
that followed them.
"""

import contextlib
import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import attrgetter, sub
from typing import Any

import msgspec

from tokenrig.loadtest.exchange import MS, SECOND, Exchange, Sent
from tokenrig.loadtest.model_names import declared_fallback, is_same_model
from tokenrig.loadtest.recording.reply_reader import Reply, call_text
from tokenrig.loadtest.reply_text import INLINE_REASONING, MARKER_TOKENS, most_tokens
from tokenrig.loadtest.result import Settings, TokenSource
from tokenrig.protocol.secrets import one_line
from tokenrig.store.records import OK, Chunks, Record, Transcript

# A token is seldom longer than this. If words average more, counting words would miss many tokens.
_LONG_WORD_BYTES = 16
# Two tokenizers' counts for the same text seldom differ by more than this factor.
_TOKENIZERS_DIFFER = 1.5

_REQUEST_IDS = ("x-request-id", "request-id", "apim-request-id", "x-amzn-requestid")
_CREDENTIALS = (b"set-cookie", b"authorization", b"api-key", b"x-api-key")
_CALLS = attrgetter("tool_calls")
_ERROR_BODY_BYTES = 2**16
_STREAM_END_BYTES = 2**12


def tpot_ms(reply: Reply, chunks: Chunks, reported: int | None) -> float | None:
    """The time per output token, or None if no interval is known to have covered any tokens.

    `reported` is the reply's number of output tokens.
    """
    if not (reply.times and reported):
        return None
    if len(reply.times) > 1 and reply.times[0] == reply.times[-1] and not reply.blanks:
        # The reply came all at once. Exports show that as a zero, which the metrics leave out.
        return 0.0
    pieces = chunks.pieces()
    least = _least_tokens(reply, chunks, pieces)
    part = _timed_part(reply, chunks, least, reported)
    if part is None:
        return None
    start, tokens = part
    times, blanks = reply.times[start:], reply.blanks
    least, pieces = least[start:], pieces[start:]
    # Chunks that arrived together with the first one were generated before the timing starts.
    together = bisect_right(times, times[0])
    counted = chunks.tokens[start:]
    # If there are more tokens than the text could hold, some were hidden, and may have been
    # generated before the first chunk.
    fits = _can_hold(counted, pieces, tokens - len(blanks))
    if not (fits or counted) and len("".join(pieces).encode()) > _LONG_WORD_BYTES * sum(least):
        return None
    opening = _running_count(reply, start + together - 1, tokens)
    if opening is None:
        opening = sum(least[:together])
        if fits and not counted:
            opening += _opening_share(tokens - len(blanks) - sum(least), pieces, least, together)
    before, by_last = bisect_right(blanks, times[0]), bisect_left(blanks, times[-1])

    # An empty chunk counts as a token only while the total has tokens that nothing else explains.
    unexplained = max(0, tokens - opening - sum(least[together:]))
    between = min(unexplained, max(0, by_last - before))
    shown = min(sum(least[together:]) + between, tokens - opening)
    estimates = [(times[-1] - times[0]) / shown] if shown > 0 else []

    # The second estimate runs to the last event that may have brought a token.
    after = len(blanks) - max(before, by_last)
    early = 0 if start or tokens < reported else min(before, max(0, unexplained - between - after))
    end = max(times[-1], reply.finished or 0, *blanks[-1:])
    accounted = unexplained <= after + early + 1
    # If only one chunk had text, each remaining token must have had an empty chunk of its own.
    in_sight = fits if estimates else after and accounted
    if in_sight and end > times[0]:
        later = tokens - opening - early
        estimates += [(end - times[0]) / later] if later > 0 else []
    # Both estimates can only be too high: the first may miss tokens, and the second may include a
    # late finish event.
    return min(estimates) / MS if estimates else None


def _least_tokens(reply: Reply, chunks: Chunks, pieces: list[str]) -> list[int]:
    """The fewest tokens that each chunk can hold. Without a tokenizer, each word counts as one."""
    if chunks.tokens:
        return [count or 1 for count in chunks.tokens]
    if not reply.usage.output_tokens:
        return [1] * len(pieces)
    return [len(piece.split()) or 1 for piece in pieces]


def _most_tokens(counted: list[int], pieces: list[str]) -> float:
    return _TOKENIZERS_DIFFER * sum(counted) if counted else most_tokens(pieces)


def _can_hold(counted: list[int], pieces: list[str], tokens: int) -> bool:
    tokens -= MARKER_TOKENS
    # Most streams have a chunk for each token, and need no closer look.
    return tokens <= len(pieces) or tokens <= _most_tokens(counted, pieces)


def _opening_share(surplus: int, pieces: list[str], least: list[int], together: int) -> int:
    """Estimates how many of the `surplus` tokens were in the first `together` chunks.

    The surplus is the tokens beyond one for each word, as in Chinese or code.
    """
    if surplus <= 1 or together == len(pieces):
        return 0
    room = most_tokens(pieces) - sum(least)
    opening_room = most_tokens(pieces[:together]) - sum(least[:together])
    return round(surplus * opening_room / room) if room > 0 else 0


def _timed_part(
    reply: Reply, chunks: Chunks, least: list[int], reported: int
) -> tuple[int, int] | None:
    """The first chunk to time, and the tokens from there on. Reasoning summaries are left out."""
    reasoning, start = reply.usage.reasoning_tokens, _answer_start(chunks)
    if not reasoning:
        seen = reported - len(reply.blanks)
        if start and not (
            reply.reasoning_withheld or _can_hold(chunks.tokens, chunks.pieces(), seen)
        ):
            # The visible reasoning must be a summary, which does not arrive at the model's speed.
            return (start, sum(least[start:])) if least[start:] else None
        if not reply.reasoning_withheld or reported <= sum(least) + MARKER_TOKENS:
            return 0, reported
        # The server's count includes an unknown amount of reasoning, so only a tokenizer can count
        # the answer.
        return (start, sum(least[start:])) if chunks.tokens[start:] else None
    has_answer = start < len(least)
    # If there are more reasoning tokens than output tokens, the server counts them separately.
    apart = reasoning > reported or (reasoning == reported and has_answer)
    answer = reported if apart else reported - reasoning
    if start and reasoning <= sum(least[:start]) + MARKER_TOKENS:
        return 0, reasoning + answer
    if len(least) - start > 1 or not start:
        return start, answer
    # The answer is too short to time. The reasoning can be timed if all of it was streamed, with
    # several tokens in each chunk.
    most = _most_tokens(chunks.tokens[:start], chunks.pieces()[:start])
    return (0, reasoning + answer) if reasoning <= most and not reply.reasoning_withheld else None


def _answer_start(chunks: Chunks) -> int:
    """The index of the first chunk after the reasoning with which the reply opens."""
    if chunks.reasonings:
        return next((i for i, each in enumerate(chunks.reasonings) if not each), len(chunks.texts))
    text = "".join(chunks.texts)
    for opening, closing in INLINE_REASONING.items():
        if text.lstrip().startswith(opening):
            end = len(text.partition(closing)[0]) + len(closing)
            return min(
                len(chunks.texts), bisect_left([*accumulate(map(len, chunks.texts))], end) + 1
            )
    return 0


def _running_count(reply: Reply, place: int, tokens: int) -> int | None:
    """How many of the timed tokens were generated up to this chunk, if it reports its own usage."""
    running, reported = reply.chunks[place].usage, reply.usage.output_tokens
    if not (running and running.output_tokens and reported):
        return None
    to_come = reported - running.output_tokens
    return tokens - to_come if 0 < to_come < tokens else None


class _Asked(msgspec.Struct):
    model: str | None = None


class RequestMeasurer:
    def __init__(self, settings: Settings, count_tokens: Callable[[str], int] | None) -> None:
        self._stream, self._model = settings.stream, settings.model
        self._endpoint = settings.endpoint
        self._embeddings = settings.endpoint == "embeddings"
        self._count = count_tokens
        # Most chunks are a single common token, so caching their counts pays off.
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
        """Choices are generated in parallel, so each is timed alone and weighted by its tokens."""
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
        # --extra or a dataset's row may have asked for another model. Hiding a secret in the body
        # can have broken its JSON.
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
            # Hiding a secret can have broken an escape sequence in the JSON.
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
    """Yields the prompt's texts and token ids."""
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
