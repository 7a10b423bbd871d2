"""Carries out `tokenrig models` on a running server or in this process, and follows pulls."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar
from urllib.parse import quote

import msgspec

from tokenrig.cli.output import show
from tokenrig.cli.render.columns import one_line
from tokenrig.cli.render.text import printable
from tokenrig.cli.settings import gather_settings
from tokenrig.client.over_http import upstream_at
from tokenrig.config.machine import home_folder
from tokenrig.core.errors import (
    Forbidden,
    InvalidInput,
    ModelNotFound,
    TokenrigError,
    Unauthorized,
    error_with_status,
)
from tokenrig.engines.remote.engine import RemoteEngine
from tokenrig.models.locate import anchored, is_local
from tokenrig.models.progress import Progress, display
from tokenrig.protocol.cortex import LOAD_FAILED, Done, ModelBody, PullRequest, PullStarted
from tokenrig.protocol.keys import key_header
from tokenrig.protocol.models import Model, ModelList, PullTask
from tokenrig.protocol.urls import MODELS, is_loopback, parse_address
from tokenrig.runtime.model_admin import NOT_DOWNLOADED, ModelAdmin
from tokenrig.runtime.models_file import AddedFile
from tokenrig.runtime.runtime import Runtime
from tokenrig.server.keys import read_keys
from tokenrig.server.model_add_routes import begin_pull, begin_update, delete
from tokenrig.server.model_routes import describe_all, task_of

log = logging.getLogger("tokenrig")

T = TypeVar("T")

USUAL_URL = "http://127.0.0.1:8100"
# The first load of a configured model downloads it.
_PATIENCE = "24h"
_OPTIONS = {
    "n_parallel": "--slots",
    "ctx_len": "--context",
    "cpu_threads": "--threads",
    "tool_format": "--tool-format",
}

# Each look is a line in a server's log, so they become rarer.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1


class Server:
    def __init__(self, url: str | None, key_variable: str | None) -> None:
        url = USUAL_URL if url is None else url
        address = parse_address(url)
        self.shares_files = is_loopback(address.host)
        if key_variable is None and self.shares_files:
            # The admin key, or else the other, which is enough to list.
            key_variable = next(reversed(read_keys(os.environ)), None)
        keyed = [] if key_variable is None else [key_header(address, key_variable, os.environ)]
        options = {"retries": 0, "timeout": _PATIENCE, "headers": dict(keyed)}
        upstream = replace(
            upstream_at(url, None, options),
            use_proxy=not self.shares_files,
            unreachable_remedy="Start one with `tokenrig serve`, or check --url.",
        )
        self._name, self._engine = upstream.name, RemoteEngine(upstream)

    async def models(self) -> list[Model]:
        return (await self._call("GET", MODELS, None, ModelList)).data

    async def begin_pull(self, body: PullRequest) -> PullStarted:
        return await self._call("POST", f"{MODELS}/pull", body, PullStarted)

    async def begin_update(self, name: str) -> PullStarted:
        return await self._call("POST", f"{MODELS}/update", {"model": name}, PullStarted)

    async def pull_of(self, name: str) -> PullTask | None:
        try:
            return (await self._call("GET", _path_of(name), None, Model)).pull
        except ModelNotFound:
            return None

    async def cancel(self, name: str) -> None:
        await self._call("DELETE", f"{MODELS}/pull", {"taskId": name}, Done)

    async def delete(self, name: str) -> str:
        return (await self._call("DELETE", _path_of(name), None, Done)).message

    async def only(self, route: str, body: Mapping[str, object]) -> str:
        """Posts, and closes the connection."""
        try:
            done = await self._call("POST", f"{MODELS}/{route}", body, Done)
        except InvalidInput as error:
            raise InvalidInput(_with_options(error.message)) from None
        finally:
            await self.close()
        if done.warning is not None:
            log.warning("%s", printable(_with_options(done.warning)))
        return done.message

    async def close(self) -> None:
        await self._engine.close()

    async def _call(self, method: str, path: str, body: object, shape: type[T]) -> T:
        try:
            return msgspec.convert(await self._engine.call(method, path, body), shape)
        except msgspec.ValidationError:
            raise TokenrigError(
                f"The answer of {self._name} is not tokenrig's. Check --url, or use --no-server."
            ) from None
        except Unauthorized as error:
            raise Unauthorized(f"{error.message} Name its variable with --api-key-env.") from None
        except InvalidInput as error:
            if error.code == LOAD_FAILED:
                raise TokenrigError(error.message) from None
            raise


class Home:
    """It knows the models that `tokenrig serve` would have if it were started here."""

    shares_files = True

    def __init__(self) -> None:
        # The command itself says how a pull has ended.
        logging.getLogger("tokenrig.pulls").setLevel(logging.ERROR)
        settings, _ = gather_settings(None, (), {})
        self._model_admin = ModelAdmin(Runtime(settings), AddedFile(home_folder()))

    async def models(self) -> list[Model]:
        return describe_all(self._model_admin)

    async def begin_pull(self, body: PullRequest) -> PullStarted:
        return await begin_pull(self._model_admin, body)

    async def begin_update(self, name: str) -> PullStarted:
        return await begin_update(self._model_admin, ModelBody(model=name))

    async def pull_of(self, name: str) -> PullTask | None:
        return task_of(self._model_admin.pulls[name])

    async def cancel(self, name: str) -> None:
        await self._model_admin.cancel(name)

    async def delete(self, name: str) -> str:
        return await delete(self._model_admin, name)

    async def close(self) -> None:
        await self._model_admin.close()


Place = Server | Home


@contextlib.asynccontextmanager
async def place_of(
    url: str | None, key_variable: str | None, *, no_server: bool
) -> AsyncIterator[Place]:
    if no_server and (url is not None or key_variable is not None):
        raise InvalidInput("--url and --api-key-env are for a server. Drop them, or --no-server.")
    alone = no_server or (url is None and not await _is_listening(USUAL_URL))
    place = Home() if alone else Server(url, key_variable)
    try:
        yield place
    finally:
        await place.close()


async def _is_listening(url: str) -> bool:
    address = parse_address(url)
    try:
        _, writer = await asyncio.open_connection(address.host, address.port)
    except OSError:
        return False
    writer.close()
    return True


def _with_options(text: str) -> str:
    """The server speaks of cortex.cpp's parameters, which nobody has typed here."""
    for parameter, option in _OPTIONS.items():
        text = text.replace(parameter, option)
    return text


def _path_of(name: str) -> str:
    return f"{MODELS}/{quote(name, safe='')}"


async def pull_to_the_end(place: Place, body: PullRequest) -> str:
    task = await _follow(place, await place.begin_pull(await _anchored(place, body)))
    return f"{task.id} is ready."


async def update_all(place: Place, names: Sequence[str]) -> None:
    """With no `names`, all that come from Hugging Face. One failure doesn't stop the others."""
    served = (
        model.id for model in await place.models() if model.state not in ("pulling", "failed")
    )
    wanted = list(dict.fromkeys(names or served))
    done, failed = 0, []
    for name in wanted:
        try:
            task = await _follow(place, await place.begin_update(name))
        except TokenrigError as error:
            if not names and error.code == NOT_DOWNLOADED:
                continue
            if len(names) == 1 or isinstance(error, Unauthorized | Forbidden):
                raise
            show(one_line(f"{name} stays as it was. {error.message}"), "-")
            failed.append(name)
        else:
            show(one_line(f"{task.id} is {'updated' if task.updated else 'up to date'}."))
            done += 1
    if failed:
        raise TokenrigError(f"Not updated: {', '.join(failed)}.")
    if not done:
        show("No model comes from Hugging Face, so there is nothing to update.")


async def _follow(place: Place, started: PullStarted) -> PullTask:
    """An interruption cancels the pull, on a server too."""
    if started.warning is not None:
        show(one_line(started.warning), "-")
    task: PullTask | None = started.task
    name, pause = started.task.id, _FIRST_PAUSE_S
    try:
        with display(one_line(name, 60)) as update:
            while task is not None and task.status == "running":
                update(Progress(task.stage, task.done, task.total, task.waiting))
                await asyncio.sleep(pause)
                pause = min(1.1 * pause, _LONGEST_PAUSE_S)
                task = await place.pull_of(name)
    except asyncio.CancelledError:
        with contextlib.suppress(TokenrigError):
            await place.cancel(name)
        raise
    if task is None:
        raise TokenrigError(f"The pull of {name} was cancelled on the server.")
    if task.error is not None:
        raise error_with_status(task.error.status, task.error.message)
    return task


async def _anchored(place: Place, body: PullRequest) -> PullRequest:
    """A path is read from our working folder, not the server's. A served name wins over it."""
    if not (place.shares_files and is_local(body.model)):
        return body
    served = (model for model in await place.models() if model.state != "failed")
    if body.id is None and any(body.model in (m.id, *m.aliases) for m in served):
        return body
    return msgspec.structs.replace(body, model=anchored(body.model), id=body.id or body.model)
