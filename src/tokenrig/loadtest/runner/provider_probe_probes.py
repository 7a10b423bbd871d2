"""Small requests that are spelt as a run's are, and hold nothing of its prompts."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.workload.bodies import Bodies, Draft
from tokenrig.protocol.upstream.changes import CHANGES, NO_EFFORT, Fields, with_limit, without
from tokenrig.protocol.upstream.negotiation import Dialect

# OpenAI's Responses API takes no lower limit.
PROBE_TOKENS = 16
# With a response_format of json_object, OpenAI wants that word in the prompt.
_TEXT = "JSON?"
_TEXT_FIELDS = (
    *("content", "text", "system", "instructions", "prompt", "input", "suffix", "output"),
    *("description", "reasoning_content", "reasoning"),
)
# These would make the reply longer, or rely on what a probe no longer has.
_LEFT_OUT = ("n", "best_of", "min_tokens", "tool_choice", "documents")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
_CHANGE_NAMES = frozenset(change.name for change in CHANGES)
_MOST_OUTLINES = 1024
_MOST_PROBES = 16


def probes_for(bodies: Bodies, rows: Iterable[Row]) -> list[Draft]:
    """One for each set of changes that the rows' requests are open to."""
    outlines: set[Hashable] = set()
    probes: dict[tuple[str, ...], Draft] = {}
    for row in rows:
        # Making a request takes far longer than seeing that its row is like an earlier one.
        if (outline := _outline(row)) in outlines:
            continue
        outlines.add(outline)
        for messages in _histories(row):
            probe = _shrunk(bodies.draft(row, Turn(), messages))
            probes.setdefault(possible_changes(bodies.route, probe), probe)
        if len(outlines) == _MOST_OUTLINES:
            break
    return list(probes.values())[:_MOST_PROBES]


def possible_changes(route: str, draft: Draft, *, reasoning: bool = True) -> tuple[str, ...]:
    """Only a model that may be `reasoning` can need an effort beside tools."""
    names = _CHANGE_NAMES if reasoning else _CHANGE_NAMES - {NO_EFFORT}
    return tuple(Dialect(needed=names).describe(route, draft.negotiable))


def _outline(row: Row) -> Hashable:
    """The names in a row, with little of its values."""
    names: set[Hashable] = {(name, value in (0, 1)) for name, value in row.fields.items()}
    systems = 0
    for turn in row.turns:
        for message in turn.messages:
            role, content = message.get("role"), message.get("content")
            systems += role == "system"
            names.add((role, content is None, *message))
            if isinstance(content, list):
                names.update(tuple(part) for part in content if isinstance(part, dict))
    return frozenset(names), systems > 1


def _histories(row: Row) -> Iterator[list[Fields]]:
    """The messages of its first turn and of its last, which holds those of all the others."""
    history: list[Fields] = []
    for number, turn in enumerate(row.turns):
        if number:
            history.append({"role": "assistant", "content": _TEXT})
        history += map(_without_media, turn.messages or [{"role": "user", "content": _TEXT}])
        if number in (0, len(row.turns) - 1):
            yield [*history]


def _without_media(message: Fields) -> Fields:
    if not isinstance(content := message.get("content"), list):
        return message
    texts = [part for part in content if isinstance(part, dict) and part.get("type") == "text"]
    return message | {"content": texts or _TEXT}


def _shrunk(draft: Draft) -> Draft:
    return Draft(*map(_shrunk_fields, draft))


def _shrunk_fields(fields: Fields) -> Fields:
    fields = with_limit(PROBE_TOKENS, without(_LEFT_OUT, fields))
    small = {name: _shrunk_value(name, value) for name, value in fields.items()}
    for name in ("prompt", "input"):
        # Token ids, or a batch of texts.
        if isinstance(given := small.get(name), list) and given and not isinstance(given[0], dict):
            small[name] = _TEXT
    return small


def _shrunk_value(name: str, value: Any) -> Any:
    match value:
        case str() if name in _TEXT_FIELDS:
            return value and _TEXT
        case str() if name == "arguments":
            return "{}"
        case list():
            return [_shrunk_value(name, item) for item in value[: 1 if name == "tools" else None]]
        case dict() if name == "schema":
            return _PARAMETERS | {"additionalProperties": False}
        case dict():
            small = {key: _shrunk_value(key, inner) for key, inner in value.items()}
            for key in small.keys() & {"parameters", "input_schema"}:
                closed = {"additionalProperties": False} if small.get("strict") else {}
                small |= {key: _PARAMETERS | closed, "name": "probe"}
            return small
    return value
