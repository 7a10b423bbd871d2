"""For each API, the events of a stream and a whole reply, with most of what its reader reads."""

import json
from typing import Any

from tests.support.api_streams import FINAL, STREAMS

_TIMINGS = {"timings": {"queue_ms": 1, "prefill_ms": 2, "decode_ms": 3}}
_DETAILS = {
    "prompt_tokens_details": {"cached_tokens": 1},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
_USAGE = {"usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5} | _DETAILS}
_SCORE = {"token": "é", "logprob": -1, "bytes": [195, 169]}
_SCORES = {"logprobs": {"content": [_SCORE | {"top_logprobs": [_SCORE]}]}}
_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
_SAID = {"content": "é", "reasoning_content": "Hm", "tool_calls": [_CALL]}
_END = {"index": 0, "finish_reason": "tool_calls", "stop_reason": "a"}
_TEXT = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}], "text_offset": [0]}


def _events(endpoint: str) -> list[Any]:
    return [json.loads(event.partition(b"data: ")[2]) for event in STREAMS[endpoint]]


REPLIES: dict[str, tuple[list[Any], Any]] = {
    "chat": (
        [
            {"choices": [{"index": 0, "delta": _SAID} | _SCORES]},
            {"choices": [{"text": "a", "logprobs": _TEXT}]},
            {"choices": [_END]} | _USAGE | _TIMINGS,
        ],
        {"choices": [{"message": _SAID} | _END | _SCORES]} | _USAGE,
    ),
    "responses": (_events("responses"), FINAL | _TIMINGS),
    "messages": (
        _events("messages"),
        {
            "content": [{"type": "text", "text": "é"}, {"type": "tool_use", "input": {"a": 1}}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 3, "output_tokens": 2},
        },
    ),
    "embeddings": ([], {"data": [{"embedding": [0.5]}]} | _USAGE),
}
