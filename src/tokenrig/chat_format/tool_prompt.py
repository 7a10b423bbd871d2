"""Writes tools, calls and results as plain messages, for a model with no native tool support."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tokenrig.chat_format.argument_types import kind_of
from tokenrig.chat_format.expected_reply import callable_tools
from tokenrig.chat_format.message_order import instructed, joined
from tokenrig.chat_format.tool_declarations import as_json, json_lines, typescript
from tokenrig.chat_format.tool_formats.syntax import (
    Envelope,
    Filler,
    Format,
    Key,
    Kind,
    Name,
    Pattern,
    Syntax,
    Tagged,
    Value,
)
from tokenrig.chat_format.tool_history import arguments_of, exchanges
from tokenrig.core.requests import Generation, Message, NamedTool, Tool, ToolCall

_EXAMPLE = ("tool_name", {"argument_name": "value"})
_RUBRA = "rubra"
# A small model that has never seen a result answered repeats its call for ever. Telling it to
# answer also keeps it from making a second call that its task needs, which examples do not. Each
# is a question, its calls with their results, and the answer. Small changes of wording matter, so
# measure them with benchmarks/agent_loop.py.
_EXAMPLE_LOOPS = (
    (
        "Find my dentist's name, then get her phone number.",
        (
            ("find_dentist", "{}", '{"name": "Dr Rao"}'),
            ("get_phone", '{"name": "Dr Rao"}', '{"phone": "555 0142"}'),
        ),
        "Your dentist is Dr Rao, and her number is 555 0142.",
    ),
    ("What time is it?", (("get_time", "{}", "09:15"),), "It is 09:15."),
)
_AFTER_REPEATED_RESULTS = "If you have everything now, sum it up for me in a sentence."


def write_calls(syntax: Syntax, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """Each call is a name and its arguments."""
    written = (
        _markup(syntax.head, name, index=index)
        + _body(syntax.body, name, arguments)
        + _markup(syntax.tail)
        for index, (name, arguments) in enumerate(calls)
    )
    return _markup(syntax.open) + _markup(syntax.between).join(written) + _markup(syntax.close)


def _markup(pattern: Pattern, name: str = "", *, index: int = 0, kind: str = "") -> str:
    text = ""
    for piece in pattern:
        match piece:
            case Key(escaped=True):
                text += name.replace("&", "&amp;").replace('"', "&quot;")
            case Name() | Key():
                text += name
            case Kind():
                text += piece.string if kind == "string" else piece.other or kind
            case Filler():
                text += piece.usual.format(index=index, number=index + 1)
            case _:
                text += piece
    return text


def _body(body: Envelope | Value | Tagged, name: str, arguments: Mapping[str, Any]) -> str:
    match body:
        case Envelope():
            return _json({"name": name, body.key: arguments})
        case Tagged():
            pad = "\n" * body.padded
            return "".join(
                f"{_markup(body.key, key, kind=kind_of(value))}{pad}"
                f"{value if isinstance(value, str) else _json(value)}{pad}{body.end}"
                for key, value in arguments.items()
            )
        case Value(style="python"):
            return f"({', '.join(f'{key}={_python(v)}' for key, v in arguments.items())})"
        case Value(quote=str(quote)):
            return _bare(arguments, quote)
    return _json(arguments)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: object) -> str:
    """`repr` would escape the marks that keep a typed special token from being one."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_json(k)}: {_python(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_python, value))}]"
    return _json(value) if isinstance(value, str) else repr(value)


def _bare(value: object, quote: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_bare(v, quote)}" for key, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(_bare(item, quote) for item in value)}]"
    return f"{quote}{value}{quote}" if isinstance(value, str) else _json(value)


def with_tool_prompt(
    messages: Sequence[Message], format: Format, request: Generation, *, enforced: bool = False
) -> tuple[Message, ...]:
    """The messages with the tools described in them, and with all calls and results as text.

    An instruction to call a tool comes last, since it changes from one request to the next, and
    whatever follows a change can't be taken from a cache. A call that is `enforced` by a grammar
    needs no instruction.
    """
    rewritten = _history_as_text(messages, format)
    if not (tools := callable_tools(request)):
        return tuple(rewritten)
    rewritten = instructed(
        rewritten, describe_tools(tools, format, single=request.parallel_tool_calls is False)
    )
    if format.name != _RUBRA:
        rewritten = instructed(rewritten, _examples(format))
    if enforced or (choice := request.tool_choice) in (None, "auto"):
        return tuple(rewritten)
    wanted = f"the tool {choice.name}" if isinstance(choice, NamedTool) else "one of the tools"
    instruction = f"Reply with a call to {wanted}."
    # Rubra's models know an observation only in its exact form.
    if rewritten[-1].role != "user" or (format.name == _RUBRA and messages[-1].role == "tool"):
        return tuple(instructed(rewritten, instruction))
    return (*rewritten[:-1], joined(rewritten[-1], Message("user", instruction)))


def describe_tools(tools: Sequence[Tool], format: Format, *, single: bool = False) -> str:
    """The tools, and how to call one."""
    listed = typescript(tools) if format.name == _RUBRA else json_lines(tools)
    count = "You may make several calls in one reply."
    if single or not format.parallel:
        count = "Make at most one call in a reply."
    return (
        f"You can call these tools:\n\n{listed}\n\n"
        "To call a tool, write its name and its arguments in exactly this form:\n\n"
        f"{write_calls(format.calls[0], [_EXAMPLE])}\n\n"
        f"{count} Then stop: the result comes in the next message. "
        "When you need no tool, answer in plain words."
    )


def _examples(format: Format) -> str:
    paragraphs = ["Examples, with other tools:"]
    for question, steps, answer in _EXAMPLE_LOOPS:
        lines = [f"User: {question}"]
        for name, arguments, result in steps:
            call = Message("assistant", "", tool_calls=(ToolCall("", name, arguments),))
            lines.append(f"You: {calls_as_text(call, format).content}")
            lines.append(f"User: {results_as_text([Message('tool', result)], format).content}")
        paragraphs.append("\n".join([*lines, f"You: {answer}"]))
    return "\n\n".join(paragraphs)


def describe_response_format(request: Generation) -> str:
    """What the answer must be, in words for a system message. Empty for plain text."""
    if (wanted := request.json_format()) is None:
        return ""
    if wanted.schema in ({}, {"type": "object"}):
        return "Give your answer as one JSON object, with no other text."
    named = (request.response_format or {}).get("json_schema") or {}
    purpose = f"\nIts purpose: {named['description']}" if named.get("description") else ""
    return (
        "Give your answer as JSON that fits this schema, with no other text:\n"
        f"{as_json(wanted.schema)}{purpose}"
    )


def _history_as_text(messages: Sequence[Message], format: Format) -> list[Message]:
    """Rewrites earlier calls and results as assistant and user messages.

    Each is rewritten from earlier messages alone, so that each prompt extends the last.
    """
    rewritten: list[Message] = []
    after_results = False
    # The calls since the user last spoke, with their results.
    steps: set[tuple[str, str]] = set()
    for message, results in exchanges(messages):
        orphan = message.role == "tool"
        said = results_as_text([message], format) if orphan else calls_as_text(message, format)
        # Many templates refuse two turns of the user's in a row.
        if after_results and said.role == "user" and format.name != _RUBRA:
            said = joined(rewritten.pop(), said)
        rewritten.append(said)
        if message.role == "user":
            steps.clear()
        if results:
            report = results_as_text(results, format)
            step = (calls_as_text(replace(message, content=""), format).content, report.content)
            if step in steps and format.name != _RUBRA:
                report = joined(report, Message("user", _AFTER_REPEATED_RESULTS))
            rewritten.append(report)
            steps.add(step)
        after_results = orphan or bool(results)
    return rewritten


def without_orphan_results(messages: Sequence[Message], format: Format) -> list[Message]:
    """Turns a result that answers no call into a user message: templates refuse it, or drop it."""
    rewritten: list[Message] = []
    for message, results in exchanges(messages):
        rewritten += (
            [results_as_text([message], format)] if message.role == "tool" else [message, *results]
        )
    return rewritten


def calls_as_text(message: Message, format: Format) -> Message:
    """The message with its calls in its text, as the model would have written them."""
    if not message.tool_calls:
        return message
    syntax = format.calls[0]
    calls = write_calls(syntax, [(call.name, arguments_of(call)) for call in message.tool_calls])
    return joined(replace(message, tool_calls=()), Message("assistant", calls), syntax.lead)


def results_as_text(results: Sequence[Message], format: Format) -> Message:
    """The results as one user message. Parts that aren't text follow them."""
    if format.name == _RUBRA:
        text = f"start observation {as_json([r.content for r in results])} end observation"
    else:
        text = "\n".join(f"<tool_response>\n{r.content}\n</tool_response>" for r in results)
    media = (part for r in results for part in r.parts if part.get("type") != "text")
    attached = (Message("user", "", parts=(part,)) for part in media)
    return functools.reduce(lambda a, b: joined(a, b, ""), attached, Message("user", text))
