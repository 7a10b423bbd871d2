"""Carries out `tokenrig models` on a running server or in this process, and follows pulls."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Sequence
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
from tokenrig.protocol.admin import (
    ADMIN_MODELS,
    Done,
    LoadDone,
    LoadModel,
    NamedModel,
    PullModel,
    PullStarted,
)
from tokenrig.protocol.keys import key_header
from tokenrig.protocol.models import Model, ModelList, PullTask
from tokenrig.protocol.urls import MODELS, is_loopback, parse_address
from tokenrig.runtime.model_admin import NOT_DOWNLOADED, ModelAdmin
from tokenrig.runtime.models_file import AddedFile
from tokenrig.runtime.runtime import Runtime
from tokenrig.server.admin_api import AdminApi, ignored_warning, task_of
from tokenrig.server.keys import read_keys

log = logging.getLogger("tokenrig")

T = TypeVar("T")

USUAL_URL = "http://127.0.0.1:8100"
# The first load of a configured model downloads it.
_TIMEOUT = "24h"

# Each poll of a pull is a line in the server's log, so the pause between them grows.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1


class AdminClient:
    """Manages the models of a running server, through its admin API."""

    def __init__(self, url: str | None, key_variable: str | None) -> None:
        url = USUAL_URL if url is None else url
        address = parse_address(url)
        self.shares_files = is_loopback(address.host)
        if key_variable is None and self.shares_files:
            # The admin key, or else the inference key, which is enough to list models.
            key_variable = next(reversed(read_keys(os.environ)), None)
        keyed = [] if key_variable is None else [key_header(address, key_variable, os.environ)]
        options = {"retries": 0, "timeout": _TIMEOUT, "headers": dict(keyed)}
        upstream = replace(
            upstream_at(url, None, options),
            use_proxy=not self.shares_files,
            unreachable_remedy="Start one with `tokenrig serve`, or check --url.",
        )
        self._name, self._engine = upstream.name, RemoteEngine(upstream)

    async def models(self) -> list[Model]:
        """Uses OpenAI's route for listing models, which also accepts the inference key."""
        return (await self._call("GET", MODELS, None, ModelList)).data

    async def load(self, body: LoadModel) -> Done:
        """Loads a model. In errors and warnings, setting names are replaced by option names."""
        try:
            done = await self._post("load", body, LoadDone)
        except InvalidInput as error:
            if error.param is None or error.param not in body.settings():
                raise
            raise InvalidInput(
                error.message.replace(error.param, _option(error.param), 1)
            ) from None
        if done.ignored:
            log.warning("%s", printable(ignored_warning(done.model, map(_option, done.ignored))))
        return Done(done.message)

    async def unload(self, name: str) -> Done:
        return await self._post("unload", NamedModel(model=name), Done)

    async def pull(self, body: PullModel) -> PullStarted:
        return await self._post("pull", body, PullStarted)

    async def update(self, name: str) -> PullStarted:
        return await self._post("update", NamedModel(model=name), PullStarted)

    async def pull_of(self, name: str) -> PullTask | None:
        try:
            return (await self._call("GET", _path_of(name), None, Model)).pull
        except ModelNotFound:
            return None

    async def cancel(self, name: str) -> Done:
        return await self._post("cancel", NamedModel(model=name), Done)

    async def delete(self, name: str) -> Done:
        return await self._call("DELETE", _path_of(name), None, Done)

    async def close(self) -> None:
        await self._engine.close()

    async def _post(self, action: str, body: object, shape: type[T]) -> T:
        return await self._call("POST", f"{ADMIN_MODELS}/{action}", body, shape)

    async def _call(self, method: str, path: str, body: object, shape: type[T]) -> T:
        try:
            return msgspec.convert(await self._engine.call(method, path, body), shape)
        except msgspec.ValidationError:
            raise TokenrigError(
                f"The answer of {self._name} is not tokenrig's. Check --url, or use --no-server."
            ) from None
        except Unauthorized as error:
            raise Unauthorized(f"{error.message} Name its variable with --api-key-env.") from None


class LocalAdmin:
    """Manages, in this process, the models that `tokenrig serve` would have if it started here."""

    shares_files = True

    def __init__(self) -> None:
        # The command itself says how a pull has ended.
        logging.getLogger("tokenrig.pulls").setLevel(logging.ERROR)
        settings, _ = gather_settings(None, (), {})
        self._api = AdminApi(ModelAdmin(Runtime(settings), AddedFile(home_folder())))

    async def models(self) -> list[Model]:
        return self._api.models()

    async def pull(self, body: PullModel) -> PullStarted:
        return await self._api.pull(body)

    async def update(self, name: str) -> PullStarted:
        return await self._api.update(name)

    async def pull_of(self, name: str) -> PullTask | None:
        return task_of(self._api.admin.pulls[name])

    async def cancel(self, name: str) -> Done:
        return await self._api.cancel(name)

    async def delete(self, name: str) -> Done:
        return await self._api.delete(name)

    async def close(self) -> None:
        await self._api.admin.close()


Admin = AdminClient | LocalAdmin


@contextlib.asynccontextmanager
async def open_admin(
    url: str | None, key_variable: str | None, *, no_server: bool
) -> AsyncIterator[Admin]:
    if no_server and (url is not None or key_variable is not None):
        raise InvalidInput("--url and --api-key-env are for a server. Drop them, or --no-server.")
    alone = no_server or (url is None and not await _is_listening(USUAL_URL))
    admin = LocalAdmin() if alone else AdminClient(url, key_variable)
    try:
        yield admin
    finally:
        await admin.close()


async def _is_listening(url: str) -> bool:
    address = parse_address(url)
    try:
        _, writer = await asyncio.open_connection(address.host, address.port)
    except OSError:
        return False
    writer.close()
    return True


def _option(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _path_of(name: str) -> str:
    return f"{ADMIN_MODELS}/{quote(name, safe='')}"


async def pull_to_the_end(admin: Admin, body: PullModel) -> str:
    task = await _follow(admin, await admin.pull(await _anchored(admin, body)))
    return f"{task.id} is ready."


async def update_all(admin: Admin, names: Sequence[str]) -> None:
    """With no `names`, updates every model from Hugging Face. A failure doesn't stop the rest."""
    served = (
        model.id for model in await admin.models() if model.state not in ("pulling", "failed")
    )
    wanted = list(dict.fromkeys(names or served))
    done, failed = 0, []
    for name in wanted:
        try:
            task = await _follow(admin, await admin.update(name))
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


async def _follow(admin: Admin, started: PullStarted) -> PullTask:
    """Shows a pull's progress until it ends. An interrupt cancels the pull, on a server too."""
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
                task = await admin.pull_of(name)
    except asyncio.CancelledError:
        with contextlib.suppress(TokenrigError):
            await admin.cancel(name)
        raise
    if task is None:
        raise TokenrigError(f"The pull of {name} was cancelled on the server.")
    if task.error is not None:
        raise error_with_status(task.error.status, task.error.message)
    return task


async def _anchored(admin: Admin, body: PullModel) -> PullModel:
    """Makes a local path absolute, because the server has a different working folder.

    A name that is already served is left unchanged.
    """
    if not (admin.shares_files and is_local(body.model)):
        return body
    served = (model for model in await admin.models() if model.state != "failed")
    if body.name is None and any(body.model in (m.id, *m.aliases) for m in served):
        return body
    return msgspec.structs.replace(body, model=anchored(body.model), name=body.name or body.model)
