"""Constrained decoding with llguidance: compiles a reply's grammar, and follows it."""

import functools
import hashlib
import math
import re
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import msgspec
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenrig.chat_format.grammar.lark import json_value
from tokenrig.chat_format.grammar.reply import Rules, reply_grammar
from tokenrig.chat_format.grammar.schema import Node
from tokenrig.inference.sampling import GrammarFailed, Ids
from tokenrig.models.tokenizer import PromptTokenizer

# Merging is quadratic, and only the start of a long forced text is ever used.
_RUN = 64
_CHARACTER = re.compile(rb"(?s).[\x80-\xbf]*")

# If the grammar allows at most this many tokens, the reply is in markup and not in free text.
_FEW = 512

# Whether anybody still waits for the grammar. It is asked between the steps of compiling.
Wanted = Callable[[], bool]

_KEPT = 32
_CHECKS_KEPT = 64
# llguidance follows references by recursion, with about 5 KB of stack for each level of JSON, and
# an overflow ends the process. At worst all of a schema's definitions lie on one path.
_MOST_LEVELS = 20_000
_LEAST_STACK, _STACK_PER_LEVEL = 2**23, 3 * 2**12
# The size of new threads' stacks is a setting of the whole process.
_STACK_SIZE_LOCK = threading.Lock()
# Room for 1,024 tools. The limits on one step stay low, since all requests wait for that step.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=200_000,
    verbose_errors=False,
)


class GrammarVocabulary:
    """The model's vocabulary as llguidance sees it.

    The grammar sees the same text as the reply parser, so a special token such as <tool_call> is
    ordinary bytes. The end token has the id after the model's last, and stands for all of `ends`.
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


class GrammarMatcher:
    """Follows one sequence through a compiled grammar. It is the sampler's `Constraint`."""

    def __init__(
        self, matcher: LLMatcher, vocabulary: GrammarVocabulary, *, ignore_eos: bool
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._ends = [] if ignore_eos else vocabulary.ends
        self._forced: deque[int] = deque()
        self.complete = False

    def forced(self) -> int | None:
        if not self._forced:
            self._forced += self._matcher.compute_ff_tokens()
        return self._forced.popleft() if self._forced else None

    def allows(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.is_accepting()
        return bool(self._vocabulary.pieces[token] and self._matcher.validate_tokens([token]))

    def allowed(self) -> Ids:
        vocabulary = self._vocabulary
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        mask[self._ends] = mask[vocabulary.size]
        ids: Ids = mask[: vocabulary.size].nonzero()[0]
        if len(ids) <= _FEW:
            # A model that would rather write prose finds "<" likelier than "<tool_call>".
            spelling = [token for id in ids.tolist() for token in vocabulary.spellings.get(id, ())]
            ids = np.setdiff1d(ids, spelling, assume_unique=True) if spelling else ids
        if not len(ids):
            raise GrammarFailed("no token of this model continues it")
        return ids

    def take(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)
            self._check()
            self.complete = self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GrammarFailed(self._matcher.get_error().partition("\n")[0])


class GrammarCompiler:
    """Compiles grammars on any thread, and caches the most recently used."""

    def __init__(self, tokenizer: PromptTokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._building = threading.Lock()
        self._matchers: OrderedDict[bytes, LLMatcher] = OrderedDict()

    def matchers(
        self, rules: Rules, count: int, *, ignore_eos: bool, wanted: Wanted = lambda: True
    ) -> list[GrammarMatcher]:
        with self._building:
            vocabulary = self._vocabulary
        key = hashlib.sha256(msgspec.json.encode(rules)).digest()
        with self._lock:
            matcher = self._matchers.get(key)
        matcher = matcher or compile_rules(rules, vocabulary, wanted)
        with self._lock:
            self._matchers[key] = matcher
            self._matchers.move_to_end(key)
            if len(self._matchers) > _KEPT:
                self._matchers.popitem(last=False)
        return [
            GrammarMatcher(matcher.deep_copy(), vocabulary, ignore_eos=ignore_eos)
            for _ in range(count)
        ]

    @functools.cached_property
    def _vocabulary(self) -> GrammarVocabulary:
        tokenizer = self._tokenizer
        pieces = [tokenizer.visible_piece(token, markup=True) for token in range(tokenizer.size)]
        markers = [token for token in tokenizer.marker_ids if token < tokenizer.size]
        return GrammarVocabulary(pieces, tokenizer.reply_end_ids, markers)


def compile_rules(
    rules: Rules, vocabulary: GrammarVocabulary, wanted: Wanted = lambda: True
) -> LLMatcher:
    """Runs on a thread of its own, since an ordinary stack is too small for llguidance."""
    # No more levels can lie on a path than there are objects and arrays.
    levels = min(sum(map(msgspec.json.encode(rules).count, b"{[")), _MOST_LEVELS)
    # Some systems take only whole pages.
    stack = (_LEAST_STACK + levels * _STACK_PER_LEVEL) >> 16 << 16
    with ThreadPoolExecutor(1, "llguidance") as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(stack)
            try:
                compiling = thread.submit(_compile, rules, vocabulary, wanted)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _compile(rules: Rules, vocabulary: GrammarVocabulary, wanted: Wanted) -> LLMatcher:
    """Each attempt enforces less than the one before, but never less of a strict schema."""
    # A large schema repeats its small parts many times.
    compiles = functools.lru_cache(_CHECKS_KEPT)(_compiles)

    def end_if_unwanted() -> None:
        if not wanted():
            raise GrammarFailed("its request has ended")

    def check(schema: Node) -> bool:
        end_if_unwanted()
        levels = sum(map(_levels, schema.get("$defs", {}).values()))
        return levels <= _MOST_LEVELS and compiles(json_value(schema))

    cause = "a schema's references go too deep"
    for tried, thorough in ((rules, False), (rules, True), (rules.relaxed(), True)):
        try:
            grammar = reply_grammar(tried, check, thorough=thorough)
        except RecursionError:
            continue
        end_if_unwanted()
        matcher = LLMatcher(vocabulary.tokenizer, grammar, log_level=0, limits=_LIMITS)
        # The first mask is the slowest to compute, and each copy of the matcher inherits that work.
        matcher.compute_bitmask()
        if not matcher.is_error():
            return matcher
        cause = matcher.get_error().partition("\n")[0]
    raise GrammarFailed(cause)


def _levels(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    parts = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_levels, parts), default=0)


def _compiles(value: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: {value}", limits=_LIMITS)
