"""The time per output token of one reply. A time is divided only by tokens that it covered.

A server counts tokens that no chunk shows: reasoning that is hidden or summarized, special tokens,
and the end of the sequence. Those made before the first chunk are left out of the count, and those
made after the last are timed by the event that followed them.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from tokenrig.loadtest.exchange import MS
from tokenrig.loadtest.recording.reply_reader import Reply
from tokenrig.loadtest.reply_text import INLINE_REASONING, MARKER_TOKENS, most_tokens
from tokenrig.store.records import Chunks

# One token is seldom longer, so chunks of such words can't be counted by their words.
_LONG_WORD_BYTES = 16
# Two tokenizers seldom differ by more on the same text.
_TOKENIZERS_DIFFER = 1.5


def tpot_ms(reply: Reply, chunks: Chunks, reported: int | None) -> float | None:
    """`reported` is the reply's output tokens. None if no time is known to have covered any."""
    if not (reply.times and reported):
        return None
    if len(reply.times) > 1 and reply.times[0] == reply.times[-1] and not reply.blanks:
        # Exports show a reply that came all at once by this zero, which enters no figure.
        return 0.0
    pieces = chunks.pieces()
    least = _least_tokens(reply, chunks, pieces)
    part = _timed_part(reply, chunks, least, reported)
    if part is None:
        return None
    start, tokens = part
    times, blanks = reply.times[start:], reply.blanks
    least, pieces = least[start:], pieces[start:]
    # Chunks that came with the first one were made before it arrived.
    together = bisect_right(times, times[0])
    counted = chunks.tokens[start:]
    # More tokens than the text could hold were made out of sight, perhaps before the first chunk.
    fits = _can_hold(counted, pieces, tokens - len(blanks))
    if not (fits or counted) and len("".join(pieces).encode()) > _LONG_WORD_BYTES * sum(least):
        return None
    opening = _running_count(reply, start + together - 1, tokens)
    if opening is None:
        opening = sum(least[:together])
        if fits and not counted:
            opening += _opening_share(tokens - len(blanks) - sum(least), pieces, least, together)
    before, by_last = bisect_right(blanks, times[0]), bisect_left(blanks, times[-1])

    # An empty chunk stands for a token only while the count has tokens that nothing else explains.
    unexplained = max(0, tokens - opening - sum(least[together:]))
    between = min(unexplained, max(0, by_last - before))
    shown = min(sum(least[together:]) + between, tokens - opening)
    estimates = [(times[-1] - times[0]) / shown] if shown > 0 else []

    # The second estimate runs to the last event that may have brought a token.
    after = len(blanks) - max(before, by_last)
    early = 0 if start or tokens < reported else min(before, max(0, unexplained - between - after))
    end = max(times[-1], reply.finished or 0, *blanks[-1:])
    accounted = unexplained <= after + early + 1
    # After a lone chunk, each of the others must have had an empty chunk of its own.
    in_sight = fits if estimates else after and accounted
    if in_sight and end > times[0]:
        later = tokens - opening - early
        estimates += [(end - times[0]) / later] if later > 0 else []
    # Each can only be too long: the first may miss tokens, and the second may hold a late finish.
    return min(estimates) / MS if estimates else None


def _least_tokens(reply: Reply, chunks: Chunks, pieces: list[str]) -> list[int]:
    """For each chunk. Without a tokenizer, a word is known to be one token at least."""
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
    """Of the tokens beyond one a word, as in Chinese or code, those in the first chunks."""
    if surplus <= 1 or together == len(pieces):
        return 0
    room = most_tokens(pieces) - sum(least)
    opening_room = most_tokens(pieces[:together]) - sum(least[:together])
    return round(surplus * opening_room / room) if room > 0 else 0


def _timed_part(
    reply: Reply, chunks: Chunks, least: list[int], reported: int
) -> tuple[int, int] | None:
    """The first chunk to time, and the tokens from there on. A summary's chunks are left out."""
    reasoning, start = reply.usage.reasoning_tokens, _answer_start(chunks)
    if not reasoning:
        seen = reported - len(reply.blanks)
        if start and not (
            reply.reasoning_withheld or _can_hold(chunks.tokens, chunks.pieces(), seen)
        ):
            # The reasoning that is shown can only be a summary, whose pace is not the model's.
            return (start, sum(least[start:])) if least[start:] else None
        if not reply.reasoning_withheld or reported <= sum(least) + MARKER_TOKENS:
            return 0, reported
        # The server's count holds an unknown amount of reasoning, so only a tokenizer can tell.
        return (start, sum(least[start:])) if chunks.tokens[start:] else None
    has_answer = start < len(least)
    # A server with more reasoning tokens than output tokens counts the two apart.
    apart = reasoning > reported or (reasoning == reported and has_answer)
    answer = reported if apart else reported - reasoning
    if start and reasoning <= sum(least[:start]) + MARKER_TOKENS:
        return 0, reasoning + answer
    if len(least) - start > 1 or not start:
        return start, answer
    # There is no answer to time, but the reasoning may have come whole, several tokens a chunk.
    most = _most_tokens(chunks.tokens[:start], chunks.pieces()[:start])
    return (0, reasoning + answer) if reasoning <= most and not reply.reasoning_withheld else None


def _answer_start(chunks: Chunks) -> int:
    """The place of the first chunk after the reasoning with which the reply opens."""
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
    """How many of the timed tokens had been made by that chunk, if its own usage tells."""
    running, reported = reply.chunks[place].usage, reply.usage.output_tokens
    if not (running and running.output_tokens and reported):
        return None
    to_come = reported - running.output_tokens
    return tokens - to_come if 0 < to_come < tokens else None
