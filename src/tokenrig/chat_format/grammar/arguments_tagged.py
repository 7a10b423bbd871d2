"""Arguments that each stand between tags. Strings are raw, and other values JSON."""

from collections.abc import Iterator

from tokenrig.chat_format.grammar.arguments import Arguments, python_words
from tokenrig.chat_format.grammar.arguments_raw import is_free, raw_string
from tokenrig.chat_format.grammar.lark import Lark, either, literal
from tokenrig.chat_format.grammar.lark_markup import spelt
from tokenrig.chat_format.grammar.schema import Demand, Node
from tokenrig.chat_format.grammar.shapes import Tangled
from tokenrig.chat_format.tool_formats.syntax import Key, Kind, Tagged, markers_in


class TaggedArguments(Arguments):
    def __init__(self, lark: Lark, schema: Node, demand: Demand, body: Tagged) -> None:
        super().__init__(lark, schema, demand)
        self._body = body
        self._says_kind = any(isinstance(piece, Kind) for piece in body.key)

    def _key(self, key: str) -> str | None:
        pattern = self._body.key
        place, slot = next((i, p) for i, p in enumerate(pattern) if isinstance(p, Key))
        key = key.replace("&", "&amp;").replace('"', "&quot;") if slot.escaped else key
        unfit = "\n" in key or len(key) > 255 or next(markers_in(pattern[place:])) in key
        return None if unfit else key

    def _pairs(self, key: str, schema: Node, path: str) -> Iterator[str]:
        lark, body = self._lark, self._body
        try:
            shapes = self._shapes.of(schema)
        except Tangled as keyword:
            self._forgo(f"'{keyword}' at {path}")
            shapes = self._shapes.of({})
        pad = r'"\n"' if body.padded else '""'
        end = f"{pad} {literal(body.end)}"
        strings = [shape for shape in shapes if shape["type"] == "string"]
        others = [shape for shape in shapes if shape["type"] != "string"]
        if strings:
            texts = either(self._text(shape, path) for shape in strings)
            yield f"{lark.terminal(spelt(body.key, key, raw=True), pad)} {lark.shortest(texts)}"
        if any("enum" not in shape for shape in strings) and not self._says_kind:
            # The lexer takes every value for the string, and the parser then tells its type.
            if any(len(shape) > 1 or shape["type"] == "integer" for shape in others):
                union = next((k for k in ("anyOf", "oneOf", "$ref") if k in schema), "type")
                self._forgo(f"'{union}' at {path}, between a string and another type,")
            if any(map(is_free, strings)):
                return
        if others:
            values = either([*map(self._json, others), *python_words(others)])
            yield f"{lark.terminal(spelt(body.key, key), pad)} {values} {lark.terminal(end)}"

    def _text(self, shape: Node, path: str) -> str:
        try:
            return raw_string(shape, self._body.end, "\n" * self._body.padded)
        except Tangled as keyword:
            self._forgo(f"'{keyword}' at {path}")
            return self._text({k: v for k, v in shape.items() if k != str(keyword)}, path)
