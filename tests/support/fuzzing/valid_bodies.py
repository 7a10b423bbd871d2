"""Requests that use most of each route's fields, and that a tiny model answers."""

from typing import Any

_SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "pattern": "^a+$", "maxLength": 3},
        "b": {"type": "array", "items": {"$ref": "#/$defs/b"}, "minItems": 1},
    },
    "$defs": {"b": {"anyOf": [{"type": "number", "minimum": 1, "multipleOf": 2}, {"enum": ["c"]}]}},
    "required": ["a"],
    "additionalProperties": False,
}
_SMALL = {"type": "object"}
_HI = [{"role": "user", "content": "Hi"}]
_CHAT = {"model": "chat", "max_tokens": 2}
_SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "frequency_penalty": 1,
    "presence_penalty": 1,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1},
    "ignore_eos": True,
    "stop": ["zz"],
    "n": 2,
}
# The tiny model's tokens are bytes, and this many get past a call's name.
_A_CALL = 48
_CALL = {"name": "f", "arguments": '{"a": "a"}'}

BODIES: list[tuple[str, dict[str, Any]]] = [
    (
        "/v1/completions",
        _CHAT | _SAMPLING | {"prompt": ["a", [4, 5]], "echo": True, "logprobs": 1, "user": "u"},
    ),
    (
        "/v1/chat/completions",
        _CHAT
        | {
            "messages": [
                {"role": "system", "content": [{"type": "text", "text": "Be"}], "name": "n"},
                {
                    "role": "assistant",
                    "reasoning_content": "Hm",
                    "tool_calls": [{"id": "c", "type": "function", "function": _CALL}],
                },
                {"role": "tool", "tool_call_id": "c", "content": "1"},
            ],
            "tools": [
                {
                    "type": "function",
                    "function": {"name": "f", "parameters": _SCHEMA, "strict": True},
                }
            ],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "parallel_tool_calls": False,
            "max_tokens": _A_CALL,
        },
    ),
    (
        "/v1/chat/completions",
        _CHAT
        | {
            "messages": _HI,
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "r", "schema": _SCHEMA},
            },
            "chat_template_kwargs": {"a": 1},
            "stream_options": {"include_usage": True},
            "logprobs": True,
            "top_logprobs": 1,
        },
    ),
    ("/v1/chat/completions", _CHAT | {"messages": _HI, "functions": [{"name": "f"}]}),
    (
        "/v1/responses",
        {
            "model": "chat",
            "max_output_tokens": _A_CALL,
            "instructions": "Be",
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                {"type": "function_call", "call_id": "c"} | _CALL,
                {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "a"},
                {"type": "function_call_output", "call_id": "c", "output": "1"},
            ],
            "tools": [
                {"type": "function", "name": "f", "parameters": _SMALL},
                {
                    "type": "custom",
                    "name": "g",
                    "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
                },
                {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "h"}]},
            ],
            "tool_choice": {"type": "custom", "name": "g"},
        },
    ),
    (
        "/v1/responses",
        {
            "model": "chat",
            "max_output_tokens": 2,
            "input": "Hi",
            "text": {"format": {"type": "json_schema", "name": "r", "schema": _SMALL}},
            "reasoning": {"effort": "low"},
            "metadata": {"a": "b"},
            "top_logprobs": 1,
        },
    ),
    (
        "/v1/messages",
        _CHAT
        | {
            "system": [{"type": "text", "text": "Be"}],
            "messages": [
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm"},
                        {"type": "tool_use", "id": "c", "name": "f", "input": {"a": "a"}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "c", "content": "1"},
                        {"type": "document", "source": {"type": "text", "data": "a"}},
                    ],
                },
            ],
            "tools": [{"name": "f", "input_schema": _SMALL, "input_examples": [{"a": "a"}]}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "stop_sequences": ["zz"],
            "max_tokens": _A_CALL,
        },
    ),
    (
        "/v1/messages/count_tokens",
        {
            "model": "chat",
            "messages": _HI,
            "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": _SMALL}},
        },
    ),
    ("/v1/embeddings", {"model": "embed", "input": ["a", [4, 5]], "dimensions": 8}),
    ("/tokenize", {"model": "chat", "prompt": "a", "add_special_tokens": True}),
    ("/detokenize", {"model": "chat", "tokens": [4, 5]}),
]

_TEST = {"name": "t", "target": "served:chat"}
_CLOSED = {
    "concurrency": [1, 2],
    "requests": 2,
    "warmup": 1,
    "max_total_tokens": 999,
    "seed": 1,
    "input_tokens": "8-9",
    "prefix_tokens": 1,
    "turns": 2,
    "think_time": "1s",
    "processes": 1,
    "max_tokens": 2,
    "temperature": 1,
    "timeout": 5,
    "idle_timeout": "5s",
    "thinking": "on",
    "extra": {"top_k": 1},
    "slo": ["ttft_p95<1s"],
}
_OPEN = {"rate": [1.5], "arrival": "gamma", "burstiness": 1, "ramp": 1, "duration": 2}
_SEARCH = {"by": "rate", "max": 5, "slo": ["errors<1%"], "prompt": "a", "endpoint": "messages"}
# These are only saved, so nothing is sent to it.
_URL = "http://127.0.0.1:8200/v1"

CONSOLE_BODIES: list[tuple[str, dict[str, Any]]] = [
    ("/api/tests", _TEST | {"options": _CLOSED, "description": "d", "webhooks": []}),
    ("/api/tests", _TEST | {"options": _OPEN, "messages": [{"role": "user", "text": "a"}]}),
    ("/api/tests", _TEST | {"options": _SEARCH}),
    ("/api/targets", {"name": "t", "url": _URL, "model": "m", "key": "k", "headers": "A: b"}),
    ("/api/webhooks", {"name": "w", "kind": "feishu", "url": _URL, "secret": "s"}),
]
