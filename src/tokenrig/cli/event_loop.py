"""Runs a command's coroutine, so that Ctrl-C and SIGTERM both let it clean up."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Awaitable

import uvloop

log = logging.getLogger("tokenrig")


def run_until_stopped(work: Awaitable[None]) -> None:
    """Runs `work`. After cleanup, Ctrl-C raises KeyboardInterrupt, and SIGTERM returns normally."""
    received: list[signal.Signals] = []

    def stop(task: asyncio.Task[None], number: signal.Signals) -> None:
        if not received:
            received.append(number)
            task.cancel()
            log.info("Stopping. Ctrl-C skips the wait.")
        elif number == signal.SIGINT:
            # Children end with their parent.
            os._exit(130)

    async def main() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, task, number)
        await work

    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(main())
    if signal.SIGINT in received:
        raise KeyboardInterrupt
