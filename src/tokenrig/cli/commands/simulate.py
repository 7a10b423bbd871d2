"""`tokenrig simulate`."""

import sys
from typing import Annotated

from typer import Option

from tokenrig.config.values import read_duration
from tokenrig.core.errors import InvalidInput
from tokenrig.simulator.settings import MOST_TOKENS, Settings

_OPEN_FILES = 2**16
_LONGEST_S = 24 * 3600


def simulate(
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8200,
    ttft: Annotated[str, Option(metavar="TIME", help="Until the first token.")] = "100ms",
    gap: Annotated[str, Option(metavar="TIME", help="Between tokens.")] = "10ms",
    tokens: Annotated[
        int, Option(min=1, max=MOST_TOKENS, help="In a reply, if the request names no max_tokens.")
    ] = 200,
    slots: Annotated[
        int | None, Option(min=1, help="Replies at once; the rest wait. Default: no limit.")
    ] = None,
    rpm: Annotated[int | None, Option(min=1, help="Requests per minute; the rest get 429.")] = None,
    tpm: Annotated[
        int | None, Option(min=1, help="Tokens per minute, counting the prompt and max_tokens.")
    ] = None,
) -> None:
    """Serve a paced OpenAI-compatible endpoint with no model."""
    import asyncio

    from tokenrig.cli.event_loop import run_until_stopped
    from tokenrig.config.machine import raise_open_file_limit
    from tokenrig.server.listener import listen, url_of
    from tokenrig.simulator.server import simulating

    ttft_s, gap_s = _read_wait("--ttft", ttft), _read_wait("--gap", gap)
    settings = Settings(ttft_s=ttft_s, gap_s=gap_s, tokens=tokens, slots=slots, rpm=rpm, tpm=tpm)
    raise_open_file_limit(_OPEN_FILES)
    listener = listen("127.0.0.1", port, has_key=False)
    pace = f"a first token after {ttft_s * 1000:g} ms, then one every {gap_s * 1000:g} ms,"

    async def run() -> None:
        async with simulating(listener, settings):
            print(f"Simulating {pace} at {url_of(listener)}/v1", file=sys.stderr, flush=True)
            await asyncio.Event().wait()

    run_until_stopped(run())


def _read_wait(option: str, text: str) -> float:
    seconds = read_duration(option, text)
    if seconds > _LONGEST_S:
        raise InvalidInput(f"{option} is longer than a day. Give at most 24h.")
    return seconds
