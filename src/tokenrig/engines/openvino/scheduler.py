"""Admits sequences to the pipeline, which batches and samples, and turns its tokens into events."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tokenrig.backends.engine_info import Activity
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.core.events import Event, Usage
from tokenrig.core.requests import Generation
from tokenrig.engines.openvino.pipeline import BLOCK, NanSign, Pipeline, PipelineHandle, blocks
from tokenrig.inference import policy
from tokenrig.inference.messages import Failed, Progress
from tokenrig.inference.request_queue import RequestQueue
from tokenrig.inference.sequence import Sequence


@dataclass(eq=False)
class Entry:
    sequence: Sequence
    request: Generation
    chance: random.Random
    # The entry whose prompt it waits for. The pipeline looks for a cached prefix only on admission.
    leader: "Entry | None" = None
    # Whether NaN logits would have given its last token too.
    doubtful: bool = False
    # Whether its next token is drawn again, greedily, which tells NaN for sure.
    verifying: bool = False

    @property
    def unread(self) -> bool:
        return self.sequence.computed == 0


class PipelineScheduler:
    def __init__(
        self, pipeline: Pipeline, settings: ModelSettings, emit: Callable[[Progress | Failed], None]
    ) -> None:
        self._pipeline = pipeline
        self._settings = settings
        self._emit = emit
        self._waiting = RequestQueue[Entry](lambda entry: entry.sequence.group.id)
        # Oldest first.
        self._running: dict[Entry, PipelineHandle] = {}
        # After the pipeline has dropped sequences, they run one at a time until one has ended.
        self._congested = False

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting) or self._pipeline.busy

    @property
    def activity(self) -> Activity:
        used = self._pipeline.used_blocks * BLOCK if self._running else 0
        return Activity(len(self._running), len(self._waiting), used)

    def add(self, sequences: list[Sequence]) -> None:
        for index, sequence in enumerate(sequences):
            request = sequence.group.request
            assert request is not None
            seed = None if request.seed is None else f"{request.seed}/{index % request.n}"
            sequence.tokens = sequence.tokens.copy()
            self._waiting.extend([Entry(sequence, request, random.Random(seed))])

    def cancel(self, request_id: int) -> None:
        self._waiting.drop(request_id)
        for entry in [e for e in self._running if e.sequence.group.id == request_id]:
            self._retire(entry)

    def step(self) -> None:
        if self._waiting:
            self._admit()
        if self._pipeline.busy:
            self._pipeline.step()
        produced: list[tuple[int, list[Event]]] = []
        failed: list[tuple[Entry, TokenrigError]] = []
        dropped: list[Entry] = []
        for entry, handle in list(self._running.items()):
            drawn, was_verifying = handle.read(), entry.verifying
            try:
                if events := _events(entry, handle.nan_sign, drawn):
                    produced.append((entry.sequence.group.id, events))
            except TokenrigError as error:
                failed.append((entry, error))
            if entry.sequence.output.finished:
                self._retire(entry)
            elif entry.verifying != was_verifying:
                self._retire(entry)
                self._waiting.put_first(entry)
            elif not drawn and handle.dropped:
                dropped.append(entry)
        self._emit(Progress(produced, self.activity))
        if dropped:
            self._requeue(dropped)
        for entry, cause in failed:
            self._fail(entry, cause)

    def _admit(self) -> None:
        running, settings = self._running, self._settings
        slots = 1 if self._congested else settings.slots
        # A follower waits for a shared prefix. It keeps its place in the queue, and a slot is held
        # for it.
        followers: list[Entry] = []
        while self._waiting and len(running) + len(followers) < slots:
            candidate = self._waiting.first
            if not policy.has_budget([e.sequence for e in running], settings.batch_tokens):
                break
            if running and not self._has_room(candidate):
                break
            self._waiting.take_first()
            if settings.prefix_cache and self._follows(candidate):
                followers.append(candidate)
            elif (error := self._start(candidate)) is not None:
                self._waiting.put_first(*followers)
                self._fail(candidate, error)
                return
        self._waiting.put_first(*followers)

    def _has_room(self, candidate: Entry) -> bool:
        """Reserves a spare block for each reply, so that admitting doesn't lead to preempting."""
        unread = [candidate, *(entry for entry in self._running if entry.unread)]
        wanted = sum(blocks(len(entry.sequence.tokens)) for entry in unread) + len(self._running)
        return self._pipeline.used_blocks + wanted < self._pipeline.blocks

    def _follows(self, candidate: Entry) -> bool:
        """Whether it should wait for a running sequence to compute a prefix that they share.

        It waits only once, or else all prompts that share a system prompt would be read one by one.
        """
        start = candidate.sequence.tokens[: 2 * BLOCK]
        if candidate.leader is None and len(start) == 2 * BLOCK:
            alike = (e for e in self._running if e.sequence.tokens[: len(start)] == start)
            candidate.leader = next(alike, None)
        leader = candidate.leader
        return leader is not None and leader.unread and leader in self._running

    def _start(self, entry: Entry) -> TokenrigError | None:
        sequence, request = entry.sequence, entry.request
        greedy = msgspec.structs.replace(request.sampling, temperature=0)
        try:
            self._running[entry] = self._pipeline.add(
                sequence.tokens,
                greedy if entry.verifying else request.sampling,
                limit=sequence.output.limit - sequence.output.count,
                seed=entry.chance.getrandbits(32),
                scored=request.top_logprobs is not None,
            )
        except TokenrigError as error:
            return error
        sequence.computed = 0
        sequence.group.started = sequence.group.started or time.monotonic()
        return None

    def _requeue(self, dropped: list[Entry]) -> None:
        """Puts dropped sequences back in the queue. Each resumes from the tokens that it has."""
        if self._congested:
            message = "The model's cache can't hold this request alone. Raise --cache-tokens."
            self._fail(dropped[0], TokenrigError(message))
            return
        for entry in reversed(dropped):
            del self._running[entry]
            self._waiting.put_first(entry)
        self._congested = True

    def _retire(self, entry: Entry) -> None:
        self._running.pop(entry).cancel()
        entry.leader, self._congested = None, False

    def _fail(self, entry: Entry, error: TokenrigError) -> None:
        self.cancel(entry.sequence.group.id)
        self._emit(Failed(entry.sequence.group.id, Failure.of(error)))


def _events(entry: Entry, nan_sign: NanSign, drawn: list[tuple[int, float]]) -> list[Event]:
    """Stops early if `entry.verifying` changes, since the entry must then start again."""
    sequence, events = entry.sequence, list[Event]()
    for token, logprob in drawn:
        looks_nan = nan_sign.matches(token, logprob)
        if looks_nan and nan_sign.conclusive:
            message = "The model computed NaN logits. Try other weights, or cache_type = 'f32'."
            raise TokenrigError(message, code="invalid_logits")
        # Verifying restarts the sequence, which is slow. NaN persists, so that waits for a second
        # suspicious token, unless the reply would end first.
        if looks_nan and (entry.doubtful or sequence.output.would_end(token)):
            entry.verifying = True
            break
        entry.doubtful = looks_nan
        sequence.computed = len(sequence.tokens)
        events += sequence.accept(token, logprob)
        if sequence.output.finished or entry.verifying:
            entry.verifying = False
            break
    if events and isinstance(events[-1], Usage):
        # The pipeline doesn't say how much of a prompt it had cached.
        events[-1] = msgspec.structs.replace(events[-1], cached_tokens=None)
    return events
