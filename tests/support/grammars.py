"""Compiles a request's grammar over a small vocabulary, and walks through it."""

import functools
import random

from tokenrig.chat_format.expected_reply import expect
from tokenrig.chat_format.grammar.reply import rules_for
from tokenrig.core.requests import Generation
from tokenrig.inference.structured_output import GrammarMatcher, GrammarVocabulary, compile_rules

END = 256
_CLOSERS = [bytes([byte]) for byte in b"\"'}]),\n"]


@functools.cache
def _vocabulary(markers):
    """Every byte, the end, and a token for each marker."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"", *(m.encode() for m in markers)]
    return GrammarVocabulary(pieces, {END}, range(END + 1, len(pieces)))


class Grammar:
    def __init__(self, format, prompt="", *, reasons=True, lures=(), **options):
        """`lures` are more texts that a walk likes to write."""
        request = Generation((), **options)
        self.expected = expect(format, request, prompt)
        markers = {marker for marker in format.markers if len(marker) > 1}
        self._vocabulary = _vocabulary(tuple(sorted({*markers, *lures})))
        rules = rules_for(request, self.expected, prompt, reasons=reasons)
        self._matcher = compile_rules(rules, self._vocabulary)

    def accepts(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def walk(self, seed, limit=600):
        """A reply that the grammar allows, or None if it didn't end."""
        chance, pieces, text = random.Random(seed), self._vocabulary.pieces, b""
        matcher = GrammarMatcher(self._matcher.deep_copy(), self._vocabulary, ignore_eos=False)
        for _ in range(limit):
            if (token := matcher.forced()) is None:
                ids = matcher.allowed().tolist()
                liked = [id for id in ids if id >= END or pieces[id] in _CLOSERS]
                token = chance.choice(liked if liked and chance.random() < 0.6 else ids)
            matcher.take(token)
            text += pieces[token]
            if token == END or matcher.complete:
                return text.decode()
        return None
