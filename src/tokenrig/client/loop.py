"""The library's own event loop, on a thread of its own.

Every call runs there, whoever waits for it. So a model serves any thread and outlives any of
the caller's loops, and the thread that an engine keeps off a core is never one of the caller's.
"""

import asyncio
import atexit
import contextlib
import functools
import math
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, ParamSpec, TypeVar

from tokenrig.core.errors import TokenrigError

P = ParamSpec("P")
T = TypeVar("T")

CLOSED = "The client is closed. Make a new one."

# Both keep a parent's entries after a fork: collecting them would disturb the parent's sockets.
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_scopes: set["Scope"] = set()
_lock = threading.RLock()


def process_lock() -> threading.RLock:
    """A lock for one-time initialization. It is replaced after a fork, so it is never stuck."""
    return _lock


class _LoopThread(threading.Thread):
    pass


def on_loop_thread() -> bool:
    """A caller's log handlers and finalizers can run there, and waiting would stop every call."""
    return isinstance(threading.current_thread(), _LoopThread)


def check_may_wait() -> None:
    if on_loop_thread():
        raise TokenrigError("A log handler or a finalizer can't wait for tokenrig on its thread.")


def promise() -> Future[Any]:
    """A future that can't be cancelled, so a waiter that gives up doesn't change its outcome."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Scope:
    """Calls that end together: when it is closed, or when the program exits."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        self.tasks: set[asyncio.Task[Any]] = set()
        # Once it is closed, what its calls raise.
        self.refusal: Callable[[], BaseException] | None = None
        self._clean_up = clean_up
        self._pid = os.getpid()
        self._closed: Future[None] = promise()
        with _lock:
            self._loop = _loops.get(self._pid) or _loops.setdefault(self._pid, _start_loop())
            _scopes.add(self)

    @property
    def inherited(self) -> bool:
        """Whether it is the parent's, seen after a fork. Its thread did not come along."""
        return self._pid != os.getpid()

    def call(self, function: Callable[[], None]) -> None:
        """Takes no lock, so a finalizer may use it."""
        if not self.inherited:
            self._loop.call_soon_threadsafe(function)

    def close(
        self, refusal: Callable[[], BaseException] = lambda: TokenrigError(CLOSED)
    ) -> Future[None]:
        def begin() -> None:
            if self.refusal is None:
                self.refusal = refusal
                self._closing = asyncio.create_task(self._close())

        self.call(begin)
        return self._closed

    async def _close(self) -> None:
        try:
            for task in self.tasks:
                task.cancel()
            await asyncio.gather(*self.tasks, return_exceptions=True)
            await self._clean_up()
        finally:
            _scopes.discard(self)
            self._closed.set_result(None)


class Call(Generic[T]):
    """One call. It starts when it is waited for, and a wait that is interrupted cancels it."""

    def __init__(
        self,
        scope: Scope,
        work: Callable[[], Awaitable[T]],
        on_failure: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        """`on_failure` sees whatever a wait is about to raise, on the waiter's thread."""
        self._on_failure = on_failure
        self.outcome: Future[T] = promise()
        self._scope = scope
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self._started = False

    def wait(self) -> T:
        check_may_wait()
        try:
            self.start()
            return self.outcome.result()
        except BaseException as error:
            self._on_failure(error)
            raise
        finally:
            if self.cancel():
                # What it holds, such as a batch's file, must be free for the caller's next try.
                self.outcome.exception()

    async def finish(self) -> T:
        try:
            self.start()
            return await asyncio.wrap_future(self.outcome)
        except BaseException as error:
            self._on_failure(error)
            if isinstance(error, asyncio.CancelledError) and self.cancel():
                with contextlib.suppress(Exception):
                    await asyncio.wrap_future(self.outcome)
            raise

    def start(self) -> None:
        if self._scope.inherited:
            raise TokenrigError("This call began before a fork. Make it again in this process.")
        if not self._started:
            self._scope.call(self._begin)
            self._started = True

    def cancel(self) -> bool:
        """Asks the call to stop. Returns whether its outcome must still be waited for."""
        if self.outcome.done():
            return False
        self._scope.call(self._interrupt)
        return self._started and not self._scope.inherited

    def _begin(self) -> None:
        async def work() -> T:
            return await self._work()

        if self._scope.refusal is not None:
            self.outcome.set_exception(self._scope.refusal())
            return
        self._task = asyncio.create_task(work())
        self._scope.tasks.add(self._task)
        self._task.add_done_callback(self._end)

    def _interrupt(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _end(self, task: asyncio.Task[T]) -> None:
        self._scope.tasks.discard(task)
        if task.cancelled():
            refusal = self._scope.refusal
            self.outcome.set_exception(refusal() if refusal else TokenrigError("It was cancelled."))
        elif (error := task.exception()) is not None:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(task.result())


class _LateExecutor(ThreadPoolExecutor):
    """Works until exit, whereas the standard executor refuses work once the main thread ends."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        outcome: Future[T] = promise()

        def run() -> None:
            try:
                outcome.set_result(fn(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:
            # Python 3.12 starts no thread during exit.
            run()
        return outcome


def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    # In asyncio's debug mode, the caller would be warned of our imports.
    loop.slow_callback_duration = math.inf
    loop.set_default_executor(_LateExecutor())
    _LoopThread(target=loop.run_forever, name="tokenrig", daemon=True).start()
    return loop


def _free_lock() -> None:
    global _lock
    _lock = threading.RLock()


@atexit.register
def _close_all() -> None:
    # A daemon thread that is still waiting ends on SystemExit without a traceback.
    refusal = functools.partial(SystemExit, "tokenrig has closed, since the program is ending.")
    closings = [scope.close(refusal) for scope in _scopes.copy() if not scope.inherited]
    # Children end with their parent in any case.
    with contextlib.suppress(KeyboardInterrupt):
        for closing in closings:
            closing.result()


os.register_at_fork(after_in_child=_free_lock)
