"""Coordinates the senders in each stage (a level or its warm-up).

It also keeps the state that carries over between stages, such as the tokens spent.
"""

import time
from array import array
from collections.abc import Callable, Iterable, Mapping

import msgspec

from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.capacity.early_stop import EarlyStop
from tokenrig.loadtest.exchange import SECOND
from tokenrig.loadtest.recording.recorder import Recorder, RecorderThread, StageTotals
from tokenrig.loadtest.recording.reply_reader import Failed
from tokenrig.loadtest.result import Settings, describe_load
from tokenrig.loadtest.runner.provider_probe import Prober
from tokenrig.loadtest.runner.watcher import Progress, Stage, Watcher
from tokenrig.loadtest.runner.worker_pool import Lost, WorkerPool
from tokenrig.loadtest.sender import messages

LISTEN_S = 0.25


class Stages:
    def __init__(
        self,
        worker_pool: WorkerPool,
        recorder: Recorder,
        settings: Settings,
        watcher: Watcher,
        must_stop: Callable[[], bool],
        prober: Prober,
        on_learnt: Callable[[], None],
    ) -> None:
        self._prober, self._on_learnt = prober, on_learnt
        self._has_restarted = False
        self._worker_pool, self._recorder, self.settings = worker_pool, recorder, settings
        self._watcher, self._must_stop = watcher, must_stop
        self._trusted = False
        self._most_levels = len(settings.loads())
        self._early_stop: EarlyStop | None = None
        self._first_place = self._paused_until = 0
        self.rows_reached = self.tokens_spent = 0
        # Why the run can't go on: the token cap, the server's refusal, or a fault of our own.
        self.out_of_tokens = False
        self.refusal: Failed | None = None
        self.error: str | None = None
        # A warning for each sender that the run went on without.
        self.losses: list[str] = []
        # These describe the latest stage.
        self.lost_load = False
        self.lags_ms = array("d")
        self.cpu_share: float | None = None

    @property
    def may_go_on(self) -> bool:
        return not (self.out_of_tokens or self.refusal or self.error or self._must_stop())

    @property
    def left_early(self) -> bool:
        return self._early_stop is not None and self._early_stop.left_for is not None

    def adopt(self, settings: Settings, most_levels: int, early_stop: EarlyStop) -> None:
        """Replaces the settings, since each level of a search has its own load and length."""
        self.settings, self._most_levels, self._early_stop = settings, most_levels, early_stop

    def rest_until(self, moment_s: float) -> None:
        self._paused_until = max(self._paused_until, round(moment_s * SECOND))
        self._wait_out_refusals()

    def perform(self, level: int, *, warmup: bool) -> None:
        self._wait_out_refusals()
        if self._prober.requests_differ:
            self._learn(self._describe(level, warmup))
        early_stop = None if warmup else self._early_stop
        self._recorder.tally = StageTotals(early_stop.ended if early_stop else None)
        self.lost_load, stage = False, self._describe(level, warmup)
        endings = None if self.may_go_on else [messages.Done()]
        with RecorderThread(self._recorder) as background:
            try:
                while endings is None:
                    endings = self._follow(
                        self._order(level, warmup), stage, background, early_stop
                    )
            finally:
                self._watcher.stage_ended()
        reached = max(done.rows_reached for done in endings)
        self._first_place = reached if warmup else 0
        self.rows_reached += reached if self.settings.dataset else 0
        self.tokens_spent += sum(done.tokens_spent for done in endings)
        self.out_of_tokens = any(done.out_of_tokens for done in endings)
        self._paused_until = max(done.paused_until for done in endings)
        self.lags_ms = array("d", b"".join(done.lags_ms for done in endings))
        self.cpu_share = max(filter(None, (done.cpu_share for done in endings)), default=None)

    def _learn(self, stage: Stage) -> None:
        cap, prober = self.settings.max_total_tokens, self._prober
        self.tokens_spent += prober.learn(None if cap is None else cap - self.tokens_spent)
        if prober.lost:
            self._note_loss(prober.lost, stage, with_load=False)
            prober.lost = None
        self._on_learnt()

    def _start_again(
        self, refusal: Failed, endings: list[messages.Done], stage: Stage
    ) -> list[messages.Done] | None:
        """Probes the server after a stage's first requests were all refused.

        Returns None if the stage should run again.
        """
        self._has_restarted = True
        self.tokens_spent += sum(done.tokens_spent for done in endings)
        self._paused_until = max(done.paused_until for done in endings)
        self._watcher.stage_ended()
        self._learn(stage)
        self.refusal = self._prober.dead_end(refusal)
        self._wait_out_refusals()
        return None if self.may_go_on else [messages.Done()]

    def _wait_out_refusals(self) -> None:
        if (left_s := (self._paused_until - time.monotonic_ns()) / SECOND) > 1:
            self._watcher.waiting(left_s)
        while self.may_go_on and (left := self._paused_until - time.monotonic_ns()) > 0:
            time.sleep(min(LISTEN_S, left / SECOND))

    def _order(self, level: int, warmup: bool) -> dict[int, int | None]:
        """Tells senders to prepare. Returns those that take part, each with its token budget."""
        settings = self.settings
        users, rate = settings.loads()[level]
        if warmup and not rate:
            # A trace is warmed up by one user.
            users = users or 1
        requests = settings.warmup if warmup else settings.requests
        senders = self._worker_pool.alive[
            : min(filter(None, (settings.processes, users, requests)))
        ]
        seats = min(filter(None, (users or len(senders), requests)))
        cap, allowances = settings.max_total_tokens, {}
        for place, sender in enumerate(senders):
            share = messages.Share(place, len(senders), seats)
            allowances[sender] = None if cap is None else share.of(max(0, cap - self.tokens_spent))
            order = messages.Prepare(
                settings=msgspec.json.encode(settings),
                level=level,
                warmup=warmup,
                share=share,
                first_place=self._first_place,
                first_row=self.rows_reached,
                tokens_left=allowances[sender],
                trusted=self._trusted,
                most_levels=self._most_levels,
                tell_pending=self._early_stop is not None,
                quirks=self._prober.quirks,
                may_restart=not (self._trusted or self._has_restarted) and self._prober.can_learn,
            )
            self._worker_pool.tell(sender, order)
        return allowances

    def _describe(self, level: int, warmup: bool) -> Stage:
        settings = self.settings
        users, rate = settings.loads()[level]
        label = describe_load(users, rate)
        if warmup:
            return Stage(label, warmup, settings.warmup, None)
        requests = settings.requests or (settings.requests_per_user or 0) * (users or 0)
        return Stage(label, warmup, requests or None, settings.duration_s)

    def _follow(
        self,
        senders: Mapping[int, int | None],
        stage: Stage,
        background: RecorderThread,
        early_stop: EarlyStop | None,
    ) -> list[messages.Done] | None:
        """Runs a stage and returns the senders' final reports.

        None means that it must start again, because a sender was lost or the requests were changed.
        """
        endings: dict[int, messages.Done] = {}
        pulses: dict[int, messages.SenderProgress] = {}
        doubts: dict[int, Failed] = {}
        refused: dict[int, Failed] = {}
        ready, start, stopping, misdealt = 0, None, False, False
        underway = restarting = False
        while len(endings) < len(senders):
            for sender, report in self._worker_pool.listen(LISTEN_S):
                match report:
                    case messages.Ready():
                        ready += 1
                    case messages.Accepted():
                        self._trusted = True
                        self._tell_all(senders, messages.AcceptedElsewhere())
                    case messages.LastingRefusal():
                        doubts[sender] = report.refusal
                    case messages.Refused():
                        refused[sender] = report.refusal
                    case messages.Underway() if not underway:
                        underway = True
                        self._tell_all(senders, report)
                    case messages.SenderProgress():
                        pulses[sender] = report
                    case messages.Echo():
                        self._watcher.echo(report.data, last=report.last)
                    case messages.Done():
                        endings[sender] = report
                        self.error = self.error or report.error
                    case Lost():
                        at_work = sender in senders and sender not in endings
                        self._note_loss(report, stage, with_load=at_work and start is not None)
                        if at_work:
                            misdealt = misdealt or start is None
                            # A sender that is disconnected but alive may still spend its whole
                            # budget.
                            spent = 0 if start is None else senders[sender] or 0
                            endings[sender] = messages.Done(tokens_spent=spent)
            self.error = self.error or self._worker_pool.error
            if doubts and not self._trusted and len(doubts.keys() | endings.keys()) >= len(senders):
                self.refusal = next(iter(doubts.values()))
            try:
                background.check()
            except TokenrigError as error:
                self.error = self.error or error.message
            all_refused = refused and len(refused.keys() | endings.keys()) >= len(senders)
            if not stopping and (misdealt or not self.may_go_on):
                stopping = True
                self._tell_all(senders, messages.Stop())
            elif all_refused and not (stopping or underway):
                stopping = restarting = True
                self._tell_all(senders, messages.Stop(discard=True))
            elif start is None and ready == len(senders) and not stopping:
                self._watcher.stage_began(stage)
                start = self._worker_pool.go(senders)
            elif start is not None:
                started = sum(pulse.started for pulse in pulses.values())
                in_flight = sum(
                    p.in_flight for sender, p in pulses.items() if sender not in endings
                )
                elapsed_s = max(0, time.monotonic_ns() - start) / SECOND
                self._watcher.progress(
                    Progress(elapsed_s, started, in_flight, self._recorder.tally)
                )
                going = [pulse for sender, pulse in pulses.items() if sender not in endings]
                pending = (request for pulse in going for request in pulse.pending)
                if early_stop and going and not stopping:
                    stopping = early_stop.should_leave(elapsed_s, started, pending)
                    if stopping:
                        self._tell_all(senders, messages.Stop())
        if restarting:
            return self._start_again(refused[min(refused)], list(endings.values()), stage)
        return None if misdealt and self.may_go_on else list(endings.values())

    def _note_loss(self, lost: Lost, stage: Stage, *, with_load: bool) -> None:
        if not (self._worker_pool.is_redundant and self._worker_pool.alive):
            self.error = self.error or lost.cause
            return
        self.lost_load = self.lost_load or with_load
        said = [f"At {stage.label}, a sender was lost.", lost.cause]
        if with_load:
            said.append("Its requests in flight and the rest of its load there are missing.")
            if self.settings.max_total_tokens:
                said.append("Its whole share of --max-total-tokens counts as spent.")
        self.losses.append(" ".join([*said, "Levels that begin later are dealt among the others."]))

    def _tell_all(self, senders: Iterable[int], order: messages.Order) -> None:
        for sender in senders:
            self._worker_pool.tell(sender, order)
