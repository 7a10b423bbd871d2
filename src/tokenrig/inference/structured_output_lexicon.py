"""A model's tokens as llguidance needs them."""

import functools
import math
import re
from collections.abc import Collection, Sequence
from itertools import pairwise

from llguidance import LLTokenizer, TokenizerWrapper

# Merging is quadratic, and only the start of a long forced text is ever used.
_RUN = 64
_CHARACTER = re.compile(rb"(?s).[\x80-\xbf]*")


class Lexicon:
    """The grammar sees just the text that the parser sees, so a marker's token is ordinary bytes.

    Its end token is one past the model's, and stands for all of `ends`.
    """

    def __init__(
        self, pieces: Sequence[bytes], ends: Collection[int], markers: Collection[int]
    ) -> None:
        """A token with an empty piece is never allowed. `markers` are matched whole."""
        self.size = len(pieces)
        self.ends = sorted(token for token in ends if token < self.size)
        self.pieces = [b"" if token in ends else piece for token, piece in enumerate(pieces)]
        # SentencePiece merges characters, and has a run of all bytes only to fall back on.
        self._fallback = _run_of_bytes(self.pieces)
        self._ids = {self.pieces[token]: token for token in self._fallback} | {
            piece: token
            for token, piece in enumerate(self.pieces)
            if piece and token not in self._fallback
        }
        whole = {self.pieces[token]: token for token in markers if self.pieces[token]}
        self._ids |= whole
        longest_first = sorted(whole, key=len, reverse=True)
        self._markers = re.compile(b"(%s)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))
        # For each marker's token, those that would begin to spell it out.
        self.spellings = {
            token: [self._ids[piece[:n]] for n in range(1, len(piece)) if piece[:n] in self._ids]
            for piece, token in whole.items()
        }
        self._merged = functools.lru_cache(4096)(self._merge)
        # What `TokenizerWrapper` reads.
        self.tokens = [*self.pieces, b"<end>"]
        self.eos_token_id, self.bos_token_id, self.special_token_ids = self.size, None, [self.size]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes forced text.

        The model's tokenizer would add a leading space, and belongs to the thread that reads
        prompts. Vocabularies list their tokens in the order of merging, and BPE needs no more.
        """
        tokens: list[int] = []
        for place, part in enumerate(self._markers.split(text)):
            if place % 2:
                tokens.append(self._ids[part])
                continue
            for start in range(0, len(part), _RUN):
                for piece in self._merged(part[start : start + _RUN]):
                    if piece not in self._ids:
                        return tokens
                    tokens.append(self._ids[piece])
        return tokens

    def _merge(self, text: bytes) -> list[bytes]:
        parts: list[bytes] = []
        for character in _CHARACTER.findall(text):
            whole = self._fallback and character in self._ids
            parts += [character] if whole else [bytes([b]) for b in character]
        while len(parts) > 1:
            ranks = [self._ids.get(left + right, math.inf) for left, right in pairwise(parts)]
            if (best := min(ranks)) == math.inf:
                break
            place = ranks.index(best)
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        return parts


def _run_of_bytes(pieces: list[bytes]) -> range:
    every = [bytes([byte]) for byte in range(256)]
    start = pieces.index(b"\0") if b"\0" in pieces else 0
    return range(start, start + 256) if pieces[start : start + 256] == every else range(0)
