"""Checks a request against an engine's capabilities. What the engine lacks is refused by name.

Capabilities are closed by default. Each field of `Sampling` and `Generation` is a capability of
the same name, which a request needs as soon as it sets the field. So a new field is refused by
every engine until that engine's `EngineSpec` declares it.
"""

import functools
from collections.abc import Collection, Iterator

import msgspec

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import Conversation, Generation, Sampling

# The fields that every engine must handle, and that none has to declare. Adding a name here makes
# that promise for all engines at once, so a new option usually doesn't belong here.
BASELINE = frozenset(
    {
        *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
        *("max_tokens", "n", "stop", "seed", "ignore_eos", "parallel_tool_calls"),
        # These describe the request or its caller, and ask for no feature.
        *("prompts", "sampling", "newer_limit_name", "older_call_fields", "reuse_prefix"),
        *("verbatim", "streamed", "extra", "trace", "preferences"),
    }
)

# Capabilities that are not the name of a field.
DERIVED = frozenset(
    {
        # A required or named tool call, or a `strict` tool.
        "enforced_calls",
        # Images, audio and files that are sent inside the request.
        "media",
        # Images, audio and files behind a URL, which the engine would have to fetch.
        "media_urls",
    }
)

# The fields for which `_needs` has a rule of its own.
_SPECIAL_FIELDS = frozenset(
    {
        *("response_format", "reasoning_effort", "verbosity", "suffix", "allowed_replies"),
        *("tools", "tool_choice", "echo", "prompt_only", "logit_bias", "top_logprobs"),
    }
)

# Values that switch an option off, and so need no support from the engine.
_NEUTRAL_VALUES = {"repetition_penalty": 1}

# Each completes "The NAME engine ...". A capability that has no entry gets a general remedy.
_REMEDIES = {
    "tools": "can't call tools. Send the request without them.",
    "response_format": "can't enforce a format. Ask for it in the prompt.",
    "reasoning_effort": "has no such switch. Pass the template's own in chat_template_kwargs.",
    "verbosity": "has no such switch. Ask for the length in the prompt.",
    "suffix": "doesn't fill in. Write the model's infill tokens into the prompt.",
    "media": "reads only text parts.",
    "media_urls": "may not fetch URLs. Send the content as a data: URL.",
    "enforced_calls": 'can\'t enforce a call. Use tool_choice "auto", and tools without strict.',
    "logit_bias": "can't bias tokens. Leave it out, or use another engine.",
    "top_logprobs": "gives only the chosen token's logprob. Ask for 0 others.",
    "repetition_penalty": "has no such penalty. Use frequency_penalty or presence_penalty.",
    "echo": "can't echo or score a prompt. Use native, llamacpp, transformers or vllm.",
}


def check_capabilities(request: Generation, engine: str, offered: Collection[str]) -> None:
    """Refuses the first option of `request` that is neither in the baseline nor `offered`."""
    for capability, param in _needs(request):
        if capability not in offered:
            general = f"doesn't support {capability}. Leave it out, or use another engine."
            raise unsupported(param, f"The {engine} engine {_REMEDIES.get(capability, general)}")


def supported_sampling(sampling: Sampling, offered: Collection[str]) -> Sampling:
    """Returns `sampling` without the options that `check_capabilities` would refuse."""
    lacking = [name for name in _options_set(sampling) if name not in offered]
    return msgspec.structs.replace(sampling, **dict.fromkeys(lacking)) if lacking else sampling


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and dimensions > width:
        raise InvalidInput(
            f"dimensions is {dimensions}, and this model's vectors have {width}. "
            f"Ask for at most {width}, or leave it out.",
            param="dimensions",
        )


def _needs(request: Generation) -> Iterator[tuple[str, str]]:
    """Yields each capability that the request needs, with the API parameter that asks for it."""
    options = ("response_format", "reasoning_effort", "verbosity", "suffix")
    yield from ((name, name) for name in options if getattr(request, name) is not None)
    if request.allowed_replies:
        yield "response_format", "guided_choice"
    if request.tools:
        yield "tools", "tools"
        older = request.older_call_fields
        if request.tool_choice not in (None, "none", "auto"):
            yield "enforced_calls", "function_call" if older else "tool_choice"
        for i, tool in enumerate(request.tools):
            if tool.strict and request.tool_choice != "none":
                yield (
                    "enforced_calls",
                    f"functions[{i}]" if older else f"tools[{i}].function.strict",
                )
    if request.echo or request.prompt_only:
        yield "echo", "echo" if request.echo else "max_tokens"
    if request.logit_bias:
        yield "logit_bias", "logit_bias"
    if request.top_logprobs:
        chat = isinstance(request.prompts[0], Conversation)
        yield "top_logprobs", "top_logprobs" if chat else "logprobs"
    for name in (*_options_set(request.sampling), *_options_set(request)):
        yield name, name
    for prompt in request.prompts:
        for i, message in enumerate(prompt.messages if isinstance(prompt, Conversation) else ()):
            if message.role == "tool" or message.tool_calls:
                yield "tools", f"messages[{i}].{'tool_calls' if message.tool_calls else 'role'}"
            for j, part in enumerate(message.parts):
                if part["type"] not in ("text", "refusal"):
                    yield "media", f"messages[{i}].content[{j}]"
                    if _holds_url(part):
                        yield "media_urls", f"messages[{i}].content[{j}]"


def _options_set(options: Sampling | Generation) -> Iterator[str]:
    """Yields the ordinary fields outside the baseline that hold a value with an effect."""
    for name, without_effect in _ordinary_options(type(options)):
        if getattr(options, name) not in without_effect:
            yield name


@functools.cache
def _ordinary_options(shape: type[msgspec.Struct]) -> list[tuple[str, tuple[object, object]]]:
    """Pairs each field that needs a capability of its name with its default and neutral values."""
    options = []
    for field in msgspec.structs.fields(shape):
        if field.name not in BASELINE | _SPECIAL_FIELDS:
            factory = field.default_factory
            default = field.default if factory is msgspec.NODEFAULT else factory()
            options.append((field.name, (default, _NEUTRAL_VALUES.get(field.name, default))))
    return options


def _holds_url(value: object, name: str = "") -> bool:
    """Searches the whole of a message's part, because servers differ in where they expect a URL.

    llama-server even fetches one that is given as `data`.
    """
    if isinstance(value, dict):
        return any(_holds_url(inner, key) for key, inner in value.items())
    if isinstance(value, list):
        return any(_holds_url(inner, name) for inner in value)
    if not isinstance(value, str) or name == "type" or value.startswith("data:"):
        return False
    return name.endswith("url") or ":" in value[:64]
