"""`tokenrig.get_response`: one call for every engine, with the defaults that research code has."""

import functools
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.client.backend import Backend, whole_reply
from tokenrig.client.clients import Client
from tokenrig.client.in_process import InProcess
from tokenrig.client.loop import process_lock
from tokenrig.client.reply import Reply, TokenEntry
from tokenrig.client.requests import (
    Messages,
    ResponseOptions,
    chat_request,
    check_model,
    check_names,
)
from tokenrig.client.session import Session
from tokenrig.config.settings import Settings
from tokenrig.core.errors import CannotRun, InvalidInput, ModelNotFound, TokenrigError
from tokenrig.core.events import Usage
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Conversation, Generation, RawText, Sampling
from tokenrig.engines.registry import has_extra
from tokenrig.models.locate import split_source
from tokenrig.protocol.upstream.providers import is_reasoning_name
from tokenrig.runtime.models_file import added_models

log = logging.getLogger("tokenrig")

_PRECISIONS = ("BF16", "F16", "F32")

_OPENAI_URL = "https://api.openai.com/v1"
# Not gpt2, gpt-oss-20b, nor anything with an owner's name before it.
_OPENAI_NAME = re.compile(r"(ft:)?(gpt-([3-9]|\d\d)|chatgpt-|o[1-9]\d?(?![^-:]))[\w.:-]*")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_length")
# Fixed, so that the sampling defaults in a model's files don't change an experiment's results.
_NEUTRAL = Sampling(top_k=0, min_p=0, frequency_penalty=0, presence_penalty=0, repetition_penalty=1)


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
            # By default, the engine would convert the weights to q8_0.
            return await load("f16", weights="f16")
        except InvalidInput as error:
            if error.code != "already_gguf":
                raise
        # Among GGUF files, it would choose Q4_K_M by default.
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


class Counts(TypedDict):
    input_tokens: int
    output_tokens: int


def get_response(
    messages: Messages,
    model_name: str,
    use_vllm: bool = False,
    use_api: Literal["openai"] | None = None,
    **options: Unpack[ResponseOptions],
) -> tuple[str, list[TokenEntry] | None, Counts]:
    """The reply's text, its logprobs if `top_logprobs` is above 0, and its token counts.

    The defaults are `temperature=0.6, top_p=0.9, max_tokens=256`. A local model loads once, with
    weights that are not quantized. A bare name of OpenAI's, such as gpt-4o, goes to OpenAI.
    """
    check_model(model_name)
    check_names(options, ResponseOptions.__annotations__)
    if use_api and use_api != "openai":
        raise InvalidInput(
            f"use_api can't be {use_api!r}. Use 'openai', with OPENAI_BASE_URL for another "
            "provider, or None.",
            param="use_api",
        )
    remote = bool(use_api) or is_openai_name(model_name)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    account, caching = given.pop("api_account", None), given.pop("enable_prefix_caching", None)
    _complete(given, reasons=remote and is_reasoning_name(model_name))
    # `extra` may hold a key.
    shown = {name: value for name, value in given.items() if name != "extra"}
    log.debug("Asking %s: %r, with %r", model_name, messages, shown)
    if remote:
        reply = _ask_remote(messages, model_name, given, account)
    else:
        reply = _ask_local(messages, model_name, given, vllm=use_vllm, caching=caching)
    log.debug("%s answered: %r, with %r", model_name, reply.text, reply.usage)
    return reply.text, reply.logprobs, _counts(model_name, reply.usage)


def is_openai_name(name: str) -> bool:
    """A folder of that name counts only if it holds weights: results are often kept in one."""
    if len(name) > 200 or not _OPENAI_NAME.fullmatch(name) or name.endswith(".gguf"):
        return False
    return not any(any(Path(name).glob(pattern)) for pattern in ("*.safetensors", "*.gguf"))


def remote_address(account: object, environment: Mapping[str, str]) -> tuple[str, str | None]:
    """The URL and its key. A server of one's own may need none."""
    url = environment.get("OPENAI_BASE_URL", "").strip()
    variable = f"{'OPENAI' if account is None else account}_API_KEY"
    key = (environment.get(variable) or environment.get(variable.upper(), "")).strip()
    if not key and (account is not None or not url):
        # People paste the key itself where the account's name belongs.
        named = variable.upper() if re.fullmatch(r"\w{1,32}", variable) else "<ACCOUNT>_API_KEY"
        raise InvalidInput(
            f"{named} is not set. Put the key in that environment variable, or name another "
            "account in api_account.",
            param="api_account",
        )
    return url or _OPENAI_URL, key or None


def _complete(options: dict[str, Any], *, reasons: bool) -> None:
    if "presense_penalty" in options:
        if "presence_penalty" in options:
            raise InvalidInput("presense_penalty is presence_penalty, misspelt. Give only one.")
        options["presence_penalty"] = options.pop("presense_penalty")
    if not any(name in options for name in _LIMITS):
        options["max_tokens"] = 256
    if options.get("top_logprobs"):
        options.setdefault("logprobs", True)
    # OpenAI's reasoning models refuse any value but 1.
    if not reasons:
        options.setdefault("temperature", 0.6)
        options.setdefault("top_p", 0.9)


def _ask_remote(messages: Messages, model: str, options: dict[str, Any], account: object) -> Reply:
    return _remote_client(*remote_address(account, os.environ)).chat(model, messages, **options)


@functools.lru_cache(maxsize=32)
def _remote_client(url: str, key: str | None) -> Client:
    return Client(url=url, api_key=key)


def _ask_local(
    messages: Messages, model: str, options: dict[str, Any], *, vllm: bool, caching: object
) -> Reply:
    request = chat_request(messages, options, Limits(), streamed=False)
    reuse = caching is None or bool(caching)
    sampling = request.sampling.over(_NEUTRAL)
    request = msgspec.structs.replace(request, sampling=sampling, reuse_prefix=reuse, verbatim=True)
    with process_lock():
        session, models = _local_models()
    return session.job(model, lambda backend: models.ask(backend, model, request, vllm)).wait()


@functools.cache
def _local_models() -> tuple[Session, Unquantized]:
    return Session(InProcess(Settings())), Unquantized()


def _counts(model: str, usage: Usage) -> Counts:
    if usage.input_tokens is None or usage.output_tokens is None:
        _warn_of_counts(model)
    return Counts(input_tokens=usage.input_tokens or 0, output_tokens=usage.output_tokens or 0)


@functools.cache
def _warn_of_counts(model: str) -> None:
    log.warning("The server of %s does not count tokens, so its usage shows 0.", model)
