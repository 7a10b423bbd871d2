"""A user's JSON schema, cut down to what a grammar can enforce."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenrig.chat_format.argument_types import referred
from tokenrig.core.errors import InvalidInput

Node = dict[str, Any]
# Returns whether the grammar compiler accepts a schema.
Check = Callable[[Node], bool]

# If two keywords contradict each other, the one that is listed first here is kept.
_KEPT = (
    *("type", "$ref", "properties", "prefixItems", "items", "additionalItems", "required"),
    *("additionalProperties", "anyOf", "oneOf", "allOf", "const", "enum", "patternProperties"),
    *("format", "pattern", "minLength", "maxLength", "minItems", "maxItems", "minProperties"),
    *("maxProperties", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
_MAPS = ("properties", "patternProperties")
_SINGLE = ("items", "additionalItems", "additionalProperties")
_COMBINED = ("anyOf", "oneOf", "allOf")
_LISTS = ("prefixItems", "items", *_COMBINED)
# Keywords that no grammar enforces, with the values at which they constrain nothing. Any other
# unknown keyword is an annotation.
_UNENFORCEABLE: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (True, {})),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("not", "if", "contains", "$dynamicRef", "$recursiveRef"), ()),
}
_DEEPEST = 250
# Next to any other keyword, these make the compiler intersect two schemas.
_MERGING = {"$ref", "anyOf", "oneOf", "const", "enum", "patternProperties"}
# A node is checked together with this many characters of definitions: a fixed number, plus some for
# each character of the node.
_BASE_CHARACTERS = 4096
_ROOM_A_CHARACTER = 8


@dataclass(frozen=True)
class RequestedSchema:
    """A JSON schema as the request gives it, before it is fitted to a grammar."""

    schema: Node
    strict: bool
    param: str

    def relaxed(self) -> "RequestedSchema":
        typed = {key: value for key, value in self.schema.items() if key == "type"}
        return self if self.strict else RequestedSchema(typed, False, self.param)

    def forgo(self, what: str, remedy: str = "Take it out") -> None:
        if self.strict:
            raise InvalidInput(
                f"Invalid '{self.param}': the schema is strict, and {what} can't be enforced. "
                f"{remedy}, or set strict to false to have the rest enforced.",
                param=self.param,
                code="unenforceable_schema",
            )


def fit(requested: RequestedSchema, check: Check, *, thorough: bool = False) -> Node:
    """Returns the schema without the keywords that the grammar compiler can't enforce.

    Every `$ref` in the result is "#/$defs/" followed by a key of the result's `$defs`. With
    `thorough`, each subschema also compiles on its own, even an optional one.
    """
    if thorough or not check(schema := _Walk(requested, None).whole()):
        schema = _Walk(requested, check).whole()
        if not check(schema):
            requested.forgo("what its '$ref' keywords add up to", "Simplify it")
            schema = _Walk(requested.relaxed(), check).whole()
    nodes = list(nodes_in(schema))
    if not any(map(_intersects, nodes)):
        for node in nodes:
            _close(node)
    return schema


def mixes_keys(schema: Node) -> bool:
    """Whether any object in the schema allows both declared and undeclared keys."""
    return any(
        node.get("additionalProperties") is not False and any(map(node.get, _MAPS))
        for node in nodes_in(schema)
    )


class Excerpt(NamedTuple):
    definitions: Node
    size: int
    # False if a definition did not fit, and was replaced by one that allows any value.
    whole: bool


class Definitions:
    """The `$defs` of a fitted schema, from which a part of the schema takes only what it needs."""

    def __init__(self, named: Node) -> None:
        self.named: Node = {}
        self.sizes: dict[str, int] = {}
        for name, schema in named.items():
            self.add(name, schema)

    def add(self, name: str, schema: Node | bool) -> None:
        self.named[name], self.sizes[name] = schema, len(repr(schema))

    def nearest(self, schema: Node, max_characters: int) -> Excerpt:
        """Collects the definitions that `schema` uses, breadth first, up to `max_characters`."""
        found: Node = {}
        waiting, size, whole = deque(self._references(schema)), 0, True
        while waiting:
            if (name := waiting.popleft()) in found:
                continue
            if self.named[name] is False or size + self.sizes[name] <= max_characters:
                found[name], size = self.named[name], size + self.sizes[name]
                waiting += self._references(found[name])
            else:
                found[name], whole = {}, False
        return Excerpt(found, size, whole)

    def _references(self, schema: Node | bool) -> Iterator[str]:
        names = (str(node.get("$ref")).rpartition("/")[2] for node in nodes_in(schema))
        return filter(self.named.__contains__, names)


class _Walk:
    def __init__(self, requested: RequestedSchema, check: Check | None) -> None:
        self._demand = requested
        self._check = check
        self._names: dict[str, str] = {}
        self._definitions = Definitions({})

    def whole(self) -> Node:
        root = self._node(self._demand.schema, "#", (), 0)
        assert isinstance(root, dict)
        named = self._definitions.named
        return {**root, "$defs": named} if named else root

    def _node(self, schema: object, path: str, entered: tuple[str, ...], depth: int) -> Node | bool:
        """Returns a subschema with only the keywords that can be enforced.

        `entered` holds the references followed since the last step into a nested value, so that a
        cycle of references is detected.
        """
        # zod writes an optional value as a choice between nothing and the value.
        if schema is False or (depth and schema == {"not": {}}):
            return False
        if not isinstance(schema, dict) or depth > _DEEPEST:
            if schema is not True:
                self._demand.forgo(f"what stands at {path}", "Write a plain schema there")
            return {}
        node: Node = {}
        depth += 1
        for key, value in schema.items():
            at = f"{path}/{key}"
            if key in _MAPS and isinstance(value, dict):
                node[key] = {k: self._node(v, f"{at}/{k}", (), depth) for k, v in value.items()}
            elif key in _LISTS and isinstance(value, list):
                same = entered if key in _COMBINED else ()
                if key == "oneOf" and "anyOf" not in schema and self._tagged_union(value):
                    key = "anyOf"
                node[key] = [self._node(v, f"{at}/{i}", same, depth) for i, v in enumerate(value)]
            elif key in _SINGLE:
                node[key] = self._node(value, at, (), depth)
            elif key == "$ref" and (name := self._follow(value, entered, depth)):
                node[key] = f"#/$defs/{name}"
            elif key == "$ref" or (key in _UNENFORCEABLE and value not in _UNENFORCEABLE[key]):
                self._demand.forgo(f"'{key}' at {path}")
            elif key in _KEPT:
                node[key] = value
        return self._mended(node, path)

    def _follow(self, reference: Any, entered: tuple[str, ...], depth: int) -> str | None:
        """Resolves a reference to a definition's name, within the schema. Nothing is fetched."""
        target = referred(self._demand.schema, reference)
        if target is None or reference in entered:
            return None
        if reference not in self._names:
            name = self._names[reference] = str(len(self._names))
            self._definitions.add(name, {})
            self._definitions.add(name, self._node(target, reference, (*entered, reference), depth))
        return self._names[reference]

    def _tagged_union(self, options: list[Any]) -> bool:
        """Whether one property tells the options apart, so that `oneOf` equals `anyOf`.

        The compiler can't always see this itself, because it doesn't follow references.
        """
        tags = [self._tags(self._target(option)) for option in options]
        for key in tags[0] if tags else ():
            values = [value for tag in tags for value in tag.get(key, ())]
            if all(key in tag for tag in tags) and len(set(values)) == len(values):
                return True
        return False

    def _tags(self, option: Node) -> dict[str, list[str]]:
        """Maps each required property of an object to the strings that it is limited to."""
        named, required = option.get("properties"), option.get("required")
        tags = {}
        if (
            option.get("type") == "object"
            and isinstance(named, dict)
            and isinstance(required, list)
        ):
            for key in named.keys() & set(map(str, required)):
                schema = self._target(named[key])
                words = [schema["const"]] if "const" in schema else schema.get("enum")
                if isinstance(words, list) and all(isinstance(word, str) for word in words):
                    tags[key] = words
        return tags

    def _target(self, schema: object) -> Node:
        if isinstance(schema, dict) and "$ref" in schema:
            schema = referred(self._demand.schema, schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _mended(self, node: Node, path: str) -> Node:
        """Drops the node's keywords that the compiler rejects.

        Its subschemas have been repaired already, so any fault is in one of its own keywords.

        Checking each node with every definition that it refers to would take quadratic time.
        Definitions matter only to a node that merges them with something else, and then the nearest
        ones matter most.
        """
        if self._check is None:
            return node
        merges = any("allOf" in n or (len(n) > 1 and n.keys() & _MERGING) for n in nodes_in(node))
        max_characters = _BASE_CHARACTERS + _ROOM_A_CHARACTER * len(repr(node)) if merges else 0
        definitions = self._definitions.nearest(node, max_characters).definitions
        if self._check({**node, "$defs": definitions}):
            return node
        kept: Node = {}
        for key in filter(node.__contains__, _KEPT):
            options = [{key: node[key]}]
            if key == "oneOf" and "anyOf" not in node:
                options.append({"anyOf": node[key]})
            sound = (o for o in options if self._check({**kept, **o, "$defs": definitions}))
            kept |= next(sound, {})
            if key not in kept:
                self._demand.forgo(f"'{key}' at {path}")
        return kept


def nodes_in(schema: object) -> Iterator[Node]:
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in (*_MAPS, "$defs") and isinstance(value, dict):
                value = list(value.values())
            elif key not in _SINGLE + _LISTS:
                continue
            for part in value if isinstance(value, list) else [value]:
                yield from nodes_in(part)


def _intersects(node: Node) -> bool:
    """Whether an object's properties may be spread over several schemas."""
    sources = sum(key in node for key in ("$ref", "anyOf", "oneOf")) + len(node.get("allOf", ()))
    return sources + any(key in node for key in (*_MAPS, "required", "minProperties")) > 1


def _close(node: Node) -> None:
    """Forbids undeclared keys, because a small model would invent them endlessly.

    Every value that is still allowed is valid for the original schema too.
    """
    named, required = node.get("properties"), node.get("required", [])
    others = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}
    if not (named and isinstance(named, dict)) or others & node.keys():
        return
    if isinstance(required, list) and all(isinstance(key, str) for key in required):
        node["properties"] = named | {key: {} for key in required if key not in named}
        node["additionalProperties"] = False
