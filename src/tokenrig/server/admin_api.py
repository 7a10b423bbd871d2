"""The operations of the admin API, from a typed request to a typed reply, without HTTP.

They have three callers: the routes in `model_routes.py`, the adapters in `compat/`, and
`tokenrig models` when no server is running. The state that they change belongs to `ModelAdmin`.
"""

import logging
import re
import time
from collections.abc import Iterable
from urllib.parse import unquote

import msgspec

from tokenrig.config.file import checked
from tokenrig.config.settings import ModelSettings
from tokenrig.config.values import shown_size, typed_path
from tokenrig.core.errors import ModelNotFound, error_with_status
from tokenrig.engines.registry import spec_of
from tokenrig.models.locate import anchored, is_local, split_source
from tokenrig.protocol.admin import Done, ImportModel, LoadDone, PullModel, PullStarted
from tokenrig.protocol.models import ActiveModel, Model, ModelState, PullFailure, PullTask
from tokenrig.runtime.defaults import model_defaults
from tokenrig.runtime.model_admin import Entry, ModelAdmin, Overrides, Pull
from tokenrig.runtime.models_file import AddedModel, check_name

log = logging.getLogger("tokenrig")

_CREATED = int(time.time())
_HUB_FILE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/([^?#]+).*")
# What other servers call the llamacpp engine.
_LLAMACPP_NAMES = ("llama-cpp", "cortex.llamacpp", "nitro")


class AdminApi:
    def __init__(self, admin: ModelAdmin) -> None:
        self.admin = admin
        self._runtime = admin.runtime
        self._registry = admin.runtime.model_registry

    def models(self) -> list[Model]:
        """The models that requests may name, followed by those that are being pulled."""
        return [self._describe(name) for name in {**self.admin.entries, **self.admin.pulls}]

    def model(self, name: str) -> Model:
        return self._describe(name if name in self.admin.pulls else self._registry.resolve(name))

    def with_activity(self, model: Model) -> ActiveModel:
        """Adds the model's memory, queue and throughput at this moment."""
        status, entry = self._runtime.status(model.id), self.admin.entries.get(model.id)
        remote = entry is not None and spec_of(entry.settings).remote
        info, activity, meter = status.info, status.activity, status.history.output
        return ActiveModel(
            **msgspec.structs.asdict(model),
            remote=remote,
            memory_bytes=status.memory if info and not remote else None,
            slots=info.slots if info else None,
            in_flight=status.requests,
            running=None if activity is None else activity.running,
            waiting=None if activity is None else activity.waiting,
            output_tokens_per_s=round(meter.per_second(), 1),
            last_minute=meter.last_minute(),
        )

    async def load(
        self, name: str, overrides: Overrides, temporary: ModelSettings | None = None
    ) -> LoadDone:
        """With `temporary`, it adds a model of that name, which a restart forgets."""
        if temporary is None:
            name = self._registry.resolve(name)
        was_loaded, ignored = await self.admin.load(name, overrides, temporary)
        warning = ignored_warning(name, ignored) if ignored else None
        if warning is not None:
            log.warning("%s: %s", name, warning)
        outcome = "is already loaded" if was_loaded else "is loaded"
        return LoadDone(f"{name} {outcome}.", name, ignored, warning)

    async def unload(self, name: str) -> Done:
        name = self._registry.resolve(name)
        was_loaded = await self.admin.unload(name)
        return Done(f"{name} {'is unloaded' if was_loaded else 'was not loaded'}.")

    async def pull(self, request: PullModel) -> PullStarted:
        link = _HUB_FILE.fullmatch(request.model)
        source = f"{link[1]}:{unquote(link[2])}" if link else request.model
        name, engine = check_name(request.name or source), _engine_name(request.engine)
        # A name that is served wins over a file of that name.
        local = is_local(source) and not (request.name is None and name in self._registry)
        model = {
            "origin": "imported" if local else "pulled",
            "source": anchored(source) if local else source,
            "engine": engine,
            "weights": request.weights,
            "tool_format": request.tool_format or "auto",
        }
        pull, warning = await self.admin.pull(name, checked(model, AddedModel)), None
        if engine not in ("auto", pull.settings.engine):
            warning = f"{name} is here already, and keeps its engine: {pull.settings.engine}."
        return PullStarted(f"{name} is being pulled.", task_of(pull), warning)

    async def update(self, name: str) -> PullStarted:
        pull = await self.admin.update(name)
        return PullStarted(f"{pull.name} is being updated.", task_of(pull))

    async def cancel(self, name: str) -> Done:
        if not await self.admin.cancel(name):
            raise ModelNotFound(f"No pull of '{name[:200]}' is running.", param="model")
        return Done(f"The pull of {name} is cancelled.")

    async def import_model(self, request: ImportModel) -> Done:
        try:
            model = model_at(request.path, request.engine, request.tool_format)
            await self.admin.import_model(request.model, model)
        except ModelNotFound as error:
            raise error_with_status(400, error.message, param="path") from None
        return Done(f"{request.model} is imported.")

    async def delete(self, name: str) -> Done:
        """The message also says which of the model's files remain."""
        entry, freed = await self.admin.delete(name)
        gain = f", which freed {shown_size(freed)}" if freed > 2**20 else ""
        if entry.origin == "pulled":
            remains = (
                f"What was downloaded of {split_source(entry.settings.source)[0]} stays in the "
                "Hugging Face cache, which other programs share. 'hf cache rm' frees it."
            )
        else:
            remains = f"{entry.settings.source} is untouched."
        return Done(f"{name} is deleted{gain}. {remains}")

    def _describe(self, name: str) -> Model:
        status, pull = self._runtime.status(name), self.admin.pulls.get(name)
        entry = self.admin.entries.get(name) or Entry("pulled", self.admin.pulls[name].settings)
        settings = self._registry.models.get(name, entry.settings)
        state: ModelState = status.state
        if pull is not None and name not in self.admin.entries:
            state = "pulling" if pull.status == "running" else "failed"
        return Model(
            *(name, "model", _CREATED, "tokenrig", settings.aliases),
            loaded=state == "loaded",
            max_model_len=status.info.context if status.info else settings.context,
            state=state,
            engine=status.info.name if status.info else settings.engine,
            origin=entry.origin,
            load_error=status.history.error and _encodable(status.history.error),
            pull=None if pull is None else task_of(pull),
            task=status.info.task if status.info else entry.settings.task,
            defaults=model_defaults(settings, status.info),
        )


def task_of(pull: Pull) -> PullTask:
    progress, error = pull.progress, pull.error
    failure = None if error is None else PullFailure(_encodable(error.message), error.status)
    return PullTask(
        *(pull.name, "Model", pull.status, progress.stage, progress.done, progress.total, failure),
        waiting=progress.waiting,
        updated=pull.updated,
    )


def model_at(path: str, engine: str | None, tool_format: str | None = None) -> AddedModel:
    """The path is made absolute, so that it is never mistaken for a name to download."""
    source = str(typed_path(path).absolute())
    model = {"origin": "imported", "source": source, "engine": _engine_name(engine)}
    return checked(model | {"tool_format": tool_format or "auto"}, AddedModel)


def ignored_warning(name: str, ignored: Iterable[str]) -> str:
    return f"{name} keeps the {', '.join(ignored)} that it was loaded with. Unload it first."


def _engine_name(given: str | None) -> str:
    return "llamacpp" if given in _LLAMACPP_NAMES else given or "auto"


def _encodable(message: str) -> str:
    """A file's name can hold bytes that are not valid in UTF-8."""
    return message.encode(errors="replace").decode()
