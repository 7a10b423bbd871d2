"""Puts off the work on requests, so that a burst of them is read, and timed, as it arrives.

A request's clock starts when it is read. Time spent unread in a socket, behind the work on other
requests, would show in no statistic here and be blamed on the client.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

_TASKS_PER_TURN = 4


class Intake:
    def __init__(self, patience_s: float) -> None:
        """`patience_s` is how long the work may give way to new connections."""
        self._patience_s = patience_s
        self._tasks: deque[tuple[float, Callable[[], None]]] = deque()
        self._accepting = False

    def note_connection(self) -> None:
        self._accepting = True

    def put(self, arrived: float, task: Callable[[], None]) -> None:
        if not self._tasks:
            asyncio.get_running_loop().call_soon(self._turn)
        self._tasks.append((arrived, task))

    def _turn(self) -> None:
        # The loop accepts one connection a turn, so more may be waiting.
        give_way = self._accepting and monotonic() - self._tasks[0][0] < self._patience_s
        self._accepting = False
        count = 0 if give_way else min(_TASKS_PER_TURN, len(self._tasks))
        tasks = [self._tasks.popleft()[1] for _ in range(count)]
        if self._tasks:
            asyncio.get_running_loop().call_soon(self._turn)
        for task in tasks:
            task()
