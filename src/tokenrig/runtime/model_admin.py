"""Changes which models a runtime serves: loads, unloads, pulls, imports, updates and deletes them.

It keeps the model registry in step with the configuration, the file of added models and the pulls.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from tokenrig.config.file import checked
from tokenrig.config.settings import ENGINE_SETTINGS, ModelSettings
from tokenrig.core.errors import Conflict, InvalidInput, TokenrigError, Unavailable
from tokenrig.engines.prepare import Purpose, run_in_child
from tokenrig.engines.registry import candidates, first_to_succeed, spec_of
from tokenrig.models.conversions import discard
from tokenrig.models.locate import check_local, is_local
from tokenrig.models.progress import Progress
from tokenrig.runtime.models_file import AddedFile, AddedModel, check_name
from tokenrig.runtime.runtime import Runtime

pull_log = logging.getLogger("tokenrig.pulls")

# Its argument says whether the files are of a newer revision than before.
_OnReady = Callable[[bool], Awaitable[None]]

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
    """A download and conversion, which starts at once. `on_ready` is called when it succeeds."""

    def __init__(
        self, name: str, settings: ModelSettings, on_ready: _OnReady, *, update: bool
    ) -> None:
        self.name = name
        self.purpose: Purpose = "update" if update else "pull"
        self.updated = False
        self.settings = settings
        self.progress = Progress()
        self.status: Literal["running", "completed", "failed", "cancelled"] = "running"
        self.error: TokenrigError | None = None
        # Settings that no installed engine takes are refused before anything starts.
        candidates(name, settings)
        self._task = asyncio.create_task(self._run(on_ready))

    def cancel(self) -> None:
        # Only once: a second cancellation would cut the cleaning up short.
        if self.status == "running":
            self.status = "cancelled"
            self._task.cancel()

    async def ended(self) -> None:
        await asyncio.wait([self._task])

    async def _run(self, on_ready: _OnReady) -> None:
        try:
            prepared = await first_to_succeed(
                self.name,
                self.settings,
                lambda choice: run_in_child(choice, self._advance, self.purpose),
            )
            self.updated = prepared.updated
            await on_ready(self.updated)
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
    # Without the overrides of a load, which only the model registry holds.
    settings: ModelSettings


class ModelAdmin:
    """`options` are settings for each added model whose engine takes them."""

    def __init__(
        self, runtime: Runtime, file: AddedFile, options: Mapping[str, Any] | None = None
    ) -> None:
        self.runtime = runtime
        self._registry = runtime.model_registry
        self.entries = {
            name: Entry("configured", settings) for name, settings in self._registry.models.items()
        }
        # Each model's latest pull, unless that was cancelled.
        self.pulls: dict[str, Pull] = {}
        self._file = file
        self._options = options or {}
        # Held from checking a name until its change is on disk, but not during a load or unload.
        self._changing = asyncio.Lock()
        self._registry.is_being_pulled = lambda name: self._running_pull(name) is not None
        self._stamp = file.stamp()
        self._added: dict[str, AddedModel] = {}
        self._sync(file.read())

    def refresh(self) -> None:
        """Applies the changes that other processes have made to the file of added models."""
        stamp = self._file.stamp()
        if stamp != self._stamp:
            self._stamp = stamp
            try:
                self._sync(self._file.read())
            except TokenrigError as error:
                log.error("%s Until then, the models stay as they were.", error.message)

    def is_in_service(self, name: str) -> bool:
        """Whether the name or alias is that of a model that is loading or loaded."""
        if name not in self._registry:
            return False
        return self.runtime.status(self._registry.resolve(name)).state in (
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
            if name in self._registry:
                self._remove_temporary(name)
            self._check_free(name)
            self._register(name, Entry("temporary", temporary))
        entry, before = self.entries[name], self._registry.models[name]
        if self.is_in_service(name):
            await self.wait_until_loaded(name)
            return True, [
                override.param
                for setting, override in overrides.items()
                if getattr(wanted, setting) != getattr(before, setting)
            ]
        self._registry.put(name, wanted)
        try:
            await self.wait_until_loaded(name)
        except TokenrigError:
            # Another request may have deleted the model meanwhile, or begun to load it again.
            if self.entries.get(name) is entry and not self.is_in_service(name):
                if temporary is not None:
                    self._remove_temporary(name)
                elif self._registry.models[name] is wanted:
                    self._registry.put(name, before)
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
        self._registry.put(name, self.entries[name].settings)
        return await self.runtime.unload(name)

    async def import_model(self, name: str, model: AddedModel) -> None:
        await asyncio.to_thread(check_local, model.source)
        async with self._changing:
            self._check_free(name)
            await self._store(name, model)

    async def pull(self, name: str, model: AddedModel) -> Pull:
        """A model that is already known is prepared with its own settings, and keeps serving."""
        async with self._changing:
            known = name in self._registry
            name = self._registry.resolve(name) if known else name
            running = self._running_pull(name)
            settings = self.entries[name].settings if known else model.settings()
            _check_same(name, model, running.settings if running else settings)
            if running is not None:
                return running
            if spec_of(settings).remote:
                raise InvalidInput(f"{name} is a remote, so it has no files to pull.")

            async def on_ready(updated: bool) -> None:
                if not known:
                    async with self._changing:
                        await self._store(name, model)

            self.pulls[name] = Pull(name, settings, on_ready, update=False)
            return self.pulls[name]

    async def update(self, name: str) -> Pull:
        """The model serves its old revision until the new one is ready, and is then unloaded."""
        async with self._changing:
            name = self._registry.resolve(name)
            settings = self.entries[name].settings
            if spec_of(settings).remote:
                raise InvalidInput(f"{name} is a remote, so it has no files.", code=NOT_DOWNLOADED)
            if is_local(settings.source) or self.entries[name].origin == "imported":
                raise InvalidInput(
                    f"{name} is read from {settings.source}, so there is nothing to download. "
                    "Each load takes it as it is then.",
                    code=NOT_DOWNLOADED,
                )
            if (running := self._running_pull(name)) is not None:
                if running.purpose != "update":
                    raise Conflict(f"{name} is being pulled. Update it when that has ended.")
                return running

            async def on_ready(updated: bool) -> None:
                for other, entry in self.entries.items():
                    if updated and entry.settings.source == settings.source:
                        self.runtime.dismiss(other)

            self.pulls[name] = Pull(name, settings, on_ready, update=True)
            return self.pulls[name]

    async def cancel(self, name: str) -> bool:
        """Waits until the pull has stopped. Returns false if none was running."""
        async with self._changing:
            if (pull := self._running_pull(name)) is None:
                return False
            del self.pulls[name]
            pull.cancel()
        await pull.ended()
        return True

    async def delete(self, name: str) -> tuple[Entry, int]:
        """Returns the model's entry, and the bytes that were freed on disk."""
        async with self._changing:
            name = name if name in self.pulls else self._registry.resolve(name)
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

    def _running_pull(self, name: str) -> Pull | None:
        pull = self.pulls.get(name)
        return pull if pull is not None and pull.status == "running" else None

    def _sources(self) -> list[str]:
        return [
            *(entry.settings.source for entry in self.entries.values()),
            *(pull.settings.source for pull in self.pulls.values() if pull.status == "running"),
            *(model.source for model in self._added.values()),
        ]

    def _check_free(self, name: str) -> None:
        if check_name(name) in self._registry or self._running_pull(name):
            raise _in_use(name)

    async def _store(self, name: str, model: AddedModel | None) -> None:
        def change() -> None:
            with self._file.editing() as models:
                if model is None:
                    models.pop(name, None)
                elif models.setdefault(name, model) != model:
                    raise _in_use(name)

        await asyncio.to_thread(change)
        self._sync(self._file.read())

    def _sync(self, added: dict[str, AddedModel]) -> None:
        before, self._added = self._added, added
        for name, entry in list(self.entries.items()):
            if entry.origin in ("pulled", "imported") and added.get(name) != before[name]:
                self._unregister(name)
        for name, model in added.items():
            if name not in self._registry:
                options = {
                    k: v for k, v in self._options.items() if k in ENGINE_SETTINGS[model.engine]
                }
                settings = msgspec.structs.replace(model.settings(), **options)
                self._register(name, Entry(model.origin, settings))

    def _register(self, name: str, entry: Entry) -> None:
        self._registry.put(name, entry.settings)
        self.entries[name] = entry
        # Any error that is recorded belongs to an earlier model of this name.
        self.runtime.status(name).history.error = None
        if not self._running_pull(name):
            self.pulls.pop(name, None)

    def _unregister(self, name: str) -> None:
        self._registry.remove(name)
        del self.entries[name]
        if not self._running_pull(name):
            self.pulls.pop(name, None)
        self.runtime.dismiss(name)

    def _remove_temporary(self, name: str) -> None:
        self._unregister(name)
        # It may have hidden a model of the same name that another process has added.
        self._sync(self._added)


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
    """Refuses a pull that contradicts the known model. A pull of its name or alias never does."""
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
