"""Continuous batching: admit, plan, one forward pass, sample, emit."""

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
from tokenrig.inference.spec_decode import Guesses, SpecDecoder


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
        self.waiting = RequestQueue[Sequence](lambda sequence: sequence.job.id)
        # Oldest first.
        self.running: list[Sequence] = []
        # After a preemption, nobody is admitted until somebody has left.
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

    def cancel(self, job_id: int) -> None:
        self.waiting.drop(job_id)
        for sequence in [s for s in self.running if s.job.id == job_id]:
            self._retire(sequence)
        self._congested = False

    def step(self) -> None:
        if self.waiting and not (self._congested and self.running):
            self._admit()
        decodes, slices = policy.plan(self.running, self._batch_tokens)
        # While a prompt is being read, the batch has better uses.
        guesses = (
            self._spec_decoder.draft(self.running) if self._spec_decoder and not slices else {}
        )
        try:
            for batch in [decodes + slices] if self._backend.mixes else [decodes, slices]:
                # NaN in the first pass sends everyone back to wait.
                if batch := [entry for entry in batch if entry[0].lane >= 0]:
                    self._run(batch, guesses)
        except CacheFull:
            self._relieve()

    def _admit(self) -> None:
        cache, running = self._cache, self.running
        # Those who wait a step for a prefix keep their place in line, and their claim to a slot.
        followers: list[Sequence] = []
        while self.waiting and len(running) + len(followers) < self._slots:
            on_trial = running and running[-1].suspect
            if on_trial or not policy.has_budget(running, self._batch_tokens):
                break
            newcomer = self.waiting.first
            reuse = cache.reuse and newcomer.job.reuse_prefix
            match = self._match(newcomer) if reuse else NO_MATCH
            if reuse and (lead := policy.leader(newcomer, match, running)):
                leader, common = lead
                if not self._backend.rewinds and not policy.is_covered(leader.checkpoints, common):
                    leader.checkpoints.add(common)
                followers.append(self.waiting.take_first())
                continue
            if running and policy.cells_wanted(newcomer, match, running) > cache.room(match):
                break
            newcomer.begin(cache.open(match), match.length)
            running.append(self.waiting.take_first())
            if reuse and newcomer.scores is not None:
                self._scores.keep(newcomer.scores)
            if cache.reuse and not self._backend.rewinds:
                next_in_line = islice(self.waiting, self._slots)
                newcomer.checkpoints = policy.checkpoints(newcomer, match, next_in_line)
        self.waiting.put_first(*followers)

    def _match(self, newcomer: Sequence) -> Match:
        if newcomer.scores is not None:
            self._scores.fill(newcomer.scores)
        return self._cache.match(newcomer.tokens[: newcomer.first_scored + 1])

    def _run(self, batch: policy.Batch, guesses: Guesses) -> None:
        if not self._cache.make_room(sum(count for _, count in batch)):
            raise CacheFull
        slices = [sequence.piece(count, guesses.get(sequence, [])) for sequence, count in batch]
        rows = iter(self._backend.forward(slices))
        for (sequence, count), piece in zip(batch, slices, strict=True):
            self._cache.extend(sequence.lane, piece.tokens)
            sequence.computed += count
            if sequence.computed in sequence.checkpoints:
                sequence.checkpoints.remove(sequence.computed)
                self._cache.checkpoint(sequence.lane)
        own = zip(batch, slices, strict=True)
        self._sample([(s, list(islice(rows, piece.rows))) for (s, _), piece in own], guesses)

    def _sample(self, results: list[tuple[Sequence, list[Logits]]], guesses: Guesses) -> None:
        produced, invalid = [], None
        refused: dict[int, tuple[Sequence, GrammarFailed]] = {}
        for sequence, rows in results:
            guessed, before = guesses.get(sequence, []), sequence.computed
            events: list[Event] = []
            try:
                if sequence.scores is not None and not guessed:
                    sequence.scores.take(before - len(rows), rows)
                if not sequence.pending:
                    sequence.verify(rows[-1 - len(guessed) :], guessed, events)
            except GrammarFailed as error:
                refused[sequence.job.id] = sequence, error
            except TokenrigError as error:
                invalid = error
            if guessed:
                self._cache.rewind(sequence.lane, sequence.computed)
                self._drafted += len(guessed)
                self._accepted += sequence.computed - before
            if events:
                produced.append((sequence.job.id, events))
            if sequence.output.finished:
                self._retire(sequence)
        self._emit(Progress(produced, self.activity))
        for sequence, cause in refused.values():
            self._fail(sequence, cause)
        if invalid is not None:
            self._start_afresh(invalid)

    def _relieve(self) -> None:
        """Gives up the least that might let the next step fit."""
        if self._cache.drop_oldest() is not None:
            return
        newest = self.running[-1]
        if len(self.running) == 1:
            message = "The model's cache can't hold this request alone. Raise --cache-tokens."
            self._fail(newest, TokenrigError(message))
            return
        # Preempted. Its lane stays as an idle one, so only what gets evicted is computed again.
        self._retire(newest)
        self.waiting.put_first(newest)
        self._congested = True

    def _start_afresh(self, error: TokenrigError) -> None:
        """NaN in one lane's cells leaks into other lanes' attention, even once they are freed.

        So everyone is computed again, joining one at a time, newest first. Only a sequence that
        meets NaN once more, with nobody beside it, is to blame.
        """
        if len(self.running) == 1 and self.running[0].suspect:
            self._fail(self.running[0], error)
        for sequence in self.running.copy():
            self._retire(sequence)
            sequence.suspect, sequence.may_guess = True, False
            self.waiting.put_first(sequence)
        self._cache.wipe()

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence.lane)
        sequence.lane, sequence.proposer = -1, None
        self._congested = False

    def _fail(self, sequence: Sequence, error: TokenrigError) -> None:
        self.cancel(sequence.job.id)
        self._emit(Failed(sequence.job.id, Failure.of(error)))
