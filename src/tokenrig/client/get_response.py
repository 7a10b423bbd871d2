"""`tokenrig.get_response`: one call for every engine, with the defaults that research code has."""

import functools
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import msgspec

from tokenrig.client.clients import Client
from tokenrig.client.get_response_unquantized import Unquantized
from tokenrig.client.in_process import InProcess
from tokenrig.client.loop import process_lock
from tokenrig.client.reply import Reply, TokenEntry
from tokenrig.client.requests import chat_request, check_model, check_names
from tokenrig.client.requests_options import Messages, ResponseOptions
from tokenrig.client.session import Session
from tokenrig.config.settings import Settings
from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Usage
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Sampling
from tokenrig.protocol.upstream.providers import is_reasoning_name

log = logging.getLogger("tokenrig")

_OPENAI_URL = "https://api.openai.com/v1"
# Not gpt2, gpt-oss-20b, nor anything with an owner's name before it.
_OPENAI_NAME = re.compile(r"(ft:)?(gpt-([3-9]|\d\d)|chatgpt-|o[1-9]\d?(?![^-:]))[\w.:-]*")
_LIMITS = ("max_tokens", "max_completion_tokens", "max_length")
# So that what a model's own files advise changes no experiment's results.
_NEUTRAL = Sampling(top_k=0, min_p=0, frequency_penalty=0, presence_penalty=0, repetition_penalty=1)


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
