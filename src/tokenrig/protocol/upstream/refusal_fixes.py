"""The changes that may be made to a request's body when a remote refuses it.

Each leaves out a hint, or something that tokenrig added or translated, or spells the same request
in another way. None of them changes the body that it is given.
"""

import hashlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from tokenrig.protocol.signatures import is_signature

Fields = dict[str, Any]

OLDER_LIMIT, NEWER_LIMIT = "max_tokens", "max_completion_tokens"
LIMITS = (OLDER_LIMIT, NEWER_LIMIT, "max_output_tokens")
# A refusal of the limit's size, as opposed to its name.
LIMIT_OUT_OF_RANGE = re.compile(
    r"(?=.*(max\w{0,12}tokens|(output|completion)[ _](tokens|length)))"
    r".*(too (large|big|high)|at (most|least)|(less|greater|more) than|exceed|range|between|"
    r"m(ax|in)imum)",
    re.I | re.S,
)

_ORDINARY_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_SHORT_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Some providers accept reasoning_effort, but not together with one of these fields.
_AT_ODDS_WITH_EFFORT = ("tools", "response_format", "temperature", "top_p", "top_k", "logprobs")
# A client sends these back because a reply had them, or because its SDK added them.
_OF_PAST_REPLIES = ("annotations", "citations", "images", "executed_tools", "parsed")
_OF_PAST_CALLS = ("index", "parsed_arguments")


@dataclass(frozen=True)
class Change:
    name: str
    # What it does, as a clause for a log or a result.
    words: str
    # Returns the changed body, or the very same object if there is nothing to change.
    apply: Callable[[Fields], Fields]
    # A regular expression that matches the refusals which ask for this change.
    named_by: str
    # Groups requests, so that what is learnt from one refusal applies only to similar ones. A
    # body's case is the change's name followed by this text, which is empty or begins with "=".
    # None means that nothing can be learnt, because the fault may lie in what this client sent.
    case: Callable[[Fields], str | None] = lambda _: ""
    chat_only: bool = True
    # It may make the reply worse, so later requests get it only if a refusal named it.
    lossy: bool = False
    # It adds something that may itself be refused, so it is undone if it was a wrong guess.
    adds: bool = False
    # Whether it is worth trying when the refusal points at nothing.
    guessed: bool = True


def limit_of(body: Fields) -> int | None:
    return next((body[name] for name in LIMITS if type(body.get(name)) is int), None)


def with_limit(most: int, body: Fields) -> Fields:
    over = [name for name in LIMITS if type(body.get(name)) is int and body[name] > most]
    return body | dict.fromkeys(over, most) if over else body


def without(names: Collection[str], fields: Fields) -> Fields:
    if fields.keys().isdisjoint(names):
        return fields
    return {name: value for name, value in fields.items() if name not in names}


def _each(key: str, change: Callable[[Fields], Fields], holder: Fields) -> Fields:
    """Changes every object in the list under `key`. A load test's bodies may have any shape."""
    items = holder.get(key)
    if not isinstance(items, list):
        return holder
    changed = [change(item) if isinstance(item, dict) else item for item in items]
    # Lists compare their items by identity first, so this is quick.
    return holder if changed == items else holder | {key: changed}


def _in_function(change: Callable[[Fields], Fields], holder: Fields) -> Fields:
    function = holder.get("function")
    if not isinstance(function, dict) or (changed := change(function)) is function:
        return holder
    return holder | {"function": changed}


def _in_messages(change: Callable[[Fields], Fields]) -> Callable[[Fields], Fields]:
    return partial(_each, "messages", change)


def _never(_: Fields) -> None:
    return None


def _field(name: str, case: Callable[[Fields], str | None] = lambda _: "") -> Change:
    leave_out = partial(without, (name,))
    return Change(name, f"{name} is left out", leave_out, rf"\b{name}\b", case, chat_only=False)


def _identifier(name: str) -> Change:
    def case(body: Fields) -> str | None:
        return "" if isinstance(body[name], str) and _ORDINARY_ID.fullmatch(body[name]) else None

    return _field(name, case)


def _one_of(name: str, *values: object) -> Change:
    """For a field of which a remote may refuse only some values, so each is its own case."""
    return _field(name, lambda body: f"={body[name]}" if body[name] in values else None)


def _metadata_case(body: Fields) -> str | None:
    """OpenAI takes it only beside `store`, and then at most 16 short texts."""
    given = body["metadata"]
    if body.get("store") or not isinstance(given, dict) or len(given) > 16:
        return None
    plain = all(isinstance(text, str) and len(text) <= 64 for text in (*given, *given.values()))
    return "=texts without store" if plain else None


def _without_value(name: str, value: object, fields: Fields) -> Fields:
    return without((name,), fields) if fields.get(name) == value else fields


def _neutral(name: str, value: object) -> Change:
    words = f"{name} is left out where it asks for nothing"
    return Change(name, words, partial(_without_value, name, value), name)


def _past_reasoning(name: str) -> Change:
    def case(body: Fields) -> str | None:
        holders = (m for m in body["messages"] if isinstance(m, dict) and name in m)
        usual = (
            m.get("role") == "assistant" and isinstance(m[name], str) and m[name] for m in holders
        )
        return "" if all(usual) else None

    words = f"{name} is left out of past replies"
    return Change(name, words, _in_messages(partial(without, (name,))), rf"\b{name}\b", case)


def _preference(name: str) -> Change:
    def case(body: Fields) -> str | None:
        others = [other for other in _AT_ODDS_WITH_EFFORT if other in body]
        others += ["tool_choice"] if body.get("tool_choice", "auto") != "auto" else []
        return f"={body[name]} beside [{', '.join(others)}]" if body[name] in _LEVELS else None

    words = f"the {name.replace('_', ' ')} is left out"
    return Change(name, words, partial(without, (name,)), name.replace("_", ".?"), case, lossy=True)


def _lower_limit(most: int) -> Change:
    words, named_by = f"the limit on tokens is cut to {most}", f"^{LIMIT_OUT_OF_RANGE.pattern}"
    cut = partial(with_limit, most)
    return Change(f"limit {most}", words, cut, named_by, _never, chat_only=False, lossy=True)


def _renamed_limit(old: str, new: str, case: Callable[[Fields], str | None]) -> Change:
    def rename(body: Fields) -> Fields:
        return {new: body[old], **without((old,), body)} if old in body else body

    # Only a refusal that has the newer name in it shows that the remote knows of that name.
    return Change(old, f"{old} is sent as {new}", rename, NEWER_LIMIT, case, adds=True)


def _as_system(message: Fields) -> Fields:
    return message | {"role": "system"} if message.get("role") == "developer" else message


def _one_system_message(body: Fields) -> Fields:
    def is_plain_system(message: object) -> bool:
        if not (isinstance(message, dict) and message.keys() == {"role", "content"}):
            return False
        return message["role"] == "system" and isinstance(message["content"], str)

    messages = body.get("messages")
    first = list(takewhile(is_plain_system, messages)) if isinstance(messages, list) else []
    if len(first) < 2:
        return body
    joined = {"role": "system", "content": "\n\n".join(message["content"] for message in first)}
    return body | {"messages": [joined, *body["messages"][len(first) :]]}


def _no_late_system_message(body: Fields) -> Fields:
    """Turns system messages after the first turn into user text, where they stand.

    Each is joined to a neighbouring user message, so that turns still alternate.
    """

    def instructs(message: object) -> bool:
        return isinstance(message, dict) and message.get("role") in ("system", "developer")

    def is_plain_user(message: object) -> bool:
        if not (isinstance(message, dict) and message.keys() == {"role", "content"}):
            return False
        return message["role"] == "user" and isinstance(message["content"], str)

    if not isinstance(messages := body.get("messages"), list):
        return body
    told = list(takewhile(instructs, messages))
    if not any(map(instructs, later := messages[len(told) :])):
        return body
    as_users = (m | {"role": "user"} if instructs(m) else m for m in later)
    for joins, group in groupby(as_users, is_plain_user):
        run = list(group)
        told += (
            [{"role": "user", "content": "\n\n".join(m["content"] for m in run)}] if joins else run
        )
    return body | {"messages": told}


def _with_empty_content(message: Fields) -> Fields:
    return message | {"content": ""} if message.get("content", "") is None else message


def _without_cache_control(body: Fields) -> Fields:
    plain = partial(without, ("cache_control",))
    body = _each("messages", lambda message: _each("content", plain, plain(message)), body)
    return _each("tools", plain, plain(body))


def _without_echoes(message: Fields) -> Fields:
    if message.get("role") != "assistant":
        return message
    plain = partial(without, _OF_PAST_CALLS)
    message = _each("tool_calls", lambda call: _in_function(plain, plain(call)), message)
    return without(_OF_PAST_REPLIES, message)


def _without_signatures(message: Fields) -> Fields:
    def unsigned(fields: Fields) -> Fields:
        return without(list(filter(is_signature, fields)), fields)

    if message.get("role") != "assistant":
        return message
    return _each("tool_calls", unsigned, unsigned(message))


def _with_short_ids(message: Fields) -> Fields:
    def shortened(key: str, holder: Fields) -> Fields:
        given = holder.get(key)
        if not isinstance(given, str) or _SHORT_CALL_ID.fullmatch(given):
            return holder
        return holder | {key: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    return _each("tool_calls", partial(shortened, "id"), shortened("tool_call_id", message))


def _with_no_effort(body: Fields) -> Fields:
    if body.get("tools") and "reasoning_effort" not in body:
        return body | {"reasoning_effort": "none"}
    return body


# These are left out only if the caller has said that it can go without them.
PREFERENCES = ("verbosity", "reasoning_effort")
NO_EFFORT = "effort beside tools"

# They are made, and tried, in this order: those that cost the caller least come first.
CHANGES = (
    Change(
        "developer", "the role developer is sent as system", _in_messages(_as_system), "developer"
    ),
    *map(_identifier, ("prompt_cache_key", "safety_identifier", "user")),
    _one_of("prompt_cache_retention", "in_memory", "in-memory", "24h"),
    _one_of("service_tier", "auto", "default", "flex", "scale", "priority"),
    _field("metadata", _metadata_case),
    _one_of("store", True, False),
    _field("prediction", _never),
    _field("prompt_cache_options", _never),
    _field("encoding_format"),
    Change(
        "cache_control",
        "cache_control is left out",
        _without_cache_control,
        "cache_control",
        _never,
    ),
    _neutral("parallel_tool_calls", True),
    _neutral("frequency_penalty", 0),
    _neutral("presence_penalty", 0),
    Change(
        "strict",
        "a tool's strict is left out where it is false",
        partial(_each, "tools", partial(_in_function, partial(_without_value, "strict", False))),
        r"\bstrict\b",
    ),
    Change(
        "system messages",
        "the first system messages are joined",
        _one_system_message,
        r"system.{1,3}(message|role|prompt)|must alternate",
    ),
    Change(
        "late system messages",
        "a later system message is sent as the user's",
        _no_late_system_message,
        r"system.{1,3}(message|role|prompt)|must alternate",
        lossy=True,
    ),
    Change(
        "past replies",
        "a provider's own fields are left out of past replies",
        _in_messages(_without_echoes),
        rf"\b({'|'.join((*_OF_PAST_REPLIES, *_OF_PAST_CALLS))})\b",
        _never,
    ),
    _past_reasoning("reasoning_content"),
    _past_reasoning("reasoning"),
    _field("stream_options"),
    *map(_preference, PREFERENCES),
    Change(
        "null content",
        "a past call's content is sent as an empty text",
        _in_messages(_with_empty_content),
        r"\bcontent\b.*\b(null|none|string|required|missing)\b",
        adds=True,
    ),
    # A server that ignores the newer name would also take a request whose limit was too large for
    # it. Only a small limit shows that the older name was the fault.
    _renamed_limit(
        OLDER_LIMIT, NEWER_LIMIT, lambda body: "" if 16 <= (limit_of(body) or 0) <= 1024 else None
    ),
    _renamed_limit(NEWER_LIMIT, OLDER_LIMIT, lambda _: ""),
    *map(_lower_limit, (8192, 4096)),
    Change(
        NO_EFFORT,
        "reasoning_effort is set to none beside tools",
        _with_no_effort,
        r"reasoning.?effort",
        adds=True,
    ),
    # They are another provider's when a conversation has moved, as it does to a fallback.
    Change(
        "signatures",
        "signatures are left out of past replies",
        _in_messages(_without_signatures),
        r"extra_content|reasoning_details|thinking_blocks|(invalid|corrupt).{0,20}signature",
        _never,
        lossy=True,
    ),
    Change(
        "call ids",
        "the ids of past calls are cut to 9 letters and digits",
        _in_messages(_with_short_ids),
        r"(call.?id|tool_calls\S{0,8}\.id).*(length|too long)",
        _never,
        guessed=False,
    ),
)
