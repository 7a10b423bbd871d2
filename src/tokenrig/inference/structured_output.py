"""From a reply's rules to a guide for each choice. Any thread may call it."""

import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import msgspec
from llguidance import LLMatcher, LLParserLimits

from tokenrig.chat_format.grammar.lark import json_value
from tokenrig.chat_format.grammar.reply import Rules, reply_grammar
from tokenrig.chat_format.grammar.schema import Node
from tokenrig.inference.sampling import GrammarFailed
from tokenrig.inference.structured_output_guide import Guide
from tokenrig.inference.structured_output_lexicon import Lexicon
from tokenrig.models.tokenizer import TokenCodec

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


class Compiler:
    def __init__(self, codec: TokenCodec) -> None:
        self._codec = codec
        self._lock = threading.Lock()
        self._building = threading.Lock()
        self._matchers: OrderedDict[bytes, LLMatcher] = OrderedDict()

    def guides(
        self, rules: Rules, count: int, *, ignore_eos: bool, wanted: Wanted = lambda: True
    ) -> list[Guide]:
        with self._building:
            lexicon = self._lexicon
        key = hashlib.sha256(msgspec.json.encode(rules)).digest()
        with self._lock:
            matcher = self._matchers.get(key)
        matcher = matcher or compile_rules(rules, lexicon, wanted)
        with self._lock:
            self._matchers[key] = matcher
            self._matchers.move_to_end(key)
            if len(self._matchers) > _KEPT:
                self._matchers.popitem(last=False)
        return [Guide(matcher.deep_copy(), lexicon, ignore_eos=ignore_eos) for _ in range(count)]

    @functools.cached_property
    def _lexicon(self) -> Lexicon:
        codec = self._codec
        pieces = [codec.visible_piece(token, markup=True) for token in range(codec.size)]
        markers = [token for token in codec.marker_ids if token < codec.size]
        return Lexicon(pieces, codec.reply_end_ids, markers)


def compile_rules(rules: Rules, lexicon: Lexicon, wanted: Wanted = lambda: True) -> LLMatcher:
    """Runs on a thread of its own, since an ordinary stack is too small for llguidance."""
    # No more levels can lie on a path than there are objects and arrays.
    levels = min(sum(map(msgspec.json.encode(rules).count, b"{[")), _MOST_LEVELS)
    # Some systems take only whole pages.
    stack = (_LEAST_STACK + levels * _STACK_PER_LEVEL) >> 16 << 16
    with ThreadPoolExecutor(1, "llguidance") as thread:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(stack)
            try:
                compiling = thread.submit(_compile, rules, lexicon, wanted)
            finally:
                threading.stack_size(usual)
        return compiling.result()


def _compile(rules: Rules, lexicon: Lexicon, wanted: Wanted) -> LLMatcher:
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
        matcher = LLMatcher(lexicon.tokenizer, grammar, log_level=0, limits=_LIMITS)
        # The first mask is the dearest, and each copy inherits what it has built.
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
