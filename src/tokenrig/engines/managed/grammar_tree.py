"""The grammar of a reply as a small tree, from which GBNF and vLLM's structural tags are written.

Neither program takes the grammar that the local engines use: llama-server is seldom built with
llguidance, and vLLM keeps one grammar library for all requests, which by default is XGrammar.
"""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tokenrig.chat_format.argument_types import argument_kinds
from tokenrig.chat_format.grammar.reply import Rules
from tokenrig.chat_format.grammar.schema import Definitions, RequestedSchema
from tokenrig.chat_format.tool_formats.syntax import (
    Envelope,
    Filler,
    Key,
    Kind,
    Name,
    Pattern,
    Syntax,
    Tagged,
    Value,
)
from tokenrig.core.requests import Generation


@dataclass(frozen=True)
class Json:
    requested: RequestedSchema


@dataclass(frozen=True)
class AnyText:
    """Any text that doesn't hold this marker."""

    without: str = ""


@dataclass(frozen=True)
class Either:
    options: tuple["GrammarTree", ...]


@dataclass(frozen=True)
class Maybe:
    inner: "GrammarTree"
    # Whether it may come more than once.
    again: bool = False


# A string stands for itself, and a tuple for its parts in a row.
GrammarTree = str | Json | AnyText | Either | Maybe | tuple["GrammarTree", ...]

_GAP = Maybe(Either(("\n", "\n\n", " ")))
_NAMING = '{"name": "'
_DIGIT = Either(tuple("0123456789"))


def reply_tree(
    rules: Rules, narrowed: Callable[[RequestedSchema], RequestedSchema]
) -> GrammarTree | None:
    """The tree for these rules, or None if any text will do."""
    format, opened = rules.format, rules.opened
    tools = {name: narrowed(requested) for name, requested in rules.tools.items()}
    calls = _calls(format.calls[0], tools, rules.many) if tools else None
    free = not rules.must_call and rules.content is None and not rules.choices
    body: GrammarTree
    after: GrammarTree
    if free:
        trigger = _trigger(format.calls[0], any(requested.strict for requested in tools.values()))
        if calls is None or trigger is None:
            return None
        text = AnyText(trigger)
        after = body = (text, Maybe((calls, text if rules.many else format.closing), rules.many))
    else:
        opens, closes = format.answer
        options: list[GrammarTree] = [] if calls is None else [(closes * rules.answering, calls)]
        if rules.content is not None and not rules.must_call:
            options.append(
                ("" if rules.answering else opens, Json(narrowed(rules.content)), closes)
            )
        if rules.choices:
            options.append(("" if rules.answering else opens, Either(rules.choices), closes))
        body = (Either(tuple(options)), format.closing)
        after = (format.next_section or _GAP, body)
    if opened is not None:
        closed = (opened.close, after)
        return (AnyText(opened.close), Maybe(closed) if free else closed)
    return Either((body, *((t.open, AnyText(t.close), t.close, after) for t in rules.thoughts)))


def choices_tree(request: Generation) -> GrammarTree | None:
    """For a reply that has no markup."""
    return Either(request.allowed_replies) if request.allowed_replies else None


def schemas_in(tree: GrammarTree) -> Iterator[Json]:
    match tree:
        case Json():
            yield tree
        case Maybe(inner):
            yield from schemas_in(inner)
        case Either(parts) | tuple(parts):
            for part in parts:
                yield from schemas_in(part)


def _trigger(syntax: Syntax, strict: bool) -> str | None:
    """The text that must be followed by a valid call.

    Ordinary JSON may begin as an unmarked call does, so such calls are enforced only for a strict
    tool.
    """
    if not syntax.unmarked:
        return syntax.trigger
    return _NAMING if strict and isinstance(syntax.body, Envelope) else None


def _calls(syntax: Syntax, tools: dict[str, RequestedSchema], several: bool) -> GrammarTree:
    call = Either(tuple(_call(syntax, name, requested) for name, requested in tools.items()))
    if isinstance(syntax.body, Value) and syntax.body.style != "json":
        # No grammar here tells where such arguments end, so the rest is the model's.
        return (_markup(syntax.open), call)
    more = Maybe((_markup(syntax.between), call), again=True) if several else ""
    return (_markup(syntax.open), call, more, _markup(syntax.close))


def _call(syntax: Syntax, name: str, requested: RequestedSchema) -> GrammarTree:
    head, tail = _markup(syntax.head, name), _markup(syntax.tail)
    match syntax.body:
        case Envelope(key):
            return (head, f'{_NAMING}{name}", "{key}": ', Json(requested), "}", tail)
        case Tagged() as body:
            return (head, *_tagged(body, requested), tail)
        case Value(style="json"):
            return (head, Json(requested), tail)
        case Value() as value:
            return (head, value.opener, AnyText())


def _tagged(body: Tagged, requested: RequestedSchema) -> Iterator[GrammarTree]:
    """The keys are the schema's, in its order."""
    schema = requested.schema
    named, required = schema.get("properties"), schema.get("required")
    if not (isinstance(named, dict) and named):
        if any(map(schema.get, ("additionalProperties", "$ref", "anyOf", "oneOf", "allOf"))):
            start = body.key[: next(i for i, p in enumerate(body.key) if isinstance(p, Key))]
            yield Maybe((_markup(start), AnyText(body.end), body.end), again=True)
        return
    pad, definitions = "\n" * body.padded, Definitions(schema.get("$defs", {}))
    for key in named:
        kinds = argument_kinds(schema, key)
        heads = sorted({_markup(body.key, key, kind) for kind in kinds}, key=repr)
        value: GrammarTree = AnyText(body.end)
        inner = named[key] if isinstance(named[key], dict) else {}
        if "string" not in kinds:
            needed = definitions.nearest(inner, sys.maxsize).definitions
            shared = {"$defs": needed} if needed else {}
            value = (Json(replace(requested, schema=inner | shared)), pad)
        elif kinds == {"string"} and "enum" in inner:
            value = (Either(tuple(map(str, inner["enum"]))), pad)
        argument = (Either(tuple(heads)), pad, value, body.end)
        yield argument if isinstance(required, list) and key in required else Maybe(argument)


def _markup(pattern: Pattern, name: str = "", kind: str = "") -> GrammarTree:
    parts: list[GrammarTree] = []
    for piece in pattern:
        match piece:
            case Key(escaped=True):
                parts.append(name.replace("&", "&amp;").replace('"', "&quot;"))
            case Name() | Key():
                parts.append(name)
            case Kind():
                parts.append(piece.string if kind == "string" else piece.other or kind)
            case Filler():
                first, *others = re.split(r"\{\w+\}", piece.usual)
                parts += [first, *((_DIGIT, Maybe(_DIGIT), other) for other in others)]
            case _:
                # The versions of a format differ in their gaps.
                parts.append(Maybe(piece) if piece.isspace() else piece)
    return tuple(parts)
