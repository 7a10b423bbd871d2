"""Runs a command's coroutine, so that Ctrl-C and SIGTERM both let it clean up."""

import asyncio
import contextlib
import signal
from collections.abc import Awaitable

import uvloop


def run_until_stopped(work: Awaitable[None]) -> None:
    """Ctrl-C comes out as KeyboardInterrupt. SIGTERM is an orderly end."""

    async def main() -> None:
        task = asyncio.current_task()
        assert task is not None
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await work

    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(main())
