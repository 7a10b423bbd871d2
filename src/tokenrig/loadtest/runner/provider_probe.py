"""Learns how the server wants a run's requests spelt, before any of them is measured.

Where all of a run's requests are spelt alike, its first ones show whether there is anything to
learn, and a server that accepts them is sent nothing else. Where a dataset's rows differ, a late
row could be refused in the middle of a level, so each kind is tried beforehand.
"""

import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.plan import Plan
from tokenrig.loadtest.recording.reply_reader import Failed, Reply
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.runner.provider_probe_probes import (
    PROBE_TOKENS,
    possible_changes,
    probes_for,
)
from tokenrig.loadtest.runner.worker_pool import Crew, Lost
from tokenrig.loadtest.sender import messages
from tokenrig.loadtest.sender.first_requests import spelling_refusal
from tokenrig.loadtest.sender.refusals import pause_after
from tokenrig.loadtest.sender.token_budget import Budget
from tokenrig.loadtest.workload.bodies import Bodies, Draft
from tokenrig.loadtest.workload.dataset_cache import DeckFolder
from tokenrig.protocol.upstream.changes import OLDER_LIMIT
from tokenrig.protocol.upstream.negotiation import Dialect, Negotiation

_LISTEN_S = 0.25
_MOST_ROUNDS = 5
_MOST_WAITS = 3


class _Abandoned(Exception):
    """The run was stopped, or has lost its sender or used up its tokens."""


class Prober:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        crew: Crew,
        folder: Path,
        must_stop: Callable[[], bool],
    ) -> None:
        self._plan, self._settings, self._crew, self._must_stop = plan, settings, crew, must_stop
        self._folder, self._bodies = folder, Bodies(settings, plan.target.address)
        self._route, self.dialect = self._bodies.route, self._bodies.dialect
        self._has_probed = False
        self._budget: Budget | None = None
        # From a probe's first refusal to the one that no spelling got past.
        self._dead_ends: dict[Failed, Failed] = {}
        # A sender that died while it sent a probe.
        self.lost: Lost | None = None

    @cached_property
    def _probes(self) -> list[Draft]:
        rows = takewhile(lambda _: not self._must_stop(), _rows(self._settings, self._folder))
        return probes_for(self._bodies, rows)

    @property
    def can_learn(self) -> bool:
        return any(possible_changes(self._route, probe) for probe in self._probes)

    @property
    def requests_differ(self) -> bool:
        route, reasoning = self._route, self.dialect.reasoning
        return len({possible_changes(route, p, reasoning=reasoning) for p in self._probes}) > 1

    def adjustments(self) -> list[str]:
        """What is changed in the requests, but for what `--reasoning-model` itself asks for."""
        asked = Dialect(needed=frozenset([OLDER_LIMIT] if self._settings.reasoning_model else []))
        clauses = (
            clause
            for probe in self._probes
            for clause in self.dialect.describe(self._route, probe.negotiable)
            if clause not in asked.describe(self._route, probe.negotiable)
        )
        return list(dict.fromkeys(clauses))

    def learn(self, tokens_left: int | None) -> int:
        """Sends the probes, once in a run. Gives the tokens that they cost."""
        if self._has_probed:
            return 0
        self._has_probed = True
        self._budget = budget = None if tokens_left is None else Budget(tokens_left)
        try:
            for probe in self._probes:
                if not self._learn_from(probe):
                    break
        except _Abandoned:
            pass
        return budget.spent if budget else 0

    def dead_end(self, refusal: Failed) -> Failed | None:
        """Why a load that met this refusal can't be served, if the probes have shown that."""
        return self._dead_ends.get(refusal)

    def _learn_from(self, probe: Draft) -> bool:
        """Says whether the server is in a state to answer more probes."""
        known = self.dialect
        for _ in range(_MOST_ROUNDS):
            negotiation = Negotiation(known, self._route, probe.negotiable)
            refusals: dict[str, tuple[Failed, Dialect]] = {}
            while True:
                exchange = self._send(msgspec.json.encode(probe.joined(negotiation.body)))
                reply = Reply(exchange, self._settings.endpoint)
                if reply.failure is None:
                    break
                error = spelling_refusal(exchange, reply, self._plan.secrets)
                if error is None:
                    return exchange.accepted or exchange.status in (400, 422)
                refusals.setdefault(error.message, (reply.failure, negotiation.as_sent()))
                if not negotiation.retry_after(error):
                    # The changes that the server named are kept, so that a load which is tried
                    # all the same meets the refusal that matters.
                    first, _ = next(iter(refusals.values()))
                    self._dead_ends[first], self.dialect = refusals[negotiation.error.message]
                    return True
            self.dialect = negotiation.learnt(negotiation.as_sent())
            learnt = negotiation.learnt(known)
            # After several tries, some changes may have been needless. Another round drops them.
            proved = learnt.spell(self._route, probe.negotiable) == negotiation.body
            stuck = (learnt.needed, learnt.suspected) == (known.needed, known.suspected)
            if proved or stuck or negotiation.retries == 1:
                break
            known = learnt
        return True

    def _send(self, body: bytes) -> Exchange:
        exchange = self._send_once(body)
        for _ in range(_MOST_WAITS):
            if exchange.status != 429:
                break
            until = time.monotonic() + min(pause_after(exchange), self._settings.timeout_s)
            while (left_s := until - time.monotonic()) > 0:
                self._listen(min(left_s, _LISTEN_S))
            exchange = self._send_once(body)
        return exchange

    def _send_once(self, body: bytes) -> Exchange:
        budget = self._budget
        charged = budget.charge(body, PROBE_TOKENS) if budget else 0
        if charged is None or self._must_stop():
            raise _Abandoned
        self._crew.tell(self._crew.alive[0], messages.Ask(self._plan.target.post_request(body)))
        while (exchange := self._listen(_LISTEN_S)) is None:
            pass
        if budget:
            budget.settle(charged, body, exchange)
        return exchange

    def _listen(self, seconds: float) -> Exchange | None:
        answer = None
        for _, report in self._crew.listen(seconds):
            if isinstance(report, messages.Answer):
                answer = report.exchange
            elif isinstance(report, Lost):
                self.lost = report
        if self.lost or self._must_stop():
            raise _Abandoned
        return answer


def _rows(settings: Settings, folder: Path) -> Iterator[Row]:
    """Those that the run can reach, with the turns that it plays."""
    if not (settings.dataset or settings.trace):
        yield Row((Turn(),))
        return
    deck = DeckFolder(folder).open()
    reach = len(deck.times_s)
    # Senders take rows in strides, so one that runs ahead of the others reaches further.
    if settings.processes == 1 and (settings.requests or settings.requests_per_user):
        each = (settings.requests_per_user or 0) * sum(settings.concurrency or ())
        levels = len(settings.loads())
        reach = min(reach, each + levels * ((settings.requests or 0) + settings.warmup))
    for row in map(deck.row, range(reach)):
        yield replace(row, turns=row.turns[: settings.turns]) if settings.turns else row
