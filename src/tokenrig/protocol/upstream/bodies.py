"""Builds the body that a remote is sent for a request. What the caller left out is not sent."""

from typing import Any

import msgspec

from tokenrig.core.requests import (
    Conversation,
    Embedding,
    Generation,
    Message,
    NamedTool,
    Prompt,
    RawText,
    TokenIds,
)
from tokenrig.protocol import urls
from tokenrig.protocol.chat import ChatRequest
from tokenrig.protocol.completions import CompletionRequest
from tokenrig.protocol.embeddings import EmbeddingRequest
from tokenrig.protocol.tools import FunctionCall

Fields = dict[str, Any]

_OURS = {
    urls.CHAT: frozenset(ChatRequest.__struct_fields__),
    urls.COMPLETIONS: frozenset(CompletionRequest.__struct_fields__),
    urls.EMBEDDINGS: frozenset(EmbeddingRequest.__struct_fields__),
}


def generation_body(request: Generation, model: str | None) -> tuple[str, Fields]:
    """The route to post to, and the body, which holds only plain JSON values."""
    first = request.prompts[0]
    if isinstance(first, Conversation):
        route, own = urls.CHAT, _chat(request, first)
    else:
        route = urls.COMPLETIONS
        own = {
            "prompt": _inputs(request.prompts),
            "logprobs": request.top_logprobs,
            "suffix": request.suffix,
            "echo": request.echo or None,
        }
    fields = {
        "model": model,
        **own,
        **msgspec.to_builtins(request.sampling),
        "n": request.n if request.n > 1 else None,
        "stop": list(request.stop) or None,
        "seed": request.seed,
        "logit_bias": {str(token): bias for token, bias in request.logit_bias.items()} or None,
        "ignore_eos": request.ignore_eos or None,
    }
    if request.prompt_only:
        fields["max_tokens"] = 0
    if request.streamed:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    return route, _with_extra(route, fields, request.extra)


def embedding_body(request: Embedding, model: str | None) -> Fields:
    fields = {
        "model": model,
        "input": [_input(item) for item in request.inputs],
        "encoding_format": "base64",
        "dimensions": request.dimensions,
    }
    return _with_extra(urls.EMBEDDINGS, fields, request.extra)


def _message(message: Message) -> Fields:
    fields: Fields = {"role": message.role, "content": list(message.parts) or message.content}
    if message.tool_calls:
        fields["content"] = fields["content"] or None
        fields["tool_calls"] = msgspec.to_builtins(list(map(FunctionCall.of, message.tool_calls)))
    for name in ("name", "reasoning_content", "tool_call_id"):
        if (value := getattr(message, name)) is not None:
            fields[name] = value
    return fields


def _chat(request: Generation, conversation: Conversation) -> Fields:
    choice = request.tool_choice
    return {
        "messages": list(map(_message, conversation.messages)),
        "chat_template_kwargs": conversation.template_options or None,
        "logprobs": request.top_logprobs is not None or None,
        "top_logprobs": request.top_logprobs or None,
        "tools": list(map(_function, request.tools)) or None,
        "tool_choice": _function(choice) if isinstance(choice, NamedTool) else choice,
        # Some models refuse it, and a caller of `functions` has not sent it.
        "parallel_tool_calls": None if request.older_call_fields else request.parallel_tool_calls,
        "response_format": request.response_format,
        "reasoning_effort": request.reasoning_effort,
        "verbosity": request.verbosity,
    }


def _function(function: msgspec.Struct) -> Fields:
    return {"type": "function", "function": msgspec.to_builtins(function)}


def _inputs(prompts: tuple[Prompt, ...]) -> object:
    """Some servers take only a single prompt, and not in a list."""
    return _input(prompts[0]) if len(prompts) == 1 else list(map(_input, prompts))


def _input(prompt: Prompt) -> str | list[int]:
    assert isinstance(prompt, RawText | TokenIds)
    return prompt.text if isinstance(prompt, RawText) else list(prompt.ids)


def _with_extra(route: str, fields: Fields, extra: Fields) -> Fields:
    given = {name: value for name, value in fields.items() if value is not None}
    _fill(given, {name: extra[name] for name in ("messages", "tools") if name in extra})
    return given | {name: value for name, value in extra.items() if name not in _OURS[route]}


def _fill(target: Any, unknown: dict[Any, Any]) -> None:
    """Puts unknown fields back into the items that they came in. A value of None removes one."""
    for key, value in unknown.items():
        if value is None:
            target.pop(key, None)
        elif isinstance(target, list) or (key in target and isinstance(value, dict)):
            _fill(target[key], value)
        else:
            target[key] = value
