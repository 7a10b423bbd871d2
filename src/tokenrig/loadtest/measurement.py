"""The figures of one successful request."""

from collections.abc import Callable

import msgspec

from tokenrig.loadtest.exchange import MS
from tokenrig.loadtest.reply import Reply
from tokenrig.loadtest.result import TokenSource


class Yardstick(msgspec.Struct, frozen=True):
    """What is known about the requests besides their replies."""

    stream: bool = True
    count_tokens: Callable[[str], int] | None = None
    input_tokens: int | None = None


class Measurement(msgspec.Struct, frozen=True):
    latency_ms: float
    # From the start to each chunk with text, reasoning or a tool call. Empty if not streamed.
    chunks_ms: list[float]
    first_answer_ms: float | None
    tpot_ms: float | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    token_source: TokenSource | None


def measure(reply: Reply, yardstick: Yardstick) -> Measurement:
    timed = yardstick.stream and reply.streamed
    chunks_ms = [(time - reply.started) / MS for time in reply.times] if timed else []
    answered = reply.first_answer if timed else None
    tokens, source = _output_tokens(reply, yardstick)
    tpot_ms = None
    if len(chunks_ms) > 1 and tokens is not None:
        later = _streamed_tokens(reply, tokens, source) - _first_tokens(reply, tokens, yardstick)
        tpot_ms = (chunks_ms[-1] - chunks_ms[0]) / later if later > 0 else None
    return Measurement(
        latency_ms=(reply.ended - reply.started) / MS,
        chunks_ms=chunks_ms,
        first_answer_ms=None if answered is None else (answered - reply.started) / MS,
        tpot_ms=tpot_ms,
        input_tokens=reply.usage.input_tokens or yardstick.input_tokens,
        output_tokens=tokens,
        cached_tokens=reply.usage.cached_tokens,
        token_source=source,
    )


def _output_tokens(reply: Reply, yardstick: Yardstick) -> tuple[int | None, TokenSource | None]:
    reported = reply.usage.output_tokens
    # Some servers fill in a usage of zeros, whatever they generated.
    if reported or (reported == 0 and not reply.pieces):
        return reported, "usage"
    if yardstick.count_tokens:
        return yardstick.count_tokens("".join(reply.pieces)), "tokenizer"
    return (len(reply.pieces), "chunks") if reply.streamed else (None, None)


def _streamed_tokens(reply: Reply, tokens: int, source: TokenSource | None) -> int:
    hidden = reply.usage.reasoning_tokens or 0
    in_the_text = reply.pieces[0].lstrip().startswith("<think>")
    # A server with more reasoning tokens than output tokens counts the two apart.
    if source != "usage" or reply.reasoned or in_the_text or hidden >= tokens:
        return tokens
    return tokens - hidden


def _first_tokens(reply: Reply, tokens: int, yardstick: Yardstick) -> int:
    running = reply.first_usage
    if running and running.output_tokens and running.output_tokens < tokens:
        hidden = 0 if reply.reasoned else running.reasoning_tokens or 0
        return max(1, running.output_tokens - hidden)
    return max(1, yardstick.count_tokens(reply.pieces[0])) if yardstick.count_tokens else 1
