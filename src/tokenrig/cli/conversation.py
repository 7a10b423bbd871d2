"""A chat in the terminal."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator

import uvloop

from tokenrig.cli.repliers import Replier
from tokenrig.cli.terminal import printable
from tokenrig.core.errors import TokenrigError
from tokenrig.core.requests import Message, Sampling


def converse(replier: Replier, system: str | None, prompt: str | None, sampling: Sampling) -> None:
    """Answers `prompt`; without one, whatever is typed, until the input ends."""
    history = [] if system is None else [Message("system", _as_text(system))]
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:

        def ask(text: str) -> None:
            question = Message("user", _as_text(text))
            answer = runner.run(show(replier.reply([*history, question], sampling)))
            history.extend([question, Message("assistant", answer)])

        try:
            runner.run(replier.open())
            if prompt is not None:
                ask(prompt)
                return
            print("Ctrl-C drops a reply, and Ctrl-D ends the chat.", file=sys.stderr)
            while (text := _next_line()) is not None:
                try:
                    ask(text)
                except KeyboardInterrupt:
                    pass
                except TokenrigError as error:
                    print(f"Error: {printable(error.message)}", file=sys.stderr)
        finally:
            runner.run(replier.close())


def _as_text(typed: str) -> str:
    # Bytes that are not UTF-8 reach Python as surrogates, which no encoder takes.
    return typed.encode(errors="replace").decode()


async def show(reply: AsyncGenerator[str]) -> str:
    """Prints a reply as it comes, and returns it. Into a file or a pipe it goes unchanged."""
    pieces, terminal = [], sys.stdout.isatty()
    try:
        async with contextlib.aclosing(reply):
            async for piece in reply:
                pieces.append(piece)
                print(printable(piece) if terminal else piece, end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    return "".join(pieces)


def _next_line() -> str | None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing and history)
    try:
        while not (text := input("> ").strip()):
            pass
    except EOFError:
        print()
        return None
    return text
