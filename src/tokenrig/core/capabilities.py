"""What a request needs of an engine. What the engine lacks is refused by name, never dropped."""

from collections.abc import Collection, Iterator
from typing import Literal

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.requests import Conversation, Generation

Capability = Literal[
    "tools",
    "response_format",
    "reasoning_effort",
    "verbosity",
    "suffix",
    # Images, audio and files, in the request itself.
    "media",
    # The same, behind a URL that the engine would fetch.
    "media_urls",
    # A required or named call, and `strict` tools.
    "enforced_calls",
    "logit_bias",
    "top_logprobs",
    "repetition_penalty",
    # Also a `max_tokens` of 0.
    "echo",
]

_REMEDIES: dict[Capability, str] = {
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


def check_capabilities(request: Generation, engine: str, offered: Collection[Capability]) -> None:
    for capability, param in _needs(request):
        if capability not in offered:
            raise unsupported(param, f"The {engine} engine {_REMEDIES[capability]}")


def check_dimensions(dimensions: int | None, width: int) -> None:
    if dimensions is not None and dimensions > width:
        raise InvalidInput(
            f"dimensions is {dimensions}, and this model's vectors have {width}. "
            f"Ask for at most {width}, or leave it out.",
            param="dimensions",
        )


def _needs(request: Generation) -> Iterator[tuple[Capability, str]]:
    options: tuple[Capability, ...] = ("response_format", "reasoning_effort", "verbosity", "suffix")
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
    if request.sampling.repetition_penalty not in (None, 1):
        yield "repetition_penalty", "repetition_penalty"
    for prompt in request.prompts:
        for i, message in enumerate(prompt.messages if isinstance(prompt, Conversation) else ()):
            if message.role == "tool" or message.tool_calls:
                yield "tools", f"messages[{i}].{'tool_calls' if message.tool_calls else 'role'}"
            for j, part in enumerate(message.parts):
                if part["type"] not in ("text", "refusal"):
                    yield "media", f"messages[{i}].content[{j}]"
                    if _points_elsewhere(part):
                        yield "media_urls", f"messages[{i}].content[{j}]"


def _points_elsewhere(value: object, name: str = "") -> bool:
    """Servers differ in where a part's URL goes, and llama-server takes one as `data` too."""
    if isinstance(value, dict):
        return any(_points_elsewhere(inner, key) for key, inner in value.items())
    if isinstance(value, list):
        return any(_points_elsewhere(inner, name) for inner in value)
    if not isinstance(value, str) or name == "type" or value.startswith("data:"):
        return False
    return name.endswith("url") or ":" in value[:64]
