"""The grammar of what may follow the start of a reply.

llama-server begins a grammar afresh with each request, so a reply that is continued in another
request needs this one. The text is read as llama.cpp reads it: there is a stack for each way in
which the grammar can have produced it, and a stack holds what that way still expects.
"""

import functools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenrig.engines.managed.client import OTHER_VERSION
from tokenrig.protocol.upstream.failures import bad_reply

_WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d, ]*\}|[\w-]+\s*::=|[\w-]+|\S')
_CHARACTER = r"\\x..|\\u.{4}|\\U.{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.S)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_REMEMBERED_STEPS = 4096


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
