"""From a reply's rules to a guide for each choice. Any thread may call it."""

import functools
import hashlib
import threading
from collections import OrderedDict

import msgspec
from llguidance import LLMatcher, LLParserLimits

from tokenrig.dialects.grammar.lark import json_value
from tokenrig.dialects.grammar.reply import Rules, reply_grammar
from tokenrig.dialects.grammar.schema import Node
from tokenrig.engines.local.constraint.guide import Guide
from tokenrig.engines.local.constraint.lexicon import Lexicon
from tokenrig.engines.local.sampling import GrammarFailed
from tokenrig.models.codec import TokenCodec

_KEPT = 32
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

    def guides(self, rules: Rules, count: int, *, ignore_eos: bool) -> list[Guide]:
        with self._building:
            lexicon = self._lexicon
        key = hashlib.sha256(msgspec.json.encode(rules)).digest()
        with self._lock:
            matcher = self._matchers.get(key)
        matcher = matcher or compile_rules(rules, lexicon)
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


def compile_rules(rules: Rules, lexicon: Lexicon) -> LLMatcher:
    """Each attempt enforces less than the one before, but never less of a strict schema."""
    cause = "a schema's references go too deep"
    for tried, thorough in ((rules, False), (rules, True), (rules.relaxed(), True)):
        try:
            grammar = reply_grammar(tried, _compiles, thorough=thorough)
        except RecursionError:
            continue
        matcher = LLMatcher(lexicon.tokenizer, grammar, log_level=0, limits=_LIMITS)
        # The first mask is the dearest, and each copy inherits what it has built.
        matcher.compute_bitmask()
        if not matcher.is_error():
            return matcher
        cause = matcher.get_error().partition("\n")[0]
    raise GrammarFailed(cause)


def _compiles(schema: Node) -> bool:
    return not LLMatcher.validate_grammar(f"start: {json_value(schema)}", limits=_LIMITS)
