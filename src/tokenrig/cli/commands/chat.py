"""`tokenrig chat`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenrig.cli.commands.serve import MODEL_HELP, ConfigOption
from tokenrig.core.errors import InvalidInput, TokenrigError

if TYPE_CHECKING:
    from tokenrig.client.clients import Client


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
    from tokenrig.cli.settings import check_name
    from tokenrig.cli.terminal_chat import converse
    from tokenrig.config.file import checked
    from tokenrig.core.requests import Sampling

    checked({"temperature": temperature, "max_tokens": max_tokens}, Sampling, "--")
    check_name(model)
    with _client(url, api_key_env, config) as client:
        if prompt is None and not sys.stdin.isatty():
            prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace").strip()
        if prompt is not None and not prompt.strip():
            raise InvalidInput(
                "The prompt is empty. Give one after the model, or on standard input."
            )
        if url is None:
            client.load(model)
        try:
            converse(client, model, system, prompt, temperature=temperature, max_tokens=max_tokens)
        except TokenrigError as error:
            if url is not None and error.status == 401:
                raise TokenrigError(f"{error.message} Name the key with --api-key-env.") from None
            raise


def _client(url: str | None, key_variable: str | None, config: Path | None) -> "Client":
    import msgspec

    from tokenrig.cli.settings import gather_settings
    from tokenrig.client.clients import Client
    from tokenrig.protocol.keys import key_header
    from tokenrig.protocol.urls import parse_address

    if url is None:
        if key_variable is not None:
            raise InvalidInput("--api-key-env is for a server. Add --url, or leave it out.")
        return Client(msgspec.to_builtins(gather_settings(config, (), {})[0]))
    if config is not None:
        raise InvalidInput("With --url the server's own configuration counts. Drop --config.")
    address = parse_address(url)
    keyed = [] if key_variable is None else [key_header(address, key_variable, os.environ)]
    # No retries: the user is waiting, and can ask again.
    return Client(url=url, headers=dict(keyed), retries=0)
