"""Writes the grammar for calls to the request's tools, in any tool format."""

from collections.abc import Mapping

from tokenrig.chat_format.grammar.arguments import BareArguments, PythonArguments, TaggedArguments
from tokenrig.chat_format.grammar.lark import BLANK, SPACE, Lark, either, json_value, literal, spelt
from tokenrig.chat_format.grammar.schema import Node, RequestedSchema
from tokenrig.chat_format.tool_formats.syntax import Envelope, Pattern, Syntax, Tagged, Value

_QUOTE = "/[\"']/"
_ID = f'("," {SPACE} /"id": ?"[A-Za-z0-9_-]{{1,32}}"/)?'
_LABEL = r"""/["'](type|id)["']\s*:\s*["'][^"'\\]*["']\s*,\s*/"""


class CallGrammar:
    def __init__(
        self, lark: Lark, tools: Mapping[str, tuple[Node, RequestedSchema]], *, many: bool
    ) -> None:
        """`tools` maps each name to its schema after `fit`, and to the schema as requested."""
        self._lark = lark
        self._tools = tools
        self._many = many
        self._arguments: dict[tuple[str, object], str] = {}

    def forced(self, syntax: Syntax) -> str:
        opening = self._lark.terminal(spelt(_spaced(syntax.open))) if syntax.open else ""
        return f"{opening} {self._one(syntax, syntax.head)} {self._rest(syntax)}"

    def after_trigger(self, syntax: Syntax) -> str:
        """Returns the grammar for the calls that follow the syntax's trigger marker.

        If the syntax has no closing marker, this covers one call, because the next call begins with
        its own trigger.
        """
        pattern = _spaced(syntax.open) + syntax.head
        if syntax.unmarked:
            first = self._lark.rule(either(self._named(syntax, name) for name in self._tools))
        else:
            first = self._one(syntax, pattern[pattern.index(syntax.trigger) + 1 :])
        return f"{first} {self._rest(syntax) if syntax.close else ''}"

    def or_content(self, body: Envelope, content: Node) -> str:
        """Returns a rule that allows either a call with no marker, or JSON that fits `content`.

        They are joined in one schema, because the lexer can't follow two schemas at once.
        """
        options = [content | {"$id": "urn:content"}]
        for place, (name, (schema, _)) in enumerate(self._tools.items()):
            members = {"name": {"const": name}, body.key: schema | {"$id": f"urn:tool:{place}"}}
            call = {"type": "object", "properties": members, "required": list(members)}
            options.append(call | {"additionalProperties": False})
        return self._lark.rule(json_value({"anyOf": options}))

    def late_name(self) -> str:
        """Matches a tool's name after its arguments, which turns an unmarked object into a call."""
        return f'"," {BLANK} {_name_member(either(map(literal, self._tools)))}'

    def _rest(self, syntax: Syntax) -> str:
        more = f"{self._one(syntax, syntax.between + syntax.head)}*" if self._many else ""
        return f"{more} {self._lark.terminal(spelt(syntax.close)) if syntax.close else ''}"

    def _one(self, syntax: Syntax, head: Pattern) -> str:
        lark, body, options = self._lark, syntax.body, []
        for name in self._tools:
            opening = spelt(head, literal(name))
            if isinstance(body, Envelope):
                opening += f' "{{" {SPACE} /"name": ?/ {literal(literal(name))} {_key(body)}'
            elif isinstance(body, Value) and body.style == "python":
                opening += ' "("'
            options.append(f"{lark.terminal(opening)} {self._body(syntax, name)}")
        return lark.rule(either(options), self._tail(syntax))

    def _named(self, syntax: Syntax, name: str) -> str:
        """Returns the grammar for one call that has no marker.

        The text is unconstrained until a tool's name is complete. That is also the point at which
        the parser decides that it is a call.
        """
        lark, body = self._lark, syntax.body
        if isinstance(body, Envelope):
            opening = lark.shortest(BLANK, f"{_LABEL}*", _name_member(literal(name)))
            opening += f" {lark.terminal(_key(body))}"
        else:
            opening = lark.shortest(BLANK, literal(f"{name}("))
        return f"{opening} {self._body(syntax, name)} {self._tail(syntax)}"

    def _tail(self, syntax: Syntax) -> str:
        body, parts = syntax.body, [spelt(syntax.tail)] if syntax.tail else []
        if isinstance(body, Envelope):
            # In a list of calls, models give each an id.
            parts = [_ID if syntax.close else "", SPACE, '"}"', *parts]
        elif isinstance(body, Value) and body.style == "python":
            parts = ['")"', *parts]
        return self._lark.terminal(*parts) if parts else ""

    def _body(self, syntax: Syntax, name: str) -> str:
        if (key := (name, syntax.body)) not in self._arguments:
            lark, (schema, requested) = self._lark, self._tools[name]
            match syntax.body:
                case Tagged() as body:
                    rule = TaggedArguments(lark, schema, requested, body).rule()
                case Value(style="python"):
                    rule = PythonArguments(lark, schema, requested).rule()
                case Value(quote=str(quote)):
                    rule = BareArguments(lark, schema, requested, quote).rule()
                case _:
                    rule = lark.rule(json_value(schema))
            self._arguments[key] = rule
        return self._arguments[key]


def _spaced(opening: Pattern) -> Pattern:
    """SentencePiece models write a space between a special token and the bracket after it."""
    return (opening[0], " ", "[") if opening[1:] == ("[",) else opening


def _key(body: Envelope) -> str:
    keys = either(literal(f'"{key}":') for key in (body.key, "arguments"))
    return f'"," {SPACE} {keys} / ?/'


def _name_member(name: str) -> str:
    return f'{_QUOTE} "name" {_QUOTE} {BLANK} ":" {BLANK} {_QUOTE} {name} {_QUOTE}'
