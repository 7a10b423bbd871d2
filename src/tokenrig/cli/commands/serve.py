"""`tokenrig serve`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

MODEL_HELP = (
    "A Hugging Face name (NAME, NAME:Q4_K_M or NAME:FILE.gguf), a file, a folder, or a name from "
    "the configuration."
)
ConfigOption = Annotated[
    Path | None, Option(metavar="FILE", help="Default: tokenrig.toml, if there is one here.")
]


def serve(
    models: Annotated[list[str] | None, Argument(metavar="[MODEL]...", help=MODEL_HELP)] = None,
    config: ConfigOption = None,
    host: Annotated[str, Option(help="Beyond loopback, a key or a user is needed.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free one.")] = 8100,
    engine: Annotated[
        str | None,
        Option(
            help="auto (the default: on a CPU, native if it can run the model), native, "
            "llamacpp, transformers, openvino, vllm or llama-server."
        ),
    ] = None,
    weights: Annotated[
        str | None,
        Option(
            help="For safetensors. native, llamacpp and openvino convert them to q8_0 (the "
            "default), q4_0, f16 or bf16; transformers computes in f32, f16 or bf16."
        ),
    ] = None,
    slots: Annotated[
        int | None, Option(help="The most sequences decoded at once. Default: 32.")
    ] = None,
    context: Annotated[
        int | None, Option(help="The most tokens in one request. Default: the model's.")
    ] = None,
    cache_tokens: Annotated[
        int | None, Option(help="The pool that all requests share. Default: 16384, if it fits.")
    ] = None,
    threads: Annotated[
        int | None, Option(help="Default: the available cores, divided among the busy models.")
    ] = None,
    tool_format: Annotated[
        str | None,
        Option(
            help="How the model writes tool calls, such as hermes. Default: auto, by its template."
        ),
    ] = None,
    log_format: Annotated[
        Literal["text", "json"] | None, Option(help="Default: the configuration's, or text.")
    ] = None,
    speculation: Annotated[
        bool | None,
        Option(
            "--speculation/--no-speculation",
            help="Guess tokens ahead from the prompt, which speeds up edits. Default: off.",
        ),
    ] = None,
    replicas: Annotated[
        int | None,
        Option(help="Workers for each model, here or on the configuration's Ray. Default: one."),
    ] = None,
) -> None:
    """Serve models behind an OpenAI-compatible API.

    With no MODEL it serves the configured and the pulled ones, and options apply to each whose
    engine takes them.
    """
    import asyncio

    from tokenrig.cli.event_loop import run_until_stopped
    from tokenrig.cli.logs import held_log, server_log
    from tokenrig.cli.settings import gather_settings, options_for_added
    from tokenrig.compat.adapters import compat_endpoints
    from tokenrig.server.keys import read_keys
    from tokenrig.server.lifecycle import serving
    from tokenrig.server.listener import listen, local_url, url_of

    options = {
        "engine": engine,
        "weights": weights,
        "slots": slots,
        "context": context,
        "cache_tokens": cache_tokens,
        "threads": threads,
        "tool_format": tool_format,
        "speculation": speculation,
        "replicas": replicas,
    }
    for_added = {} if models else options_for_added(options)
    with held_log() as held:
        settings, preload = gather_settings(config, models or (), options)
    keys = read_keys(os.environ)
    listener = listen(host, port, has_key=bool(keys))
    url, console = url_of(listener), local_url(listener)

    async def run() -> None:
        async with serving(
            listener, settings, preload, keys, for_added, adapter=compat_endpoints
        ) as names:
            log = logging.getLogger("tokenrig")
            log.info("Serving %s at %s/v1", ", ".join(names) or "no model yet", url)
            log.info("The console is at %s/", console)
            if not names:
                log.info("Add one with: tokenrig models pull MODEL --url %s", url)
            await asyncio.Event().wait()

    with server_log(log_format or settings.server.log_format, held):
        run_until_stopped(run())
