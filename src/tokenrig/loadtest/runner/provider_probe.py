"""Sends small probe requests to learn which form of request the server accepts.

If all of a run's requests have the same form, its first ones show whether probing is needed, so a
server that accepts them gets no probes. If a dataset's rows differ, a late row could be refused in
the middle of a level, so each kind of row is probed beforehand.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.plan import Plan
from tokenrig.loadtest.recording.reply_reader import Failed, Reply
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.runner.worker_pool import Lost, WorkerPool
from tokenrig.loadtest.sender import messages
from tokenrig.loadtest.sender.first_refusals import spelling_refusal
from tokenrig.loadtest.sender.refusals import pause_after
from tokenrig.loadtest.sender.token_budget import TokenBudget
from tokenrig.loadtest.workload.bodies import Bodies, Draft
from tokenrig.loadtest.workload.dataset_cache import DatasetCacheFolder
from tokenrig.protocol.upstream.negotiation import Negotiation, ProviderQuirks
from tokenrig.protocol.upstream.refusal_fixes import (
    CHANGES,
    NO_EFFORT,
    OLDER_LIMIT,
    Fields,
    with_limit,
    without,
)

# OpenAI's Responses API takes no lower limit.
PROBE_TOKENS = 16
# With a response_format of json_object, OpenAI wants that word in the prompt.
_TEXT = "JSON?"
_TEXT_FIELDS = (
    *("content", "text", "system", "instructions", "prompt", "input", "suffix", "output"),
    *("description", "reasoning_content", "reasoning"),
)
# These fields would make the reply longer, or refer to content that a probe leaves out.
_LEFT_OUT = ("n", "best_of", "min_tokens", "tool_choice", "documents")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_CHANGE_NAMES = frozenset(change.name for change in CHANGES)
_MOST_OUTLINES = 1024
_MOST_PROBES = 16

_LISTEN_S = 0.25
_MOST_ROUNDS = 5
_MOST_WAITS = 3


def probes_for(bodies: Bodies, rows: Iterable[Row]) -> list[Draft]:
    """Makes one probe for each distinct set of changes that the rows' requests might need."""
    outlines: set[Hashable] = set()
    probes: dict[tuple[str, ...], Draft] = {}
    for row in rows:
        # Building a request takes far longer than checking whether its row resembles an earlier
        # one.
        if (outline := _outline(row)) in outlines:
            continue
        outlines.add(outline)
        for history in _histories(row):
            probe = _shrunk(bodies.draft(row, Turn(), history))
            probes.setdefault(possible_changes(bodies.route, probe), probe)
        if len(outlines) == _MOST_OUTLINES:
            break
    return list(probes.values())[:_MOST_PROBES]


def possible_changes(route: str, draft: Draft, *, reasoning: bool = True) -> tuple[str, ...]:
    """The changes that a server might require. Only a `reasoning` model can need NO_EFFORT."""
    names = _CHANGE_NAMES if reasoning else _CHANGE_NAMES - {NO_EFFORT}
    return tuple(ProviderQuirks(needed=names).describe(route, draft.negotiable))


def _outline(row: Row) -> Hashable:
    """A key that is equal for rows of the same structure. It ignores most of their values."""
    names: set[Hashable] = {(name, value in (0, 1)) for name, value in row.fields.items()}
    systems = 0
    for turn in row.turns:
        for message in turn.messages:
            role, content = message.get("role"), message.get("content")
            systems += role == "system"
            names.add((role, content is None, *message))
            if isinstance(content, list):
                names.update(tuple(part) for part in content if isinstance(part, dict))
    return frozenset(names), systems > 1


def _histories(row: Row) -> Iterator[list[Fields]]:
    """The messages of the row's first turn, and of its last, which include all the others."""
    history: list[Fields] = []
    for number, turn in enumerate(row.turns):
        if number:
            history.append({"role": "assistant", "content": _TEXT})
        history += map(_without_media, turn.messages or [{"role": "user", "content": _TEXT}])
        if number in (0, len(row.turns) - 1):
            yield [*history]


def _without_media(message: Fields) -> Fields:
    if not isinstance(content := message.get("content"), list):
        return message
    texts = [part for part in content if isinstance(part, dict) and part.get("type") == "text"]
    return message | {"content": texts or _TEXT}


def _shrunk(draft: Draft) -> Draft:
    return Draft(*map(_shrunk_fields, draft))


def _shrunk_fields(fields: Fields) -> Fields:
    fields = with_limit(PROBE_TOKENS, without(_LEFT_OUT, fields))
    small = {name: _shrunk_value(name, value) for name, value in fields.items()}
    for name in ("prompt", "input"):
        # Token ids, or a batch of texts.
        if isinstance(given := small.get(name), list) and given and not isinstance(given[0], dict):
            small[name] = _TEXT
    return small


def _shrunk_value(name: str, value: Any) -> Any:
    match value:
        case str() if name in _TEXT_FIELDS:
            return value and _TEXT
        case str() if name == "arguments":
            return "{}"
        case list():
            return [_shrunk_value(name, item) for item in value[: 1 if name == "tools" else None]]
        case dict() if name == "schema":
            return _PARAMETERS | {"additionalProperties": False}
        case dict():
            small = {key: _shrunk_value(key, inner) for key, inner in value.items()}
            for key in small.keys() & {"parameters", "input_schema"}:
                closed = {"additionalProperties": False} if small.get("strict") else {}
                small |= {key: _PARAMETERS | closed, "name": "probe"}
            return small
    return value


class _Abandoned(Exception):
    """The run was stopped, or has lost its sender or used up its tokens."""


class Prober:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        worker_pool: WorkerPool,
        folder: Path,
        must_stop: Callable[[], bool],
    ) -> None:
        self._plan, self._settings, self._worker_pool, self._must_stop = (
            plan,
            settings,
            worker_pool,
            must_stop,
        )
        self._folder, self._bodies = folder, Bodies(settings, plan.target.address)
        self._route, self.quirks = self._bodies.route, self._bodies.quirks
        self._has_probed = False
        self._budget: TokenBudget | None = None
        # Maps a probe's first refusal to the final refusal, which no change to the request avoided.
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
        route, reasoning = self._route, self.quirks.reasoning
        return len({possible_changes(route, p, reasoning=reasoning) for p in self._probes}) > 1

    def adjustments(self) -> list[str]:
        """Describes the changes to the requests, except those that `--reasoning-model` asks for."""
        asked = ProviderQuirks(
            needed=frozenset([OLDER_LIMIT] if self._settings.reasoning_model else [])
        )
        clauses = (
            clause
            for probe in self._probes
            for clause in self.quirks.describe(self._route, probe.negotiable)
            if clause not in asked.describe(self._route, probe.negotiable)
        )
        return list(dict.fromkeys(clauses))

    def learn(self, tokens_left: int | None) -> int:
        """Sends the probes, at most once in a run, and returns the tokens that they cost."""
        if self._has_probed:
            return 0
        self._has_probed = True
        self._budget = budget = None if tokens_left is None else TokenBudget(tokens_left)
        try:
            for probe in self._probes:
                if not self._learn_from(probe):
                    break
        except _Abandoned:
            pass
        return budget.spent if budget else 0

    def dead_end(self, refusal: Failed) -> Failed | None:
        """The final refusal, if the probes showed that no change gets past this one."""
        return self._dead_ends.get(refusal)

    def _learn_from(self, probe: Draft) -> bool:
        """Retries one probe with changes. Returns whether the server can answer more probes."""
        known = self.quirks
        for _ in range(_MOST_ROUNDS):
            negotiation = Negotiation(known, self._route, probe.negotiable)
            refusals: dict[str, tuple[Failed, ProviderQuirks]] = {}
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
                    # The changes that the server asked for are kept. If the load is sent anyway, it
                    # then meets the refusal that matters.
                    first, _ = next(iter(refusals.values()))
                    self._dead_ends[first], self.quirks = refusals[negotiation.error.message]
                    return True
            self.quirks = negotiation.learnt(negotiation.as_sent())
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
        self._worker_pool.tell(
            self._worker_pool.alive[0], messages.Ask(self._plan.target.post_request(body))
        )
        while (exchange := self._listen(_LISTEN_S)) is None:
            pass
        if budget:
            budget.settle(charged, body, exchange)
        return exchange

    def _listen(self, seconds: float) -> Exchange | None:
        answer = None
        for _, report in self._worker_pool.listen(seconds):
            if isinstance(report, messages.Answer):
                answer = report.exchange
            elif isinstance(report, Lost):
                self.lost = report
        if self.lost or self._must_stop():
            raise _Abandoned
        return answer


def _rows(settings: Settings, folder: Path) -> Iterator[Row]:
    """The rows that the run can reach, each cut to the turns that will be sent."""
    if not (settings.dataset or settings.trace):
        yield Row((Turn(),))
        return
    dataset_cache = DatasetCacheFolder(folder).open()
    reach = len(dataset_cache.times_s)
    # With several senders, the rows are interleaved, and a sender that runs ahead of the others
    # reaches further. So the limit is known only for a single sender.
    if settings.processes == 1 and (settings.requests or settings.requests_per_user):
        each = (settings.requests_per_user or 0) * sum(settings.concurrency or ())
        levels = len(settings.loads())
        reach = min(reach, each + levels * ((settings.requests or 0) + settings.warmup))
    for row in map(dataset_cache.row, range(reach)):
        yield replace(row, turns=row.turns[: settings.turns]) if settings.turns else row
