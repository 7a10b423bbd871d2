"""An outline in llama.cpp's grammar language."""

import copy
import json
import re
from collections.abc import Callable

from tokenrig.chat_format.grammar.schema import Demand, Node, nodes_in
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.managed.client import OTHER_VERSION
from tokenrig.engines.managed.grammar_outline import Either, Free, Json, Maybe, Outline, schemas_in
from tokenrig.engines.managed.program import Ask
from tokenrig.protocol.upstream.failures import bad_reply

_KEPT = 512
_FIELD = "generation_settings/grammar"
_UNLIKELY = "~"
# What it most often fails on: escapes that it doesn't know, and counts in the thousands.
_FRAIL = ("pattern", "maxLength", "maxItems", "minLength", "minItems", "items")
_ANY: Node = {"type": ["object", "array", "string", "number", "boolean", "null"]}
_CLASSES = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\s": " "}
# It writes a class into the grammar as it is, so these leave out what JSON would escape.
_CLASSES |= {r"\D": "A-Za-z _.,:;/@", r"\W": " .,:;/@", r"\S": "A-Za-z0-9_.,:;/@"}
# Strings, classes and counts are matched so that the words in them are left alone.
_WORDS = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d, ]*\}|([\w-]+)')


class Grammars:
    """llama-server takes a schema or a grammar, and no grammar with a schema in it.

    But it tells which grammar it made of a schema, for the price of a token.
    """

    def __init__(self) -> None:
        self._made: dict[str, str] = {}

    async def of(self, outline: Outline, ask: Ask) -> str:
        made = {id(part): await self._of_schema(part.demand, ask) for part in schemas_in(outline)}
        return gbnf(outline, lambda part: made[id(part)])

    async def _of_schema(self, demand: Demand, ask: Ask) -> str:
        key = json.dumps([demand.schema, demand.strict])
        if (grammar := self._made.pop(key, None)) is None:
            grammar = await _converted(demand, ask)
        self._made[key] = grammar
        if len(self._made) > _KEPT:
            del self._made[next(iter(self._made))]
        return grammar


async def _converted(demand: Demand, ask: Ask) -> str:
    schema = copy.deepcopy(demand.schema) or dict(_ANY)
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
            demand.forgo(f"this '{keyword}' on llama-server")
            return grammar
    demand.forgo("a part of it that llama-server rejects", "Simplify it")
    plainest = {"type": "object"} if schema.get("type") == "object" else _ANY
    if grammar := await _sound_grammar(plainest, ask):
        return grammar
    raise bad_reply(f"This llama-server does not keep to grammars. {OTHER_VERSION}")


async def _sound_grammar(schema: Node, ask: Ask) -> str | None:
    """It makes some grammars that it can't read, and then generates freely. So each is tried."""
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
    """It wants both anchors, and some versions know neither lazy counts nor most escapes."""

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


def gbnf(outline: Outline, grammar_of: Callable[[Json], str]) -> str:
    """`grammar_of` gives the whole grammar that llama-server makes of a schema."""
    names: dict[str | Free, str] = {}
    rules: list[str] = []

    def write(part: Outline) -> str:
        match part:
            case str():
                return f'"{_escaped(part)}"'
            case tuple():
                return f"({' '.join(map(write, part or ('',)))})"
            case Either(options):
                return f"({' | '.join(map(write, options))})"
            case Maybe(inner):
                return f"({write(inner)}){'*' if part.again else '?'}"
        key = part if isinstance(part, Free) else grammar_of(part)
        if key not in names:
            prefix = f"r{len(names)}-"
            names[key] = prefix + ("0" if isinstance(key, Free) else "root")
            made = _free(key.without, prefix) if isinstance(key, Free) else _renamed(key, prefix)
            rules.append(made)
        return names[key]

    return "\n".join([f"root ::= {write(outline)}", *rules, ""])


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
