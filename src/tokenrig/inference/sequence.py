"""A request as the scheduler sees it: a `SequenceGroup`, with one `Sequence` for each choice."""

import functools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from tokenrig.backends.backend import Logits, Slice, SummaryRequest
from tokenrig.chat_format.grammar.reply import Rules, rules_for
from tokenrig.core.events import Event, Timings, Usage
from tokenrig.core.requests import Conversation, Generation
from tokenrig.inference.ngram_proposer import NgramProposer
from tokenrig.inference.output_processor import Echo, OutputProcessor
from tokenrig.inference.prompt_logprobs import Scores
from tokenrig.inference.sampling import Sampler
from tokenrig.models.tokenizer import PromptTokenizer, empty_prompt

# Enough tokens to hold the marker that a prompt ends with, even if it is spelt out.
_TAIL = 32


@dataclass(eq=False)
class SequenceGroup:
    """What the choices of one request share: its id, its timings and its token counts."""

    id: int
    unfinished: int
    reuse_prefix: bool = True
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    first_token: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    # None unless a reply is parsed.
    reasoning_tokens: int | None = None
    # Read only by an engine that does its own sampling.
    request: Generation | None = None

    def usage(self) -> Usage:
        assert self.started is not None
        assert self.first_token is not None
        timings = Timings.between(self.arrived, self.started, self.first_token, time.monotonic())
        counts = (self.input_tokens, self.output_tokens, self.cached_tokens)
        return Usage(*counts, timings, self.reasoning_tokens)


@dataclass(eq=False)
class Sequence:
    group: SequenceGroup
    # The prompt, then the reply so far. Choices share one list until they are admitted.
    tokens: list[int]
    # The sampler and the output processor are made on first use, since a hundred thousand choices
    # may be waiting.
    make_sampler: Callable[[int], Sampler]
    make_output: Callable[[int], OutputProcessor]
    # Its index among the request's choices.
    index: int
    # Usage counts a prompt once, so only its first choice reports what was cached.
    reports_cache: bool
    # The grammar that the reply must follow. The sampler gets a matcher for it before the sequence
    # is scheduled.
    rules: Rules | None = None
    seq_id: int = -1
    computed: int = 0
    # Lengths at which to checkpoint, for a cache that can't be rewound.
    checkpoints: set[int] = field(default_factory=set)
    # It was running when NaN appeared, and has not produced a token since.
    suspect: bool = False
    # Speculation is switched off for good after NaN, which a wrong draft token may have caused.
    may_draft: bool = True
    proposer: NgramProposer | None = None
    # The prompt's own logprobs, if it is echoed with them.
    scores: Scores | None = None
    summary_request: SummaryRequest | None = None

    @functools.cached_property
    def sampler(self) -> Sampler:
        return self.make_sampler(self.index)

    @functools.cached_property
    def output(self) -> OutputProcessor:
        return self.make_output(self.index)

    @property
    def first_scored(self) -> int:
        """The first token whose logits are still needed. It can't be taken from the cache."""
        if self.scores is None or self.scores.complete:
            return len(self.tokens) - 1
        return self.scores.known - 1

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    def begin(self, seq_id: int, cached: int) -> None:
        """Called on admission, and again on resuming after a preemption."""
        self.seq_id, self.computed, self.checkpoints = seq_id, cached, set()
        self.tokens = self.tokens.copy()
        if self.group.started is None:
            self.group.started = time.monotonic()
        if self.reports_cache:
            self.group.cached_tokens += cached
            self.reports_cache = False

    def piece(self, count: int, drafts: list[int]) -> Slice:
        """Returns its part of a batch: the next `count` tokens, followed by the draft tokens."""
        tokens = self.tokens[self.computed : self.computed + count] + drafts
        rows = self.rows(count)
        earlier = max(0, rows - 1) + len(drafts)
        return Slice(self.seq_id, self.computed, tokens, rows > 0, earlier, self.summary_request)

    def rows(self, count: int) -> int:
        """How many of its next `count` tokens need their logits."""
        return max(0, min(count, self.computed + count - self.first_scored))

    def verify(self, rows: list[Logits], drafts: list[int], events: list[Event]) -> None:
        """Samples a token from each row of logits, until one differs from its draft token.

        So the tokens are those that would be sampled without speculation. Events are appended to
        `events`, which keeps those of the earlier tokens if a later one raises.
        """
        events += self.advance(rows[0])
        for draft, logits in zip(drafts, rows[1:], strict=True):
            if self.output.finished or draft != self.tokens[-1]:
                return
            self.computed += 1
            events += self.advance(logits)

    def advance(self, logits: Logits) -> list[Event]:
        if not self.output.limit:
            return self._counted(self.output.add_nothing())
        return self.accept(self.sampler.choose(logits), logits)

    def accept(self, token: int, logits: Logits | float) -> list[Event]:
        self.tokens.append(token)
        self.suspect = False
        grammar_matcher = self.sampler.grammar_matcher
        whole = grammar_matcher is not None and grammar_matcher.complete
        return self._counted(self.output.add(token, logits, last=whole))

    def _counted(self, events: list[Event]) -> list[Event]:
        group = self.group
        if group.first_token is None:
            group.first_token = time.monotonic()
        if self.output.finished:
            group.output_tokens += self.output.count
            if (reasoned := self.output.reasoning_count) is not None:
                group.reasoning_tokens = (group.reasoning_tokens or 0) + reasoned
            group.unfinished -= 1
            if not group.unfinished:
                events.append(group.usage())
        return events


def create_sequences(
    id: int, request: Generation, tokenizer: PromptTokenizer, context: int
) -> list[Sequence]:
    """Tokenizes and checks a request. Only its grammar can refuse it after this."""
    group = SequenceGroup(id, request.choices, request.reuse_prefix, request=request)
    tokenizer.check(request.logit_bias, "logit_bias")
    sequences: list[Sequence] = []
    for prompt in request.prompts:
        chat = isinstance(prompt, Conversation)
        tokens, expected = tokenizer.read(request, prompt, limit=context - 1)
        if not tokens:
            raise empty_prompt("messages" if chat else "prompt")
        rules = None
        if request.tools or request.constrains_content:
            reasons = expected is not None and tokenizer.chat_format.reasons
            rules = rules_for(request, expected, tokenizer.decode(tokens[-_TAIL:]), reasons=reasons)
            expected = expected and replace(expected, json=request.constrains_content)
        elif request.verbatim:
            expected = None
        group.input_tokens += len(tokens)
        limit = min(request.sampling.max_tokens or context, context - len(tokens))
        limit = 0 if request.prompt_only else limit
        echo = Echo(prompt, tokens, request.top_logprobs, tokenizer) if request.echo else None
        sampler = functools.partial(_sampler, request, tokens)
        output = functools.partial(
            OutputProcessor,
            request=request,
            tokenizer=tokenizer,
            limit=limit,
            new_text=chat,
            expected=expected,
            echo=echo,
        )
        summary = sampler(0).summary_request(request.top_logprobs)
        for choice in range(request.n):
            sequence = Sequence(group, tokens, sampler, output, len(sequences), choice == 0, rules)
            sequence.scores, sequence.summary_request = echo.scores if echo else None, summary
            sequences.append(sequence)
    return sequences


def _sampler(request: Generation, prompt: list[int], index: int) -> Sampler:
    seed = None if request.seed is None else f"{request.seed}/{index % request.n}"
    return Sampler(request.sampling, request.logit_bias, prompt, random.Random(seed))
