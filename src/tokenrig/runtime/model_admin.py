"""Keeps a runtime's catalogue in step with the configuration, the added models and the pulls."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from tokenrig.config.applicability import TAKES
from tokenrig.config.file import checked
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Conflict, InvalidInput, TokenrigError, Unavailable
from tokenrig.engines.prepare import Purpose, run_in_child
from tokenrig.engines.registry import candidates, first_to_succeed, spec_of
from tokenrig.models.conversions import discard
from tokenrig.models.locate import check_local, is_local
from tokenrig.models.progress import Progress
from tokenrig.runtime.models_file import AddedFile, AddedModel, check_name
from tokenrig.runtime.runtime import Runtime

pull_log = logging.getLogger("tokenrig.pulls")

# It is told whether the files are of a newer revision than before.
Keep = Callable[[bool], Awaitable[None]]

log = logging.getLogger("tokenrig")

Origin = Literal["configured", "pulled", "imported", "temporary"]
# The code of the refusal to update a model that doesn't come from Hugging Face.
NOT_DOWNLOADED = "not_downloaded"
# The code of the error for a load that was valid to ask for, and failed.
LOAD_FAILED = "load_failed"


class Override(NamedTuple):
    """A value that a request to load a model gives to one of the model's settings."""

    # The request's name for the setting, which errors and warnings use.
    param: str
    value: object


# By the setting's name.
Overrides = Mapping[str, Override]


class Pull:
    """Starts at once. `keep` is called when the files are ready for an engine."""

    def __init__(self, name: str, settings: ModelSettings, keep: Keep, *, update: bool) -> None:
        self.name = name
        self.purpose: Purpose = "update" if update else "pull"
        self.updated = False
        self.settings = settings
        self.progress = Progress()
        self.status: Literal["running", "completed", "failed", "cancelled"] = "running"
        self.error: TokenrigError | None = None
        # Settings that no installed engine takes are refused before anything starts.
        candidates(name, settings)
        self._task = asyncio.create_task(self._run(keep))

    def cancel(self) -> None:
        # Only once: a second cancellation would cut the cleaning up short.
        if self.status == "running":
            self.status = "cancelled"
            self._task.cancel()

    async def ended(self) -> None:
        await asyncio.wait([self._task])

    async def _run(self, keep: Keep) -> None:
        try:
            prepared = await first_to_succeed(
                self.name,
                self.settings,
                lambda choice: run_in_child(choice, self._advance, self.purpose),
            )
            self.updated = prepared.updated
            await keep(self.updated)
        except TokenrigError as error:
            self.status, self.error = "failed", error
            pull_log.warning("%s could not be pulled. %s", self.name, error.message)
        except Exception as error:
            pull_log.exception("Pulling %s failed unexpectedly.", self.name)
            self.status, self.error = "failed", TokenrigError(f"It failed unexpectedly: {error!r}")
        else:
            self.status = "completed"
            pull_log.info("%s: %s", self.name, "updated" if self.updated else "pulled")

    def _advance(self, progress: Progress) -> None:
        if progress.waiting:
            pull_log.info("%s", progress.title(self.name))
        self.progress = progress


@dataclass(frozen=True)
class Entry:
    origin: Origin
    # Without the parameters of a start, which only the catalogue holds.
    settings: ModelSettings


class ModelAdmin:
    """`options` are settings for each added model whose engine takes them."""

    def __init__(
        self, runtime: Runtime, file: AddedFile, options: Mapping[str, Any] | None = None
    ) -> None:
        self.runtime = runtime
        self._model_registry = runtime.model_registry
        self.entries = {
            name: Entry("configured", settings)
            for name, settings in self._model_registry.models.items()
        }
        # The last of each model, unless it was cancelled.
        self.pulls: dict[str, Pull] = {}
        self._file = file
        self._options = options or {}
        # Held from a name's check to its change on disk. Never while a model loads or drains.
        self._changing = asyncio.Lock()
        self._model_registry.is_coming = lambda name: self._running(name) is not None
        self._stamp = file.stamp()
        self._added: dict[str, AddedModel] = {}
        self._follow(file.read())

    def refresh(self) -> None:
        """Takes in what other processes have changed."""
        stamp = self._file.stamp()
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self._follow(self._file.read())
            except TokenrigError as error:
                log.error("%s Until then, the models stay as they were.", error.message)

    def is_in_service(self, name: str) -> bool:
        """Whether the name or alias is that of a model that is loading or loaded."""
        if name not in self._model_registry:
            return False
        return self.runtime.status(self._model_registry.resolve(name)).state in (
            "loading",
            "loaded",
        )

    async def load(
        self, name: str, overrides: Overrides, temporary: ModelSettings | None = None
    ) -> tuple[bool, list[str]]:
        """Returns whether it was already in service, and the params that it therefore ignored.

        The overrides last until `unload`. With `temporary`, the model is first added, in place of
        any temporary model of that name. If the load fails, neither change is kept.
        """
        wanted = _overridden(temporary or self.entries[name].settings, overrides)
        if temporary is not None:
            if name in self._model_registry:
                self._remove_temporary(name)
            self._check_free(name)
            self._enter(name, Entry("temporary", temporary))
        entry, before = self.entries[name], self._model_registry.models[name]
        if self.is_in_service(name):
            await self.wait_until_loaded(name)
            return True, [
                override.param
                for setting, override in overrides.items()
                if getattr(wanted, setting) != getattr(before, setting)
            ]
        self._model_registry.put(name, wanted)
        try:
            await self.wait_until_loaded(name)
        except TokenrigError:
            # Another request may have deleted the model meanwhile, or begun to load it again.
            if self.entries.get(name) is entry and not self.is_in_service(name):
                if temporary is not None:
                    self._remove_temporary(name)
                elif self._model_registry.models[name] is wanted:
                    self._model_registry.put(name, before)
            raise
        return False, []

    async def wait_until_loaded(self, name: str) -> None:
        try:
            await self.runtime.load(name)
        except TokenrigError as error:
            message = f"{name} could not be loaded. {error.message}"
            raise Unavailable(message, code=LOAD_FAILED) from None

    async def unload(self, name: str) -> bool:
        """Also drops the overrides of its load. Returns whether there was anything to unload."""
        self._model_registry.put(name, self.entries[name].settings)
        return await self.runtime.unload(name)

    async def import_model(self, name: str, model: AddedModel) -> None:
        await asyncio.to_thread(check_local, model.source)
        async with self._changing:
            self._check_free(name)
            await self._store(name, model)

    async def pull(self, name: str, model: AddedModel) -> Pull:
        """A model that is here already is readied as it is set up, and stays in service."""
        async with self._changing:
            known = name in self._model_registry
            name = self._model_registry.resolve(name) if known else name
            running = self._running(name)
            settings = self.entries[name].settings if known else model.settings()
            _check_same(name, model, running.settings if running else settings)
            if running is not None:
                return running
            if spec_of(settings).remote:
                raise InvalidInput(f"{name} is a remote, so it has no files to pull.")

            async def keep(updated: bool) -> None:
                if not known:
                    async with self._changing:
                        await self._store(name, model)

            self.pulls[name] = Pull(name, settings, keep, update=False)
            return self.pulls[name]

    async def update(self, name: str) -> Pull:
        """The model serves its old revision until the new one is ready, and is then unloaded."""
        async with self._changing:
            name = self._model_registry.resolve(name)
            settings = self.entries[name].settings
            if spec_of(settings).remote:
                raise InvalidInput(f"{name} is a remote, so it has no files.", code=NOT_DOWNLOADED)
            if is_local(settings.source) or self.entries[name].origin == "imported":
                raise InvalidInput(
                    f"{name} is read from {settings.source}, so there is nothing to download. "
                    "Each load takes it as it is then.",
                    code=NOT_DOWNLOADED,
                )
            if (running := self._running(name)) is not None:
                if running.purpose != "update":
                    raise Conflict(f"{name} is being pulled. Update it when that has ended.")
                return running

            async def keep(updated: bool) -> None:
                for other, entry in self.entries.items():
                    if updated and entry.settings.source == settings.source:
                        self.runtime.dismiss(other)

            self.pulls[name] = Pull(name, settings, keep, update=True)
            return self.pulls[name]

    async def cancel(self, name: str) -> bool:
        """Whether it was being pulled. Returns when its work has stopped."""
        async with self._changing:
            if (pull := self._running(name)) is None:
                return False
            del self.pulls[name]
            pull.cancel()
        await pull.ended()
        return True

    async def delete(self, name: str) -> tuple[Entry, int]:
        """What it was, and the bytes that were freed on disk."""
        async with self._changing:
            name = name if name in self.pulls else self._model_registry.resolve(name)
            entry = self.entries.get(name) or Entry("pulled", self.pulls[name].settings)
            if entry.origin == "configured":
                raise InvalidInput(
                    f"{name} comes from the configuration or the server's command line. Take it "
                    "out there and restart; to free its memory, unload it.",
                    param="model",
                )
            if entry.origin == "temporary":
                self._remove_temporary(name)
            elif name in self.entries:
                await self._store(name, None)
            if (pull := self.pulls.pop(name, None)) is not None:
                pull.cancel()
        if pull is not None:
            await pull.ended()
        if name not in self.entries:
            await self.runtime.unload(name)
        async with self._changing:
            return entry, await asyncio.to_thread(discard, entry.settings.source, self._sources())

    async def close(self) -> None:
        pulls = list(self.pulls.values())
        for pull in pulls:
            pull.cancel()
        for pull in pulls:
            await pull.ended()

    def _running(self, name: str) -> Pull | None:
        pull = self.pulls.get(name)
        return pull if pull is not None and pull.status == "running" else None

    def _sources(self) -> list[str]:
        return [
            *(entry.settings.source for entry in self.entries.values()),
            *(pull.settings.source for pull in self.pulls.values() if pull.status == "running"),
            *(model.source for model in self._added.values()),
        ]

    def _check_free(self, name: str) -> None:
        if check_name(name) in self._model_registry or self._running(name):
            raise _in_use(name)

    async def _store(self, name: str, model: AddedModel | None) -> None:
        def change() -> None:
            with self._file.editing() as models:
                if model is None:
                    models.pop(name, None)
                elif models.setdefault(name, model) != model:
                    raise _in_use(name)

        await asyncio.to_thread(change)
        self._follow(self._file.read())

    def _follow(self, added: dict[str, AddedModel]) -> None:
        before, self._added = self._added, added
        for name, entry in list(self.entries.items()):
            if entry.origin in ("pulled", "imported") and added.get(name) != before[name]:
                self._leave(name)
        for name, model in added.items():
            if name not in self._model_registry:
                options = {k: v for k, v in self._options.items() if k in TAKES[model.engine]}
                settings = msgspec.structs.replace(model.settings(), **options)
                self._enter(name, Entry(model.origin, settings))

    def _enter(self, name: str, entry: Entry) -> None:
        self._model_registry.put(name, entry.settings)
        self.entries[name] = entry
        # It would be that of an earlier model of this name.
        self.runtime.status(name).history.error = None
        if not self._running(name):
            self.pulls.pop(name, None)

    def _leave(self, name: str) -> None:
        self._model_registry.remove(name)
        del self.entries[name]
        if not self._running(name):
            self.pulls.pop(name, None)
        self.runtime.dismiss(name)

    def _remove_temporary(self, name: str) -> None:
        self._leave(name)
        # It may have hidden a model of the same name that another process has added.
        self._follow(self._added)


def _overridden(settings: ModelSettings, overrides: Overrides) -> ModelSettings:
    changes = {setting: override.value for setting, override in overrides.items()}
    try:
        return checked(msgspec.to_builtins(settings) | changes, ModelSettings)
    except InvalidInput as error:
        for setting, (param, _) in overrides.items():
            if error.message.startswith(setting):
                raise InvalidInput(error.message.replace(setting, param, 1), param=param) from None
        raise


def _in_use(name: str) -> InvalidInput:
    return InvalidInput(
        f"The name '{name}' is in use. Choose another, or delete that model first.",
        param="model",
        code="name_in_use",
    )


def _check_same(name: str, asked: AddedModel, known: ModelSettings) -> None:
    """A bare name asks for whatever goes by it."""
    if asked.source not in (name, known.source, *known.aliases):
        raise _in_use(name)
    if asked.tool_format not in ("auto", known.tool_format):
        raise InvalidInput(
            f"{name} is here already, with another tool_format. Give it when loading the model, "
            "or delete the model first.",
            param="tool_format",
        )
    if asked.weights not in (None, known.weights):
        raise InvalidInput(
            f"{name} is here already, and its weights are set. Pull it under another name, or "
            "delete it first.",
            param="weights",
        )
