"""Carries out a load test for the command line: signals, output and the exit code."""

import asyncio
import signal
import sys
from pathlib import Path

import typer
import uvloop

from tokenrig.cli.table import render
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.result import Result
from tokenrig.loadtest.run import Run

_STANDARD_OUTPUT = "-"
_INTERRUPTED = 130


def check_writable(destination: str | None) -> None:
    """Changes nothing, so that a run which never starts leaves an earlier result as it was."""
    if destination is None or destination == _STANDARD_OUTPUT:
        return
    path = Path(destination)
    try:
        # Whoever reads a named pipe would take our closing it for the end.
        if not path.is_fifo():
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.resolve().unlink()
    except OSError as error:
        raise InvalidInput(
            f"Cannot write {path}: {error.strerror}. Give --json a file in a folder that exists "
            "and that you may write to."
        ) from None


def measure(run: Run, destination: str | None) -> None:
    result = uvloop.run(_execute(run))
    if result is None:
        raise typer.Exit(_INTERRUPTED)
    try:
        _write(result, destination)
    finally:
        screen = sys.stderr if destination == _STANDARD_OUTPUT else sys.stdout
        encoding = screen.encoding or "ascii"
        text = render(result).encode(encoding, "backslashreplace").decode(encoding)
        print(text, file=screen, flush=True)
    if result.status == "stopped":
        raise typer.Exit(_INTERRUPTED)
    if result.error:
        raise TokenrigError(result.error)


async def _execute(run: Run) -> Result | None:
    loop = asyncio.get_running_loop()

    def stop(number: signal.Signals) -> None:
        # A second signal ends the program at once.
        loop.remove_signal_handler(number)
        run.stop()

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    return await run.execute(lambda line: print(line, file=sys.stderr, flush=True))


def _write(result: Result, destination: str | None) -> None:
    try:
        if destination == _STANDARD_OUTPUT:
            sys.stdout.buffer.write(result.to_json())
            sys.stdout.flush()
        elif destination is not None:
            Path(destination).write_bytes(result.to_json())
    except OSError as error:
        raise TokenrigError(
            f"Cannot write the result to {destination}: {error.strerror}."
        ) from None
