"""`tokenrig models`."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from tokenrig.cli.output import check_writable, is_standard_output, show, write_output
from tokenrig.cli.render.text import printable
from tokenrig.core.errors import TokenrigError

if TYPE_CHECKING:
    from tokenrig.cli.model_admin import Admin, AdminClient

T = TypeVar("T")

models = typer.Typer(
    help="List, add, update, load, unload and remove models.", no_args_is_help=True
)

_Name = Annotated[str, Argument(metavar="NAME", help="A model's name or alias.")]
_Url = Annotated[str | None, Option(help="The server. Default: http://127.0.0.1:8100.")]
_Key = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The variable that holds the key. Default, on this machine: TOKENRIG_ADMIN_KEY.",
    ),
]
_NoServer = Annotated[
    bool, Option("--no-server", help="Work on TOKENRIG_HOME, as when no server is running.")
]


@models.command("list")
def list_models(
    json: Annotated[
        str | None, Option("--json", metavar="FILE|-", help="Write JSON; - is standard output.")
    ] = None,
    url: _Url = None,
    api_key_env: _Key = None,
    no_server: _NoServer = False,
) -> None:
    """List the models, and say which are loaded."""
    from tokenrig.cli.render.models import render_list
    from tokenrig.core.textfile import json_text

    check_writable("--json", json)
    listed = _run(url, api_key_env, no_server, lambda admin: admin.models())
    if json is not None:
        write_output(json, json_text(listed))
    if not is_standard_output(json):
        show(render_list(listed), json)


@models.command()
def pull(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A Hugging Face name (NAME, NAME:Q4_K_M or NAME:FILE.gguf), a file or a folder.",
        ),
    ],
    name: Annotated[str | None, Option(help="Serve it under this name. Default: MODEL.")] = None,
    engine: Annotated[str | None, Option(help="As for serve. Default: auto.")] = None,
    weights: Annotated[str | None, Option(help="As for serve.")] = None,
    tool_format: Annotated[str | None, Option(help="As for serve.")] = None,
    url: _Url = None,
    api_key_env: _Key = None,
    no_server: _NoServer = False,
) -> None:
    """Download and convert a model, and add it to those that are served."""
    from tokenrig.cli.model_admin import pull_to_the_end
    from tokenrig.cli.settings import check_name
    from tokenrig.protocol.admin import PullModel

    for text in (model, name, engine, weights, tool_format):
        check_name(text or "")
    body = PullModel(
        model=model, name=name, engine=engine, weights=weights, tool_format=tool_format
    )
    _say(_run(url, api_key_env, no_server, lambda admin: pull_to_the_end(admin, body)))


@models.command()
def update(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[NAME]...", help="Default: every model that comes from Hugging Face."),
    ] = None,
    url: _Url = None,
    api_key_env: _Key = None,
    no_server: _NoServer = False,
) -> None:
    """Download and convert the newest revision of models. One that fails stays as it was."""
    from tokenrig.cli.model_admin import update_all
    from tokenrig.cli.settings import check_name

    checked = [check_name(name) for name in names or ()]
    _run(url, api_key_env, no_server, lambda admin: update_all(admin, checked))


@models.command()
def prune(
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show what would be deleted, and delete nothing.")
    ] = False,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep this file's models. Default: ./tokenrig.toml."),
    ] = None,
) -> None:
    """Delete this machine's converted weights that no added, configured or running model uses."""
    from tokenrig.cli.model_prune import needed_models, render_pruned
    from tokenrig.models.prune import prune as prune_cache

    pruned = list(prune_cache(needed_models(config), dry_run=dry_run))
    show(render_pruned(pruned, dry_run=dry_run))


@models.command()
def load(
    name: _Name,
    slots: Annotated[int | None, Option(min=1, max=2**31, help="As for serve.")] = None,
    context: Annotated[int | None, Option(min=1, max=2**31, help="As for serve.")] = None,
    threads: Annotated[int | None, Option(min=1, max=2**31, help="As for serve.")] = None,
    tool_format: Annotated[str | None, Option(help="As for serve.")] = None,
    url: _Url = None,
    api_key_env: _Key = None,
) -> None:
    """Have a running server load a model now. The options last until it is unloaded by hand."""
    from tokenrig.cli.settings import check_name
    from tokenrig.protocol.admin import LoadModel

    body = LoadModel(
        model=check_name(name),
        context=context,
        slots=slots,
        threads=threads,
        tool_format=tool_format and check_name(tool_format),
    )
    _say(_run_on_server(url, api_key_env, lambda server: server.load(body)).message)


@models.command()
def unload(name: _Name, url: _Url = None, api_key_env: _Key = None) -> None:
    """Have a running server unload a model, once its requests have ended."""
    from tokenrig.cli.settings import check_name

    check_name(name)
    _say(_run_on_server(url, api_key_env, lambda server: server.unload(name)).message)


@models.command()
def rm(
    name: _Name, url: _Url = None, api_key_env: _Key = None, no_server: _NoServer = False
) -> None:
    """Unload and forget an added model, and delete its converted weights."""
    from tokenrig.cli.settings import check_name

    check_name(name)
    _say(_run(url, api_key_env, no_server, lambda admin: admin.delete(name)).message)


def _run(
    url: str | None, key: str | None, no_server: bool, work: Callable[["Admin"], Awaitable[T]]
) -> T:
    from tokenrig.cli.model_admin import open_admin

    async def run() -> T:
        async with open_admin(url, key, no_server=no_server) as admin:
            return await work(admin)

    return _finish(run())


def _run_on_server(
    url: str | None, key: str | None, work: Callable[["AdminClient"], Awaitable[T]]
) -> T:
    from tokenrig.cli.model_admin import AdminClient

    async def run() -> T:
        try:
            return await work(server)
        finally:
            await server.close()

    server = AdminClient(url, key)
    return _finish(run())


def _finish(work: Awaitable[T]) -> T:
    from tokenrig.cli.event_loop import run_until_stopped

    results: list[T] = []

    async def run() -> None:
        results.append(await work)

    run_until_stopped(run())
    if not results:
        raise TokenrigError("Stopped before it was done.")
    return results[0]


def _say(text: str) -> None:
    show(printable(text))
