"""Sample streams of the Responses and Messages APIs, and an exchange made of given reads."""

import json
from array import array
from itertools import accumulate

from tokenrig.loadtest.exchange import Exchange


def event(kind, **fields):
    data = json.dumps({"type": kind, **fields}, ensure_ascii=False)
    return f"event: {kind}\ndata: {data}\n\n".encode()


def block(kind, **fields):
    return event("content_block_start", index=0, content_block={"type": kind, **fields})


def delta(kind, **fields):
    return event("content_block_delta", index=0, delta={"type": kind, **fields})


CACHED = {"cache_read_input_tokens": 20, "cache_creation_input_tokens": 7}
FINAL = {
    "status": "completed",
    "error": None,
    "output": [{"type": "message", "content": [{"type": "output_text", "text": "é"}]}],
    "usage": {
        "input_tokens": 30,
        "output_tokens": 9,
        "total_tokens": 39,
        "input_tokens_details": {"cached_tokens": 20},
    },
}
# In both, the events from the fourth to the seventh have content.
STREAMS = {
    "responses": [
        event("response.created", response={"status": "in_progress", "output": [], "error": None}),
        event("response.output_item.added", item={"type": "reasoning", "summary": []}),
        event("response.output_text.delta", delta=""),
        event("response.reasoning_summary_text.delta", delta="hm"),
        event("response.output_text.delta", delta="é"),
        event("response.output_item.added", item={"type": "function_call", "name": "f"}),
        event("response.function_call_arguments.delta", delta="{}"),
        event("response.output_text.done", text="é"),
        event("response.output_item.done", item=FINAL["output"][0]),
        event("response.completed", response=FINAL),
    ],
    "messages": [
        event("message_start", message={"usage": {"input_tokens": 3, "output_tokens": 1} | CACHED}),
        event("ping"),
        block("thinking", thinking=""),
        delta("thinking_delta", thinking="hm"),
        delta("text_delta", text="é"),
        block("tool_use", id="c", name="f", input={}),
        delta("input_json_delta", partial_json="{}"),
        delta("signature_delta", signature="s"),
        event("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 9}),
        event("message_stop"),
    ],
}


def exchange(reads):
    """A read's time is the number of bytes so far."""
    stamps = array("q", [n for end in accumulate(map(len, reads)) for n in (end, end)])
    return Exchange(0, 10**6, None, 200, {}, b"".join(reads), stamps.tobytes())
