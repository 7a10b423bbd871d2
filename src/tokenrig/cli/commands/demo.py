"""`tokenrig demo`."""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Option

from tokenrig.core.errors import TokenrigError

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PORT = 8100
_QUESTION = "What is a language model? Answer in two sentences."
_LOAD = [
    *("--concurrency", "1,8,32", "--requests-per-user", "2", "--input-tokens", "80"),
    *("--max-tokens", "64", "--ignore-eos"),
]


def demo(
    port: Annotated[
        int | None,
        Option(min=0, max=65535, help=f"Default: {_PORT}, or any free one if that is taken."),
    ] = None,
) -> None:
    """Serve a small model, stream one answer, load-test it, and show the run in the console."""
    from tokenrig.cli.event_loop import run_until_stopped
    from tokenrig.cli.logs import server_log

    # A line for each request of the load test would bury the answer and the table.
    logging.getLogger("tokenrig.requests").setLevel(logging.WARNING)
    with server_log("text", ()):
        run_until_stopped(_demo(port))


async def _demo(port: int | None) -> None:
    import asyncio
    import secrets

    from tokenrig.cli.terminal_chat import show
    from tokenrig.client.clients import AsyncClient
    from tokenrig.compat.adapters import compat_endpoints
    from tokenrig.config.settings import ModelSettings, Settings
    from tokenrig.server.keys import read_keys
    from tokenrig.server.lifecycle import serving
    from tokenrig.server.listener import PortInUse, listen, look_at_store, url_of

    keys = read_keys(os.environ)
    own_key = not keys and look_at_store().is_closed
    if own_key:
        # Once a user exists, the server requires a key, even for the demo's own requests.
        keys = {"TOKENRIG_API_KEY": secrets.token_urlsafe()}
    variable = next(iter(keys), None)
    try:
        listener = listen("127.0.0.1", _PORT if port is None else port, has_key=bool(keys))
    except PortInUse:
        if port is not None:
            raise
        listener = listen("127.0.0.1", 0, has_key=bool(keys))
    root = url_of(listener)
    url = f"{root}/v1"
    keyed = ["--api-key-env", variable] if variable else []
    settings = Settings(models={_MODEL: ModelSettings(_MODEL)})

    print(f"Starting {_MODEL}. The first time, this downloads 270 MB.", flush=True)
    async with serving(listener, settings, [_MODEL], keys, adapter=compat_endpoints):
        print(f"\n> {_QUESTION}", flush=True)
        async with AsyncClient(url=url, api_key=keys[variable] if variable else None) as client:
            # The reply is printed in a thread, because the server runs on this event loop.
            events = client.stream(_MODEL, _QUESTION, temperature=0, max_tokens=100)
            await asyncio.to_thread(show, events)
        run_id = await _bench([url, *_LOAD, *keyed], keys)
        if not sys.stdout.isatty():
            print("\nThe run is kept. To see it in the console: tokenrig serve")
            return
        page = f"{root}/console/runs/{run_id}"
        print(f"\nStill serving at {url}, until Ctrl-C.")
        if not own_key:
            chat = " ".join([sys.argv[0], "chat", _MODEL, "--url", url, *keyed])
            print(f"In another terminal, try:\n  {chat}")
        print(f"\nThis run's charts and a playground are in the console:\n  {page}", flush=True)
        _open_browser(page)
        await asyncio.Event().wait()


async def _bench(arguments: list[str], keys: Mapping[str, str]) -> str:
    """Runs `bench` in a separate process. Inside the server it would be measuring itself."""
    import asyncio
    import json
    import tempfile

    print(f"\n$ tokenrig bench {' '.join(arguments)}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-P", "-m", "tokenrig", "bench", *arguments]
        process = await asyncio.create_subprocess_exec(
            *command, "--json", result, env={**os.environ, **keys}
        )
        try:
            if await process.wait() != 0:
                raise TokenrigError("The load test failed; the lines above say why.")
        finally:
            if process.returncode is None:
                process.terminate()
                await process.wait()
        return str(json.loads(await asyncio.to_thread(result.read_bytes))["id"])


def _open_browser(url: str) -> None:
    """Opens a browser only if there is a display. A text browser would take over the terminal."""
    import threading
    import webbrowser

    on_a_mac = sys.platform == "darwin" and "SSH_CONNECTION" not in os.environ
    if on_a_mac or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
