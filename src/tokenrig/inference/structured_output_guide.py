"""One choice's place in its grammar."""

from collections import deque

import numpy as np
from llguidance import LLMatcher

from tokenrig.inference.sampling import GrammarFailed, Ids
from tokenrig.inference.structured_output_lexicon import Lexicon

# With no more tokens than this to choose from, the reply is in markup and not in free text.
_FEW = 512


class Guide:
    def __init__(self, matcher: LLMatcher, lexicon: Lexicon, *, ignore_eos: bool) -> None:
        self._matcher = matcher
        self._lexicon = lexicon
        self._ends = [] if ignore_eos else lexicon.ends
        self._forced: deque[int] = deque()
        self.complete = False

    def forced(self) -> int | None:
        if not self._forced:
            self._forced += self._matcher.compute_ff_tokens()
        return self._forced.popleft() if self._forced else None

    def allows(self, token: int) -> bool:
        if token in self._ends:
            return self._matcher.is_accepting()
        return bool(self._lexicon.pieces[token] and self._matcher.validate_tokens([token]))

    def allowed(self) -> Ids:
        lexicon = self._lexicon
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        mask[self._ends] = mask[lexicon.size]
        ids: Ids = mask[: lexicon.size].nonzero()[0]
        if len(ids) <= _FEW:
            # A model that would rather write prose finds "<" likelier than "<tool_call>".
            spelling = [token for id in ids.tolist() for token in lexicon.spellings.get(id, ())]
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
