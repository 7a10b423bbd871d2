"""Turns a stage's rows into conversations, and builds each one's requests turn by turn."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.recording.reply_reader import Reply
from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.workload.bodies import Bodies
from tokenrig.loadtest.workload.dataset_cache import DatasetCache, holds_prompt
from tokenrig.loadtest.workload.synthetic import DEFAULT_INPUT_TOKENS, SyntheticPrompts

_PREPARED_BYTES = 32 * 2**20


class RowSource:
    def __init__(
        self,
        settings: Settings,
        synthetic: SyntheticPrompts,
        dataset_cache: DatasetCache | None,
        level: int,
        first_place: int = 0,
        first_row: int = 0,
    ) -> None:
        self._settings, self._synthetic, self._dataset_cache, self._level = (
            settings,
            synthetic,
            dataset_cache,
            level,
        )
        self._first_place, self._first_row = first_place, first_row
        self._shared = settings.prefix_tokens or 0
        self._prefix = synthetic.prefix(level, self._shared) if self._shared else None

    def row(self, index: int) -> Row:
        """Returns a row, with a prompt filled in for every turn that lacks one."""
        most = self._settings.turns
        if self._dataset_cache is None:
            row = Row((Turn(),) * (most or 1))
        else:
            row = self._dataset_cache.row(self._first_row + index)
            if holds_prompt(row):
                return row
        first = (self._first_place + index) * (most or 1)
        turns = (
            turn if turn.messages else replace(turn, messages=self._make_up(turn, first, number))
            for number, turn in enumerate(row.turns[:most])
        )
        return replace(row, turns=tuple(turns))

    def _make_up(self, turn: Turn, first_place: int, number: int) -> list[dict[str, Any]]:
        settings, level, place = self._settings, self._level, first_place + number
        if turn.input_tokens:
            texts = self._synthetic.blocks(turn.blocks, turn.input_tokens, turn.block_tokens)
            if (rest := turn.input_tokens - turn.block_tokens * len(texts)) > 0:
                texts.append(self._synthetic.text(level, place, rest, rest))
            return [_said("user", " ".join(texts))]
        if settings.prompt is not None:
            return [_said("user", settings.prompt)]
        least = settings.input_tokens or DEFAULT_INPUT_TOKENS
        most = settings.input_tokens_max or least
        text = self._synthetic.text(level, place, least - self._shared, most - self._shared)
        opening = [_said("system", self._prefix)] if self._prefix and number == 0 else []
        return [*opening, _said("user", text)]


def _said(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text}


class Conversation:
    """A conversation in progress. `body` is always its next request."""

    def __init__(self, index: int, row: Row, bodies: Bodies) -> None:
        self.index = index
        self.turn = 0
        self.turns = len(row.turns)
        self.body, self.max_tokens = bodies.make(row, row.turns[0], row.turns[0].messages)
        if self.turns > 1:
            self._row, self._bodies, self._messages = row, bodies, row.turns[0].messages

    def go_on(self, exchange: Exchange) -> bool:
        """Adds the reply and builds the next request. Returns False if the conversation is over."""
        if self.turn + 1 == self.turns:
            return False
        reply = Reply(exchange, self._bodies.endpoint)
        if reply.failure:
            return False
        reply = reply.choices()[0]
        # The load tester can't run tools, so a tool call ends the conversation.
        if any(chunk.tool_calls for chunk in reply.chunks):
            return False
        self.turn += 1
        turn = self._row.turns[self.turn]
        answer = {"role": "assistant", "content": "".join(chunk.text for chunk in reply.chunks)}
        self._messages = [*self._messages, answer, *turn.messages]
        self.body, self.max_tokens = self._bodies.make(self._row, turn, self._messages)
        return True


class ConversationQueue:
    """A queue of conversations. Those not prepared in advance are built when they are taken."""

    def __init__(self, script: RowSource, bodies: Bodies, indexes: Iterator[int]) -> None:
        self._coming = (Conversation(index, script.row(index), bodies) for index in indexes)
        self._ready: deque[Conversation] = deque()

    def prepare(self, count: int) -> None:
        size = 0
        while len(self._ready) < count and size < _PREPARED_BYTES:
            self._ready.append(next(self._coming))
            size += len(self._ready[-1].body) * self._ready[-1].turns

    def take(self) -> Conversation:
        return self._ready.popleft() if self._ready else next(self._coming)
