"""The options that the library's calls take, and the requests that are made of them."""

import difflib
import functools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Embedding, Generation, RawText
from tokenrig.protocol.body import B, BodyDecoder
from tokenrig.protocol.chat import ChatRequest
from tokenrig.protocol.embeddings import EmbeddingRequest

# A text stands for one message from the user.
Messages = str | Sequence[Mapping[str, Any]]

# Providers also limit the tokens in one request: OpenAI to 300,000.
_EMBEDDING_BYTES = 250_000
# Decoders are reused, since each logs an unknown field only once.
_decoder = functools.cache(BodyDecoder)
_REMEDIES = {
    "stream": "Call stream() for events, and chat() for a whole reply.",
    "extra_body": "Did you mean 'extra'?",
    "max_new_tokens": "Did you mean 'max_tokens'?",
}


class SamplingOptions(TypedDict, total=False):
    """`None` is the same as leaving an option out."""

    max_tokens: int | None
    max_completion_tokens: int | None
    max_length: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: str | None
    verbosity: str | None
    # Fields for a provider, sent as they are.
    extra: Mapping[str, Any] | None


class ChatOptions(SamplingOptions, total=False):
    n: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class ResponseOptions(SamplingOptions, total=False):
    presense_penalty: float | None
    enable_prefix_caching: bool | None
    api_account: str | None


class ConnectionOptions(TypedDict, total=False):
    """Options for a client with a URL. Each means the same as a remote model's setting."""

    headers: Mapping[str, str]
    retries: int
    timeout: float | str
    idle_timeout: float | str
    ca_bundle: str
    reasoning_model: bool


def check_names(options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            near = [f"Did you mean '{n}'?" for n in difflib.get_close_matches(name, known, n=1)]
            advice = [*near, f"A provider's own field goes in extra={{{name!r}: ...}}."]
            raise InvalidInput(
                f"There is no option {name!r}. {_REMEDIES.get(name) or ' '.join(advice)}",
                param=name,
            )


def check_model(model: object) -> None:
    if not isinstance(model, str) or not model or not model.isprintable():
        raise InvalidInput(
            "The model must be a name or a path, as a str of plain text.", param="model"
        )


def as_messages(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def chat_request(
    messages: object, options: Mapping[str, Any], limits: Limits, *, streamed: bool
) -> Generation:
    check_names(options, ChatOptions.__annotations__)
    fields = {**options, "messages": as_messages(messages), "stream": streamed}
    body, extra = _read(fields, ChatRequest, limits)
    return body.generation(limits, extra)


def embedding_requests(fields: Mapping[str, Any], limits: Limits) -> list[Embedding]:
    """Splits the inputs into as many requests as the limits require."""
    body, extra = _read(fields, EmbeddingRequest, limits)
    whole = body.embedding(msgspec.structs.replace(limits, embedding_inputs=2**62), extra)
    cuts = list(_cuts(whole, limits.embedding_inputs))
    spans = zip([0, *cuts], [*cuts, None], strict=True)
    return [msgspec.structs.replace(whole, inputs=whole.inputs[a:b]) for a, b in spans]


def _cuts(request: Embedding, most: int) -> Iterator[int]:
    count = size = 0
    for i, item in enumerate(request.inputs):
        length = len(item.text.encode() if isinstance(item, RawText) else item.ids)
        if count and (count == most or size + length > _EMBEDDING_BYTES):
            yield i
            count = size = 0
        count, size = count + 1, size + length


def _read(fields: Mapping[str, Any], shape: type[B], limits: Limits) -> tuple[B, dict[str, Any]]:
    own = dict(fields)
    given = own.pop("extra", None)
    extra = json.loads(as_json({"extra": {} if given is None else given}))["extra"]
    if not isinstance(extra, dict):
        raise InvalidInput("Invalid 'extra': expected a dict of fields.", param="extra")
    for name in list(extra):
        if name in (*shape.__struct_fields__, "engine"):
            raise InvalidInput(
                f"{name!r} is not a provider's own field. Take it out of 'extra'.", param="extra"
            )
        if name in shape.unsupported:
            own[name] = extra.pop(name)
    body, of_items = _decoder(limits.json_depth).decode(as_json(own), shape)
    return body, of_items | extra


def as_json(fields: Mapping[str, Any]) -> bytes:
    """Not with msgspec, which would write NaN as null, and so drop an option."""
    members = []
    for name, value in fields.items():
        try:
            text = json.dumps(value, allow_nan=False, ensure_ascii=False, default=_plain)
            members.append(f'"{name}":{text}'.encode())
        except (TypeError, ValueError, RecursionError) as error:
            cause = "it holds a lone surrogate" if isinstance(error, UnicodeError) else error
            raise InvalidInput(f"Invalid '{name}': {cause}.", param=name) from None
    return b"{%b}" % b",".join(members)


def _plain(value: Any) -> object:
    """Takes numpy's and pandas' values, and the message objects of the openai SDK."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_none=True)
    raise TypeError(f"a {type(value).__name__} can't be sent as JSON")
