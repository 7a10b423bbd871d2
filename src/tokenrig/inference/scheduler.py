"""The continuous batching scheduler.

Each step admits waiting sequences, plans a batch, runs a forward pass, samples, and emits events.
The decisions are made in `policy.py`, and the KV cache is tracked in `kv_cache.py`.
"""

from collections.abc import Callable, Iterable
from itertools import islice

from tokenrig.backends.backend import Backend, CacheFull, Logits
from tokenrig.backends.engine_info import Activity
from tokenrig.core.errors import Failure, TokenrigError
from tokenrig.core.events import Event
from tokenrig.inference import policy
from tokenrig.inference.kv_cache import NO_MATCH, Match, PrefixCache
from tokenrig.inference.messages import Failed, Progress
from tokenrig.inference.prompt_logprobs import RecentScores
from tokenrig.inference.request_queue import RequestQueue
from tokenrig.inference.sampling import GrammarFailed
from tokenrig.inference.sequence import Sequence
from tokenrig.inference.spec_decode import Drafts, SpecDecoder


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        cache: PrefixCache,
        emit: Callable[[Progress | Failed], None],
        *,
        slots: int,
        batch_tokens: int,
        speculation: bool = False,
    ) -> None:
        self._backend = backend
        self._cache = cache
        self._emit = emit
        self._slots = slots
        self._batch_tokens = batch_tokens
        speculates = speculation and backend.rewinds
        self._spec_decoder = SpecDecoder(backend, cache, batch_tokens) if speculates else None
        self._drafted = self._accepted = 0
        self._scores = RecentScores(backend.capacity)
        self.waiting = RequestQueue[Sequence](lambda sequence: sequence.group.id)
        # Oldest first.
        self.running: list[Sequence] = []
        # After a preemption, no sequence is admitted until another has finished or been cancelled.
        self._congested = False

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def activity(self) -> Activity:
        counts = (self._cache.used, self._drafted, self._accepted)
        return Activity(len(self.running), len(self.waiting), *counts)

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.waiting.extend(sequences)

    def cancel(self, request_id: int) -> None:
        self.waiting.drop(request_id)
        for sequence in [s for s in self.running if s.group.id == request_id]:
            self._retire(sequence)
        self._congested = False

    def step(self) -> None:
        if self.waiting and not (self._congested and self.running):
            self._admit()
        decodes, slices = policy.plan(self.running, self._batch_tokens)
        # There are no drafts during a prefill, which makes better use of the batch's tokens.
        drafts = self._spec_decoder.draft(self.running) if self._spec_decoder and not slices else {}
        try:
            for batch in [decodes + slices] if self._backend.mixes else [decodes, slices]:
                # If the first pass gave NaN, its recovery has put every sequence back in the queue.
                if batch := [entry for entry in batch if entry[0].seq_id >= 0]:
                    self._run(batch, drafts)
        except CacheFull:
            self._evict_or_preempt()

    def _admit(self) -> None:
        cache, running = self._cache, self.running
        # A follower waits for a running sequence to compute a prefix that they share. It keeps its
        # place in the queue, and a slot is held for it.
        followers: list[Sequence] = []
        while self.waiting and len(running) + len(followers) < self._slots:
            isolating = running and running[-1].suspect
            if isolating or not policy.has_budget(running, self._batch_tokens):
                break
            candidate = self.waiting.first
            reuse = cache.reuse and candidate.group.reuse_prefix
            match = self._match(candidate) if reuse else NO_MATCH
            if reuse and (lead := policy.leader(candidate, match, running)):
                leader, common = lead
                if not self._backend.rewinds and not policy.is_covered(leader.checkpoints, common):
                    leader.checkpoints.add(common)
                followers.append(self.waiting.take_first())
                continue
            if running and policy.cells_wanted(candidate, match, running) > cache.room(match):
                break
            candidate.begin(cache.open(match), match.length)
            running.append(self.waiting.take_first())
            if reuse and candidate.scores is not None:
                self._scores.keep(candidate.scores)
            if cache.reuse and not self._backend.rewinds:
                next_waiting = islice(self.waiting, self._slots)
                candidate.checkpoints = policy.checkpoints(candidate, match, next_waiting)
        self.waiting.put_first(*followers)

    def _match(self, candidate: Sequence) -> Match:
        if candidate.scores is not None:
            self._scores.fill(candidate.scores)
        return self._cache.match(candidate.tokens[: candidate.first_scored + 1])

    def _run(self, batch: policy.Batch, drafts: Drafts) -> None:
        if not self._cache.make_room(sum(count for _, count in batch)):
            raise CacheFull
        slices = [sequence.piece(count, drafts.get(sequence, [])) for sequence, count in batch]
        rows = iter(self._backend.forward(slices))
        for (sequence, count), piece in zip(batch, slices, strict=True):
            self._cache.extend(sequence.seq_id, piece.tokens)
            sequence.computed += count
            if sequence.computed in sequence.checkpoints:
                sequence.checkpoints.remove(sequence.computed)
                self._cache.checkpoint(sequence.seq_id)
        own = zip(batch, slices, strict=True)
        self._sample([(s, list(islice(rows, piece.rows))) for (s, _), piece in own], drafts)

    def _sample(self, results: list[tuple[Sequence, list[Logits]]], drafts: Drafts) -> None:
        produced, invalid = [], None
        refused: dict[int, tuple[Sequence, GrammarFailed]] = {}
        for sequence, rows in results:
            drafted, before = drafts.get(sequence, []), sequence.computed
            events: list[Event] = []
            try:
                if sequence.scores is not None and not drafted:
                    sequence.scores.take(before - len(rows), rows)
                if not sequence.pending:
                    sequence.verify(rows[-1 - len(drafted) :], drafted, events)
            except GrammarFailed as error:
                refused[sequence.group.id] = sequence, error
            except TokenrigError as error:
                invalid = error
            if drafted:
                self._cache.rewind(sequence.seq_id, sequence.computed)
                self._drafted += len(drafted)
                self._accepted += sequence.computed - before
            if events:
                produced.append((sequence.group.id, events))
            if sequence.output.finished:
                self._retire(sequence)
        self._emit(Progress(produced, self.activity))
        for sequence, cause in refused.values():
            self._fail(sequence, cause)
        if invalid is not None:
            self._recover_from_nan(invalid)

    def _evict_or_preempt(self) -> None:
        """Frees KV cells: evicts an idle sequence if there is one, or else preempts the newest."""
        if self._cache.drop_oldest() is not None:
            return
        newest = self.running[-1]
        if len(self.running) == 1:
            message = "The model's cache can't hold this request alone. Raise --cache-tokens."
            self._fail(newest, TokenrigError(message))
            return
        # The preempted sequence's tokens stay cached, so only what gets evicted is recomputed.
        self._retire(newest)
        self.waiting.put_first(newest)
        self._congested = True

    def _recover_from_nan(self, error: TokenrigError) -> None:
        """Wipes the cache and requeues every running sequence, to find the one that causes NaN.

        NaN in one sequence's KV cells leaks into the attention of others, even after the cells are
        freed. So all are recomputed, joining one at a time, newest first. A sequence fails only if
        it gives NaN again while it runs alone.
        """
        if len(self.running) == 1 and self.running[0].suspect:
            self._fail(self.running[0], error)
        for sequence in self.running.copy():
            self._retire(sequence)
            sequence.suspect, sequence.may_draft = True, False
            self.waiting.put_first(sequence)
        self._cache.wipe()

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence.seq_id)
        sequence.seq_id, sequence.proposer = -1, None
        self._congested = False

    def _fail(self, sequence: Sequence, error: TokenrigError) -> None:
        self.cancel(sequence.group.id)
        self._emit(Failed(sequence.group.id, Failure.of(error)))
