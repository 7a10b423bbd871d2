"""One row being played, and the series of those that a sender draws on."""

from collections import deque
from collections.abc import Iterator

from tokenrig.loadtest.exchange import Exchange
from tokenrig.loadtest.recording.reply_reader import Reply
from tokenrig.loadtest.rows import Row
from tokenrig.loadtest.workload.bodies import Bodies
from tokenrig.loadtest.workload.conversation_script import Script

_PREPARED_BYTES = 32 * 2**20


class Conversation:
    """`body` is always its next request."""

    def __init__(self, index: int, row: Row, bodies: Bodies) -> None:
        self.index = index
        self.turn = 0
        self.turns = len(row.turns)
        self.body, self.max_tokens = bodies.make(row, row.turns[0], row.turns[0].messages)
        if self.turns > 1:
            self._row, self._bodies, self._messages = row, bodies, row.turns[0].messages

    def go_on(self, exchange: Exchange) -> bool:
        """Takes in the reply, unless it was the last, or is one that can't be answered."""
        if self.turn + 1 == self.turns:
            return False
        reply = Reply(exchange, self._bodies.endpoint)
        if reply.failure:
            return False
        reply = reply.choices()[0]
        # Nobody is there to run a tool.
        if any(chunk.tool_calls for chunk in reply.chunks):
            return False
        self.turn += 1
        turn = self._row.turns[self.turn]
        answer = {"role": "assistant", "content": "".join(chunk.text for chunk in reply.chunks)}
        self._messages = [*self._messages, answer, *turn.messages]
        self.body, self.max_tokens = self._bodies.make(self._row, turn, self._messages)
        return True


class Supply:
    """Those not made ahead are made when they are taken."""

    def __init__(self, script: Script, bodies: Bodies, indexes: Iterator[int]) -> None:
        self._coming = (Conversation(index, script.row(index), bodies) for index in indexes)
        self._ready: deque[Conversation] = deque()

    def prepare(self, count: int) -> None:
        size = 0
        while len(self._ready) < count and size < _PREPARED_BYTES:
            self._ready.append(next(self._coming))
            size += len(self._ready[-1].body) * self._ready[-1].turns

    def take(self) -> Conversation:
        return self._ready.popleft() if self._ready else next(self._coming)
