"""`tokenrig chat`."""

import sys
from typing import Annotated

from typer import Argument, Option

from tokenrig.cli.serve import MODEL_HELP, ConfigOption
from tokenrig.core.errors import InvalidInput


def chat(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    prompt: Annotated[
        str | None, Argument(help="Default: standard input, or a chat if that is a terminal.")
    ] = None,
    url: Annotated[str | None, Option(help="Ask this server, and load nothing.")] = None,
    api_key_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds the server's key.")
    ] = None,
    config: ConfigOption = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, max=2**31)] = None,
    temperature: Annotated[float | None, Option(help="From 0 to 2.")] = None,
) -> None:
    """Stream a model's replies in the terminal."""
    from tokenrig.cli.conversation import converse
    from tokenrig.cli.repliers import LocalReplier, RemoteReplier, Replier
    from tokenrig.cli.settings import check_name, gather_settings
    from tokenrig.config.file import checked
    from tokenrig.core.requests import Sampling
    from tokenrig.wire.urls import parse_address

    sampling = checked({"temperature": temperature, "max_tokens": max_tokens}, Sampling, "--")
    replier: Replier
    if url is None:
        if api_key_env is not None:
            raise InvalidInput("--api-key-env is for a server. Add --url, or leave it out.")
        settings, (name,) = gather_settings(config, [model], {})
        replier = LocalReplier(settings, name)
    else:
        if config is not None:
            raise InvalidInput("With --url the server's own configuration counts. Drop --config.")
        replier = RemoteReplier(parse_address(url), check_name(model), api_key_env)
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").strip()
    if prompt is not None and not prompt.strip():
        raise InvalidInput("The prompt is empty. Give one after the model, or on standard input.")
    converse(replier, system, prompt, sampling)
