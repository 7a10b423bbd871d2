"""A chat in the terminal."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Unpack

from tokenrig.cli.render.text import printable
from tokenrig.client.clients import Client
from tokenrig.client.requests import ChatOptions
from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Event, Reasoning, Text


def converse(
    client: Client,
    model: str,
    system: str | None,
    prompt: str | None,
    **options: Unpack[ChatOptions],
) -> None:
    """Answers `prompt`. Without one, answers each line that is typed, until the input ends."""
    history = [] if system is None else [_message("system", system)]

    def ask(text: str) -> None:
        question = _message("user", text)
        with client.stream(model, [*history, question], **options) as events:
            history.extend([question, show(events)])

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
            if error.status == 401:
                raise
            print(f"Error: {printable(error.message)}", file=sys.stderr)


def _message(role: str, typed: str) -> dict[str, str]:
    # Bytes that are not UTF-8 reach Python as surrogates, which no encoder takes.
    return {"role": role, "content": typed.encode(errors="replace").decode()}


def show(events: Iterable[Event]) -> dict[str, str]:
    """Prints a reply as it streams, and returns it as a message. Piped output is not escaped."""
    pieces, thoughts, terminal, thinking = [], [], sys.stdout.isatty(), False
    try:
        for event in events:
            if isinstance(event, Reasoning):
                thinking = True
                thoughts.append(event.text)
                print(_dimmed(printable(event.text)), end="", file=sys.stderr, flush=True)
            elif isinstance(event, Text):
                if thinking:
                    thinking = False
                    print("\n", file=sys.stderr)
                pieces.append(event.text)
                print(printable(event.text) if terminal else event.text, end="", flush=True)
    finally:
        if thinking:
            print(file=sys.stderr)
        if pieces:
            print(flush=True)
    message = _message("assistant", "".join(pieces))
    return message | {"reasoning_content": "".join(thoughts)} if thoughts else message


def _dimmed(text: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return text if plain or not sys.stderr.isatty() else f"\x1b[2m{text}\x1b[22m"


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
