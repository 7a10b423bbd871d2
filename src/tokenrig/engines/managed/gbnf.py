"""Writes a grammar tree in GBNF, llama.cpp's grammar language, and continues such a grammar.

llama-server begins a grammar afresh with each request. So a reply that is continued in another
request needs the `remainder` of its grammar after the text so far. That text is read as llama.cpp
reads it: there is a stack for each way in which the grammar can have produced it, and a stack holds
what that way still expects.
"""

import copy
import functools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tokenrig.chat_format.grammar.schema import Node, RequestedSchema, nodes_in
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.managed.client import OTHER_VERSION, Ask
from tokenrig.engines.managed.grammar_tree import (
    AnyText,
    Either,
    GrammarTree,
    Json,
    Maybe,
    schemas_in,
)
from tokenrig.protocol.upstream.failures import bad_reply

_KEPT = 512
_FIELD = "generation_settings/grammar"
_UNLIKELY = "~"
# The keywords that llama-server most often fails on, by unknown escapes or counts in the thousands.
_FRAIL = ("pattern", "maxLength", "maxItems", "minLength", "minItems", "items")
_ANY: Node = {"type": ["object", "array", "string", "number", "boolean", "null"]}
_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\s": " "}
# Strings, classes and counts are matched so that the words in them are left alone.
_WORDS = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d, ]*\}|([\w-]+)')

_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d, ]*\}|[\w-]+\s*::=|[\w-]+|\S')
_CHARACTER = r"\\x..|\\u.{4}|\\U.{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.S)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_REMEMBERED_STEPS = 4096


# It writes a class into the grammar as it is, so these leave out what JSON would escape.
_CLASSES |= {r"\D": "A-Za-z _.,:;/@", r"\W": " .,:;/@", r"\S": "A-Za-z0-9_.,:;/@"}


class Grammars:
    """Has llama-server convert JSON schemas to GBNF.

    It takes a schema or a grammar, but no grammar with a schema in it. However, a request for one
    token reveals which grammar it made of a schema.
    """

    def __init__(self) -> None:
        self._made: dict[str, str] = {}

    async def of(self, tree: GrammarTree, ask: Ask) -> str:
        made = {id(part): await self._of_schema(part.requested, ask) for part in schemas_in(tree)}
        return gbnf(tree, lambda part: made[id(part)])

    async def _of_schema(self, requested: RequestedSchema, ask: Ask) -> str:
        key = json.dumps([requested.schema, requested.strict])
        if (grammar := self._made.pop(key, None)) is None:
            grammar = await _converted(requested, ask)
        self._made[key] = grammar
        if len(self._made) > _KEPT:
            del self._made[next(iter(self._made))]
        return grammar


async def _converted(requested: RequestedSchema, ask: Ask) -> str:
    schema = copy.deepcopy(requested.schema) or dict(_ANY)
    nodes = list(nodes_in(schema))
    for node in nodes:
        if "pattern" in node:
            node["pattern"] = _respelt(node["pattern"])
    if grammar := await _sound_grammar(schema, ask):
        return grammar
    for keyword in _FRAIL:
        if [node.pop(keyword) for node in nodes if keyword in node] and (
            grammar := await _sound_grammar(schema, ask)
        ):
            requested.forgo(f"this '{keyword}' on llama-server")
            return grammar
    requested.forgo("a part of it that llama-server rejects", "Simplify it")
    plainest = {"type": "object"} if schema.get("type") == "object" else _ANY
    if grammar := await _sound_grammar(plainest, ask):
        return grammar
    raise bad_reply(f"This llama-server does not keep to grammars. {OTHER_VERSION}")


async def _sound_grammar(schema: Node, ask: Ask) -> str | None:
    """Tries each grammar out: llama-server makes some that it can't read, and ignores them."""
    body = {"prompt": [0], "n_predict": 1, "temperature": 0}
    try:
        made = await ask("/completion", body | {"json_schema": schema, "response_fields": [_FIELD]})
        trial = f'root ::= "{_UNLIKELY}" t-root\n{_renamed(made[_FIELD], "t-")}'
        written = (await ask("/completion", body | {"grammar": trial}))["content"]
    except TokenrigError as error:
        if error.status != 400:
            raise
        return None
    return str(made[_FIELD]) if written.startswith(_UNLIKELY) else None


def _respelt(pattern: str) -> str:
    """Rewrites a pattern for llama-server, which needs both anchors.

    Some versions know neither lazy counts nor most escapes.
    """

    def in_class(found: re.Match[str]) -> str:
        escape = found[0]
        if escape[1].isalnum() or not escape.isascii():
            return _CLASSES.get(escape, escape)
        return f"\\x{ord(escape[1]):02x}"

    def spell(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] not in "[\\":
            return "" if text in "^$" else text[0]
        inner = re.sub(r"\\.", in_class, text)
        return inner if text[0] == "[" or inner == text else f"[{inner}]"

    return "^(" + re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]|[*+}]\?|\(\?:|[$^]", spell, pattern) + ")$"


def gbnf(tree: GrammarTree, grammar_of: Callable[[Json], str]) -> str:
    """`grammar_of` gives the whole grammar that llama-server makes of a schema."""
    names: dict[str | AnyText, str] = {}
    rules: list[str] = []

    def write(part: GrammarTree) -> str:
        match part:
            case str():
                return f'"{_escaped(part)}"'
            case tuple():
                return f"({' '.join(map(write, part or ('',)))})"
            case Either(options):
                return f"({' | '.join(map(write, options))})"
            case Maybe(inner):
                return f"({write(inner)}){'*' if part.again else '?'}"
        key = part if isinstance(part, AnyText) else grammar_of(part)
        if key not in names:
            prefix = f"r{len(names)}-"
            names[key] = prefix + ("0" if isinstance(key, AnyText) else "root")
            made = _free(key.without, prefix) if isinstance(key, AnyText) else _renamed(key, prefix)
            rules.append(made)
        return names[key]

    return "\n".join([f"root ::= {write(tree)}", *rules, ""])


def _renamed(grammar: str, prefix: str) -> str:
    return _WORDS.sub(lambda found: prefix + found[1] if found[1] else found[0], grammar)


def _free(marker: str, prefix: str) -> str:
    """A rule for each length of the marker's start that the text so far may end in."""
    if not marker:
        return f"{prefix}0 ::= .*"
    rules = []
    for length in range(len(marker)):
        steps = {c: n for c in sorted(set(marker)) if (n := _overlap(marker[:length] + c, marker))}
        options = [f'"{_escaped(c)}" {prefix}{n}' for c, n in steps.items() if n < len(marker)]
        options.append(f"[^{_escaped(''.join(steps))}] {prefix}0")
        rules.append(f'{prefix}{length} ::= {" | ".join(options)} | ""')
    return "\n".join(rules)


def _overlap(text: str, marker: str) -> int:
    return next(n for n in range(len(text), -1, -1) if text.endswith(marker[:n]))


def _escaped(text: str) -> str:
    return re.sub(r'[\x00-\x1f"\\\[\]^-]', lambda found: f"\\x{ord(found[0]):02x}", text)


@dataclass(frozen=True, eq=False)
class _Characters:
    spelling: str
    ranges: tuple[tuple[str, str], ...]
    negated: bool = False

    def match(self, character: str) -> bool:
        return any(low <= character <= high for low, high in self.ranges) != self.negated


@dataclass(frozen=True, eq=False)
class _Either:
    options: tuple["_Row", ...]


@dataclass(frozen=True)
class _Repeat:
    item: "_Item"
    least: int
    most: int | None


# A string is the name of a rule.
_Item = str | _Characters | _Either | _Repeat
_Row = tuple[_Item, ...]


def remainder(grammar: str, text: str) -> str:
    """`grammar` is as `gbnf` writes it: its first line is its root, to which no rule refers."""
    rules = _parse(grammar)

    @functools.lru_cache(_REMEMBERED_STEPS)
    def step(stacks: frozenset[_Row], character: str) -> frozenset[_Row]:
        expected = _expected(stacks, rules)
        return frozenset(rest for first, rest in expected if first.match(character))

    stacks = functools.reduce(step, text, frozenset(rules["root"].options))
    if not stacks:
        raise bad_reply(f"This llama-server did not keep to a grammar. {OTHER_VERSION}")
    return _written(stacks) + grammar.partition("\n")[2]


def _expected(
    stacks: Iterable[_Row], rules: dict[str, _Either]
) -> Iterator[tuple[_Characters, _Row]]:
    """The characters that may come next, each with what must follow it."""
    waiting, seen = list(stacks), set[_Row]()
    while waiting:
        if not (stack := waiting.pop()) or stack in seen:
            continue
        seen.add(stack)
        first, rest = stack[0], stack[1:]
        match first:
            case _Characters():
                yield first, rest
            case str():
                waiting.append((rules[first], *rest))
            case _Either(options):
                waiting += (option + rest for option in options)
            case _Repeat(item, least, most):
                if not least:
                    waiting.append(rest)
                if most != 0:
                    again = _Repeat(item, max(least - 1, 0), most and most - 1)
                    waiting.append((item, *rest) if most == 1 else (item, again, *rest))


def _parse(grammar: str) -> dict[str, _Either]:
    words, rules = deque(_WORD.findall(grammar)), {}
    while words:
        name = words.popleft().removesuffix("::=").rstrip()
        rules[name] = _parse_options(words)
    return rules


def _parse_options(words: deque[str]) -> _Either:
    """Up to the closing bracket, or the next rule."""
    options: list[list[_Item]] = [[]]
    while words and not words[0].endswith("::=") and (word := words.popleft()) != ")":
        row = options[-1]
        if word == "|":
            options.append([])
        elif word == "(":
            row.append(_parse_options(words))
        elif word in _COUNTS or word[0] == "{":
            row.append(_Repeat(row.pop(), *(_COUNTS.get(word) or _counts(word))))
        else:
            row.append(_atom(word))
    return _Either(tuple(map(tuple, options)))


def _counts(word: str) -> tuple[int, int | None]:
    least, comma, most = word[1:-1].replace(" ", "").partition(",")
    return int(least), (int(most) if most else None) if comma else int(least)


def _atom(word: str) -> _Item:
    if word == ".":
        return _Characters(word, (), negated=True)
    if word[0] == '"':
        spellings = re.findall(_CHARACTER, word[1:-1], re.S)
        letters = (_Characters(f'"{s}"', ((_meant(s), _meant(s)),)) for s in spellings)
        return _Either((tuple(letters),))
    if word[0] == "[":
        found = _RANGE.findall(word[1:-1].removeprefix("^"))
        ranges = tuple((_meant(low), _meant(high or low)) for low, high in found)
        return _Characters(word, ranges, negated=word[1] == "^")
    return word


def _meant(spelling: str) -> str:
    if len(spelling) > 2:
        return chr(int(spelling[2:], 16))
    return _ESCAPES.get(spelling[1:], spelling[-1])


def _written(stacks: Iterable[_Row]) -> str:
    """Groups become rules, since llama.cpp refuses a large count of nested brackets."""
    names: dict[_Item, str] = {}
    rules: list[str] = []

    def either(rows: Iterable[_Row]) -> str:
        return " | ".join(" ".join(map(symbol, row)) or '""' for row in rows)

    def symbol(item: _Item) -> str:
        if isinstance(item, str | _Characters):
            return item if isinstance(item, str) else item.spelling
        if item not in names:
            name = names[item] = f"left-{len(names)}"
            if isinstance(item, _Either):
                spelt = either(item.options)
            else:
                most = "" if item.most is None else item.most
                spelt = f"{symbol(item.item)}{{{item.least},{most}}}"
            rules.append(f"{name} ::= {spelt}")
        return names[item]

    return "\n".join([f"root ::= {either(stacks)}", *rules, ""])
