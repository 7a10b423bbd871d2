"""Which engine runs a model for `get_response`. None of them is given quantized weights."""

import logging

import msgspec

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.client.backend import Backend, whole_reply
from tokenrig.client.reply import Reply
from tokenrig.core.errors import CannotRun, InvalidInput, ModelNotFound, TokenrigError
from tokenrig.core.requests import Conversation, Generation, RawText
from tokenrig.engines.registry import has_extra
from tokenrig.models.locate import split_source
from tokenrig.runtime.models_file import added_models

log = logging.getLogger("tokenrig")

_PRECISIONS = ("BF16", "F16", "F32")


class Unquantized:
    """Each engine has the model under a name of its own, so callers who try them at once agree."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        # Whether vLLM was started with prefix caching. None if it could not be started.
        self._vllm: dict[str, bool | None] = {}
        self._warned: set[str] = set()

    async def ask(self, backend: Backend, model: str, request: Generation, vllm: bool) -> Reply:
        if vllm and await self._start_vllm(backend, model, request.reuse_prefix):
            return await self._ask_vllm(backend, model, request)
        if model not in self._names:
            self._names[model] = await self._load(backend, model)
        return await whole_reply(backend, self._names[model], request)

    async def _load(self, backend: Backend, model: str) -> str:
        source, causes = _source(model), []
        for engine in _engines(source):
            try:
                name, info = await self._load_on(backend, model, source, engine)
            except CannotRun as error:
                causes.append(f"{engine}: {error.message}")
            else:
                if info is not None and info.lacks_template:
                    self._warn_of_template(model)
                return name
        raise CannotRun(f"No engine can run {model}. {' '.join(causes)}")

    async def _load_on(
        self, backend: Backend, model: str, source: str, engine: str
    ) -> tuple[str, EngineInfo | None]:
        async def load(*how: str, **settings: str) -> tuple[str, EngineInfo | None]:
            name = f"{model} ({', '.join((engine, *how))})"
            return name, await backend.load(name, {"source": source, "engine": engine} | settings)

        if engine == "transformers" or _names_a_file(source):
            return await load()
        try:
            # Left to itself it would convert to q8_0.
            return await load("f16", weights="f16")
        except InvalidInput as error:
            if error.code != "already_gguf":
                raise
        # And among GGUF files it would choose Q4_K_M.
        failures = []
        for precision in _PRECISIONS:
            try:
                return await load(precision, source=f"{source}:{precision}")
            except ModelNotFound:
                pass
            except TokenrigError as error:
                # With no network, the next may be the one that is in the cache.
                failures.append(error)
        if failures:
            raise failures[0]
        self._warn_once(
            f"No file of {model} has {' or '.join(_PRECISIONS)} in its name, so its weights may "
            f"be quantized. Choose one as {source}:FILE."
        )
        return await load()

    async def _start_vllm(self, backend: Backend, model: str, caching: bool) -> bool:
        started_with = self._vllm.setdefault(model, caching)
        if started_with is None:
            return False
        settings = {"source": _source(model), "engine": "vllm", "prefix_cache": started_with}
        try:
            await backend.load(f"{model} (vllm)", settings)
        except TokenrigError as error:
            if self._vllm[model] is not None:
                self._vllm[model] = None
                log.warning("A local engine runs %s, since vLLM can't. %s", model, error.message)
            return False
        if caching != started_with:
            self._warn_once(
                f"vLLM has {model} loaded with enable_prefix_caching={started_with}, and can't "
                "change that for a call."
            )
        return True

    async def _ask_vllm(self, backend: Backend, model: str, request: Generation) -> Reply:
        name, (prompt,) = f"{model} (vllm)", request.prompts
        assert isinstance(prompt, Conversation)
        try:
            return await whole_reply(backend, name, request)
        except InvalidInput as error:
            if "must provide a chat template" not in error.message:
                raise
        self._warn_of_template(model)
        joined = RawText("\n\n".join(message.content for message in prompt.messages))
        return await whole_reply(backend, name, msgspec.structs.replace(request, prompts=(joined,)))

    def _warn_of_template(self, model: str) -> None:
        self._warn_once(f"{model} has no chat template, so messages are joined by blank lines.")

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)


def _source(model: str) -> str:
    added = added_models().get(model)
    return model if added is None else added.source


def _names_a_file(source: str) -> bool:
    return source.lower().endswith(".gguf") or split_source(source)[1] is not None


def _engines(source: str) -> list[str]:
    """transformers comes first, since it takes a checkpoint's weights as they are."""
    if _names_a_file(source) or not has_extra("transformers"):
        return ["auto"]
    return ["transformers", "auto"]
