"""Checks on a reply's text: whether it is empty, and how many tokens it can hold at most."""

import re
from collections.abc import Sequence

from tokenrig.store.records import Record

INLINE_REASONING = {"<think>": "</think>", "<thought>": "</thought>"}
# An allowance for the chat template's special tokens, which are counted but not shown.
MARKER_TOKENS = 8

_TAGS = "|".join(map(re.escape, [*INLINE_REASONING, *INLINE_REASONING.values()]))
_NOTHING = re.compile(rf"(?:[\s\u200b\ufeff]|{_TAGS})*+")
# A longer run of letters is more likely to be noise, which takes a token for a letter or two.
_PLAIN_WORD = re.compile(rb" ?(?<![A-Za-z])[A-Za-z][a-z]{2,11}(?![A-Za-z])")
# English averages about 1.3 tokens a word.
_MOST_TOKENS_A_WORD = 2.5


def is_empty(record: Record) -> bool:
    """White space and bare reasoning tags count as empty, unless the token limit cut the reply."""
    if not record.characters:
        return True
    at_limit = record.max_tokens and (record.output_tokens or 0) >= record.max_tokens
    if record.finish_reason == "length" or at_limit:
        return False
    text = "".join(record.chunks.pieces())
    return bool(text and _NOTHING.fullmatch(text))


def most_tokens(pieces: Sequence[str]) -> float:
    """An upper bound on the number of tokens in the text.

    Digits, symbols, other scripts and noise can take a token a byte, but plain words take fewer.
    """
    rest, words = _PLAIN_WORD.subn(b"", "\n".join(pieces).encode())
    return _MOST_TOKENS_A_WORD * words + len(rest) - max(0, len(pieces) - 1)


def has_unseen_tokens(record: Record) -> bool:
    """Whether a stream's usage exceeds what its text can hold, with no other count to check."""
    if not record.chunk_count or record.reasoning_tokens or record.chunks.tokens:
        return False
    tokens = (record.output_tokens or 0) - MARKER_TOKENS
    return tokens > record.chunk_count and tokens > most_tokens(record.chunks.pieces())
