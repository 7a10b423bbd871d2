"""A request as the scheduler sees it: a job, with one sequence for each choice."""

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
    # For an engine that samples by itself.
    request: Generation | None = None

    def usage(self) -> Usage:
        assert self.started is not None
        assert self.first_token is not None
        timings = Timings.between(self.arrived, self.started, self.first_token, time.monotonic())
        counts = (self.input_tokens, self.output_tokens, self.cached_tokens)
        return Usage(*counts, timings, self.reasoning_tokens)


@dataclass(eq=False)
class Sequence:
    job: SequenceGroup
    # The prompt, then the reply so far. Choices share one list until they are admitted.
    tokens: list[int]
    # They are made when first needed, since a hundred thousand choices may be waiting.
    make_sampler: Callable[[int], Sampler]
    make_output: Callable[[int], OutputProcessor]
    # Among the job's choices.
    index: int
    # Usage counts a prompt once, so only its first choice reports what was cached.
    reports_cache: bool
    # What the reply must follow. Its sampler gets a guide to them before it is scheduled.
    rules: Rules | None = None
    lane: int = -1
    computed: int = 0
    # Lengths at which to checkpoint, for a cache that can't be rewound.
    checkpoints: set[int] = field(default_factory=set)
    # It was running when NaN appeared, and has not produced a token since.
    suspect: bool = False
    # Never again after NaN, which a wrong guess may have caused.
    may_guess: bool = True
    proposer: NgramProposer | None = None
    # If its prompt is echoed with logprobs.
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

    def begin(self, lane: int, cached: int) -> None:
        """On admission, and again after a preemption."""
        self.lane, self.computed, self.checkpoints = lane, cached, set()
        self.tokens = self.tokens.copy()
        if self.job.started is None:
            self.job.started = time.monotonic()
        if self.reports_cache:
            self.job.cached_tokens += cached
            self.reports_cache = False

    def piece(self, count: int, guesses: list[int]) -> Slice:
        tokens = self.tokens[self.computed : self.computed + count] + guesses
        rows = self.rows(count)
        earlier = max(0, rows - 1) + len(guesses)
        return Slice(self.lane, self.computed, tokens, rows > 0, earlier, self.summary_request)

    def rows(self, count: int) -> int:
        """How many of its next `count` tokens need their logits."""
        return max(0, min(count, self.computed + count - self.first_scored))

    def verify(self, rows: list[Logits], guesses: list[int], events: list[Event]) -> None:
        """Draws a token from each row, for as long as the row's guess is the token just drawn.

        So the draws are those that passes without guesses would make. `events` is added to, and
        keeps the earlier tokens' if a later one raises.
        """
        events += self.advance(rows[0])
        for guess, logits in zip(guesses, rows[1:], strict=True):
            if self.output.finished or guess != self.tokens[-1]:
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
        guide = self.sampler.guide
        whole = guide is not None and guide.complete
        return self._counted(self.output.add(token, logits, last=whole))

    def _counted(self, events: list[Event]) -> list[Event]:
        job = self.job
        if job.first_token is None:
            job.first_token = time.monotonic()
        if self.output.finished:
            job.output_tokens += self.output.count
            if (reasoned := self.output.reasoning_count) is not None:
                job.reasoning_tokens = (job.reasoning_tokens or 0) + reasoned
            job.unfinished -= 1
            if not job.unfinished:
                events.append(job.usage())
        return events


def create_sequences(
    id: int, request: Generation, codec: PromptTokenizer, context: int
) -> list[Sequence]:
    """Tokenizes and checks a request. Only its grammar can refuse it after this."""
    job = SequenceGroup(id, request.choices, request.reuse_prefix, request=request)
    codec.check(request.logit_bias, "logit_bias")
    sequences: list[Sequence] = []
    for prompt in request.prompts:
        chat = isinstance(prompt, Conversation)
        tokens, expected = codec.read(request, prompt, limit=context - 1)
        if not tokens:
            raise empty_prompt("messages" if chat else "prompt")
        rules = None
        if request.tools or request.constrains_content:
            reasons = expected is not None and codec.dialect.reasons
            rules = rules_for(request, expected, codec.decode(tokens[-_TAIL:]), reasons=reasons)
            expected = expected and replace(expected, json=request.constrains_content)
        elif request.verbatim:
            expected = None
        job.input_tokens += len(tokens)
        limit = min(request.sampling.max_tokens or context, context - len(tokens))
        limit = 0 if request.prompt_only else limit
        echo = Echo(prompt, tokens, request.top_logprobs, codec) if request.echo else None
        sampler = functools.partial(_sampler, request, tokens)
        output = functools.partial(
            OutputProcessor,
            request=request,
            codec=codec,
            limit=limit,
            new_text=chat,
            expected=expected,
            echo=echo,
        )
        summary = sampler(0).summary_request(request.top_logprobs)
        for choice in range(request.n):
            sequence = Sequence(job, tokens, sampler, output, len(sequences), choice == 0, rules)
            sequence.scores, sequence.summary_request = echo.scores if echo else None, summary
            sequences.append(sequence)
    return sequences


def _sampler(request: Generation, prompt: list[int], index: int) -> Sampler:
    seed = None if request.seed is None else f"{request.seed}/{index % request.n}"
    return Sampler(request.sampling, request.logit_bias, prompt, random.Random(seed))
