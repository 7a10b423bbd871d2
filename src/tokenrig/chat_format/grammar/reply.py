"""The grammar of a whole reply: reasoning, then text, calls or JSON."""

from dataclasses import dataclass, replace
from typing import Any

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.grammar.calls import CallGrammar
from tokenrig.chat_format.grammar.lark import (
    ANYTHING,
    BLANK,
    Lark,
    either,
    json_value,
    lacking,
    literal,
)
from tokenrig.chat_format.grammar.schema import Check, RequestedSchema, fit
from tokenrig.chat_format.parsing.reply import readable_calls
from tokenrig.chat_format.tool_formats.syntax import Envelope, Format, Thought
from tokenrig.core.requests import Generation, Tool

_PLAIN = Format("plain", (), ())
_GAP = r"/[ \n]{0,2}/"


@dataclass(frozen=True)
class Rules:
    """All that a reply's grammar depends on."""

    format: Format
    # The tools that may be called, by name.
    tools: dict[str, RequestedSchema]
    # What the content must be.
    content: RequestedSchema | None
    must_call: bool
    many: bool
    # The reasoning block that the prompt has already opened, and the blocks that the reply may
    # open.
    opened: Thought | None
    thoughts: tuple[Thought, ...]
    # Whether the prompt has already opened the section that holds the visible answer.
    answering: bool
    # If there are any, the content is exactly one of these, and there are no calls.
    choices: tuple[str, ...] = ()

    def relaxed(self) -> "Rules":
        """Returns these rules with each non-strict schema reduced to its `type`."""
        tools = {name: requested.relaxed() for name, requested in self.tools.items()}
        return replace(self, tools=tools, content=self.content and self.content.relaxed())


def rules_for(
    request: Generation, expected: Expected | None, prompt: str, *, reasons: bool
) -> Rules | None:
    """Returns None if the reply is unconstrained. The end of the prompt is enough for `prompt`."""
    content, expected = _content(request), expected or Expected(_PLAIN, calls=False)
    format, end = expected.format, prompt.rstrip()
    marked = any(not syntax.unmarked for syntax in format.calls)
    if not (request.constrains_content or expected.tools or (request.tools and marked)):
        return None
    names = {tool.name for tool in expected.tools}
    answering = bool(format.answer[0]) and end.endswith(format.answer[0])
    # A template switches reasoning off by closing it.
    closed = answering or any(end.endswith(thought.close) for thought in format.thoughts)
    return Rules(
        format,
        {t.name: _parameters(t, i) for i, t in enumerate(request.tools) if t.name in names},
        content,
        must_call=bool(names) and request.tool_choice not in (None, "auto"),
        # A named tool is called once, as it is by OpenAI.
        many=format.parallel
        and not expected.single
        and request.tool_choice in (None, "auto", "required"),
        opened=expected.opened,
        thoughts=format.thoughts if reasons and not closed else (),
        answering=answering,
        choices=request.allowed_replies,
    )


def reply_grammar(rules: Rules, check: Check, *, thorough: bool = False) -> str:
    """Writes the grammar, or raises if a strict schema can't be enforced.

    `thorough` is passed to `fit`.
    """
    lark = Lark()
    if rules.choices:
        return lark.text(_one_of(lark, rules))
    tools = {name: (fit(d, check, thorough=thorough), d) for name, d in rules.tools.items()}
    calls = CallGrammar(lark, tools, many=rules.many)
    if not rules.must_call and rules.content is None:
        return lark.text(_free(lark, rules, calls) if tools else _without_calls(lark, rules))
    format, options = rules.format, []
    opens, closes = (_marker(lark, marker) for marker in format.answer)
    syntax = format.calls[0] if tools else None
    content = None if rules.must_call else rules.content
    schema = None if content is None else fit(content, check, thorough=thorough)
    if schema is not None and syntax and syntax.unmarked and isinstance(syntax.body, Envelope):
        options.append(calls.or_content(syntax.body, schema))
    elif schema is not None:
        options.append(
            f"{'' if rules.answering else opens} {lark.rule(json_value(schema))} {closes}"
        )
    if syntax and (schema is None or syntax.trigger != "{"):
        # Where the visible text has a section of its own, calls follow an empty one.
        empty = closes if rules.answering else closes and f"({opens} {closes})?"
        forced = (syntax, *(other for other in format.calls if other.first))
        options.append(f"{empty} {either(map(calls.forced, forced))}")
    closing = _marker(lark, format.closing)
    return lark.text(f"{_reasoning(lark, rules)} {either(options)} {closing}")


def _one_of(lark: Lark, rules: Rules) -> str:
    opens, closes = (_marker(lark, marker) for marker in rules.format.answer)
    choice = lark.terminal(either(map(literal, rules.choices)))
    answer = f"{'' if rules.answering else opens} {choice} {closes}"
    return f"{_reasoning(lark, rules, blank=False)} {answer} {_marker(lark, rules.format.closing)}"


def _reasoning(lark: Lark, rules: Rules, *, blank: bool = True) -> str:
    """Returns the grammar for reasoning that must end, because required output follows it.

    With `blank`, leading whitespace is allowed even if there is no reasoning.
    """
    gap = lark.terminal(_GAP)
    after = f"{_marker(lark, rules.format.next_section)} {gap}"
    if rules.opened is not None:
        return f"{_until_closed(lark, rules.opened)} {after}"
    whole = [f"{_marker(lark, t.open)} {_until_closed(lark, t)} {after}" for t in rules.thoughts]
    if not blank:
        return f"({gap} {either(whole)})?" if whole else ""
    return f"{gap} {either(whole)}?" if whole else gap


def _free(lark: Lark, rules: Rules, calls: CallGrammar) -> str:
    """Returns the grammar for a reply in which text and calls are both optional.

    It mirrors the parser, which recognises some markers only before a section has any text.
    """
    format, syntaxes = rules.format, readable_calls(rules.format)
    strict = any(requested.strict for requested in rules.tools.values())
    unmarked = [syntax for syntax in syntaxes if syntax.unmarked]
    text = lacking(calls.late_name()) if strict and unmarked else ANYTHING
    fresh, going = lark.reserve(), lark.reserve()

    def at(marker: str, *, first: bool = False) -> str:
        before, state = (BLANK, fresh) if first else (text, going)
        return f"{state} {lark.shortest(before, literal(marker))}"

    rest = lark.terminal(ANYTHING)
    sections = [_until_closed(lark, rules.opened) if rules.opened else '""']
    ends = [f"{going} {lark.terminal(text)}", *[rest] * bool(rules.opened)]
    sections += map(at, format.framing)
    for thought in format.thoughts:
        opening = at(thought.open, first=not thought.anywhere)
        sections += [f"{opening} {_until_closed(lark, thought)}", at(thought.close, first=True)]
        ends.append(f"{opening} {rest}")
    for syntax in syntaxes:
        call = f"{at(syntax.trigger, first=syntax.first)} {calls.after_trigger(syntax)}"
        if rules.many:
            sections.append(call)
        else:
            ends.append(f"{call} {_marker(lark, format.closing)}")
    # These rules are left-recursive, which costs an Earley parser nothing.
    lark.define(fresh, dict.fromkeys(sections))
    lark.define(going, dict.fromkeys([fresh, *(at(syntax.trigger) for syntax in unmarked)]))
    return either(ends)


def _without_calls(lark: Lark, rules: Rules) -> str:
    triggers = (literal(s.trigger) for s in readable_calls(rules.format) if not s.unmarked)
    return lark.terminal(lacking(either(triggers)))


def _until_closed(lark: Lark, thought: Thought) -> str:
    return lark.shortest(ANYTHING, either(map(literal, (thought.close, *thought.other_closes))))


def _marker(lark: Lark, text: str) -> str:
    return text and lark.terminal(literal(text))


def _parameters(tool: Tool, index: int) -> RequestedSchema:
    schema: dict[str, Any] = tool.parameters or {}
    param, strict = f"tools[{index}].function.parameters", bool(tool.strict)
    stated = schema.get("type", "object")
    if "object" not in (stated if isinstance(stated, list) else [stated]):
        RequestedSchema(schema, strict, param).forgo("'type' at #", 'Make it "object"')
    if not schema or (schema.get("properties") == {} and not schema.get("required")):
        described = {"$ref", "anyOf", "oneOf", "allOf", "patternProperties", "minProperties"}
        schema = schema if described & schema.keys() else {"additionalProperties": False} | schema
    return RequestedSchema(schema | {"type": "object"}, strict, param)


def _content(request: Generation) -> RequestedSchema | None:
    wanted = request.json_format()
    return wanted and RequestedSchema(wanted.schema, wanted.strict, wanted.param)
