"""Reads a reply of any of the four APIs, strictly, and without tokenrig's own readers."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}


class Fault(Exception):
    """The server broke a promise."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Fault(otherwise)


@dataclass
class Choice:
    text: str = ""
    arguments: str = ""
    logprobs: list[float] = field(default_factory=list)
    finishes: int = 0


@dataclass
class Reply:
    choices: dict[int, Choice] = field(default_factory=lambda: defaultdict(Choice))
    # The message of the error that it ended with.
    error: str | None = None


def read_reply(api: str, status: int, body: bytes, *, streamed: bool) -> Reply:
    reply = Reply()
    try:
        if status != 200:
            reply.error = _error(api, json.loads(body))
        elif streamed:
            _STREAMS[api](api, _events(body), reply)
        else:
            _WHOLES[api](json.loads(body), reply)
    except (ValueError, LookupError, TypeError) as error:
        raise Fault(f"malformed ({error!r}): {body[-200:]!r}") from None
    return reply


def _error(api: str, document: dict) -> str:
    error = document["error"]
    names = {"type", "message"} if api == "messages" else {"type", "message", "param", "code"}
    require(error.keys() == names and error["message"], f"a malformed error: {document}")
    require(api != "messages" or document["type"] == "error", f"an untyped error: {document}")
    return error["message"]


def _events(body: bytes) -> list:
    require(body.endswith(b"\n\n"), f"the stream ends inside an event: {body[-80:]!r}")
    data = [line[6:] for line in body.split(b"\n") if line.startswith(b"data: ")]
    return [item if item == b"[DONE]" else json.loads(item) for item in data]


def _choices(document: dict, reply: Reply) -> None:
    for given in document["choices"]:
        choice = reply.choices[given["index"]]
        message = given.get("message") or given.get("delta") or {}
        choice.text += given.get("text") or message.get("content") or ""
        for call in message.get("tool_calls") or ():
            choice.arguments += call["function"].get("arguments", "")
        scores = given.get("logprobs") or {}
        choice.logprobs += [entry["logprob"] for entry in scores.get("content") or ()]
        choice.logprobs += [one for one in scores.get("token_logprobs", ()) if one is not None]
        choice.finishes += given["finish_reason"] is not None


def _chunks(api: str, events: list, reply: Reply) -> None:
    require(events.pop() == b"[DONE]", "the stream has no [DONE]")
    if "error" in events[-1]:
        reply.error = _error(api, events.pop())
    require(len({chunk["id"] for chunk in events}) <= 1, "chunks of two replies in one stream")
    for chunk in events:
        _choices(chunk, reply)


def _response(document: dict, reply: Reply) -> None:
    choice = reply.choices[0]
    for item in document["output"]:
        choice.arguments += item.get("arguments", "")
        for part in item.get("content") or ():
            choice.text += part["text"]
            choice.logprobs += [entry["logprob"] for entry in part.get("logprobs") or ()]
    choice.finishes += document["status"] in ("completed", "incomplete")


def _response_events(api: str, events: list, reply: Reply) -> None:
    numbers = [event["sequence_number"] for event in events]
    require(numbers == list(range(len(events))), "events are missing or out of order")
    last = events[-1]
    if last["type"] == "response.failed":
        reply.error = last["response"]["error"]["message"]
        return
    _response(last["response"], reply)
    deltas = "".join(event["delta"] for event in events if event["type"].endswith(".delta"))
    choice = reply.choices[0]
    require(deltas == choice.text + choice.arguments, "the deltas differ from the whole")


def _message(document: dict, reply: Reply) -> None:
    choice = reply.choices[0]
    for block in document["content"]:
        choice.text += block.get("text", "")
        choice.arguments += json.dumps(block["input"]) if "input" in block else ""
    choice.finishes += document["stop_reason"] is not None


def _message_events(api: str, events: list, reply: Reply) -> None:
    if events[-1]["type"] == "error":
        reply.error = _error(api, events.pop())
    else:
        require(events[-1]["type"] == "message_stop", "the stream has no message_stop")
    choice = reply.choices[0]
    for delta in (event["delta"] for event in events if "delta" in event):
        choice.text += delta.get("text", "")
        choice.arguments += delta.get("partial_json", "")
        choice.finishes += delta.get("stop_reason") is not None


_WHOLES = {"chat": _choices, "completions": _choices, "responses": _response, "messages": _message}
_STREAMS = {
    "chat": _chunks,
    "completions": _chunks,
    "responses": _response_events,
    "messages": _message_events,
}
