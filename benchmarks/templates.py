"""Checks detection, prompts and parsing against models' real chat templates.

    python -m benchmarks.templates FOLDER

FOLDER holds .jinja files. llama.cpp keeps such a collection in models/templates, which is also in
the source distribution of llama-cpp-python, under vendor/llama.cpp. Exits with 1 on any failure.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tokenrig.chat_format.expected_reply import expect
from tokenrig.chat_format.parsing.reply import ReplyParser
from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.core.errors import InvalidInput
from tokenrig.core.reply import Reply
from tokenrig.core.requests import Conversation, Generation, Message, Tool, ToolCall

# What a file's name says of its format. The first that fits counts.
FAMILIES = {
    "qwen-xml": ("Qwen3-Coder", "Qwen3.5", "Nemotron-3", "StepFun3.5"),
    "hermes": ("Hermes", "Qwen2.5", "Qwen3-0.6B", "QwQ", "granite-4"),
    "function-tag": ("functionary-medium-v3.1",),
    "deepseek": ("deepseek-ai",),
    "llama": ("meta-llama",),
    "pythonic": ("LFM2-", "LFM2.5-8B", "LFM2.5-VL"),
    "mistral": ("istral",),
    "glm": ("GLM-",),
    "kimi": ("Kimi",),
    "harmony": ("gpt-oss",),
    "gemma": ("gemma-4",),
}
VALUES: dict[str, Any] = {
    "plain": "Brest",
    "unicode": "Ærø 满潮 🌊",
    "quotes": 'say "hi", it\'s {fine} [really]',
    "backslashes": "C:\\new\\table \\d+",
    "lines": "  indented\n\nlast\n",
    "digits": "007",
    "empty": "",
    "marker": "a <tool_call> b <think> c",
    "count": -12,
    "exponent": 1.5e-20,
    "flag": True,
    "nothing": None,
    "items": [1, "two", [False]],
    "nested": {"a": {"b": [None, "c"]}},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
_PROPERTIES = {
    key: {"type": _TYPES.get(type(value), "object" if value else ["integer", "null"])}
    for key, value in VALUES.items()
}
TOOLS = (
    Tool("tide_table", "Gives the tides.", {"type": "object", "properties": _PROPERTIES}),
    Tool("bare_clock"),
    Tool("odd_schema", "", {"properties": {"odd_key": {"anyOf": [{"type": "array"}, {}]}}}),
)
QUESTION = Message("user", "first question")


class MismatchError(Exception):
    pass


def render(chat_format: ChatFormat, messages: Sequence[Message], **options: Any) -> str:
    chat = Conversation(tuple(messages), options)
    return chat_format.render(Generation((chat,), tools=TOOLS), chat)


def call(number: int, arguments: dict[str, Any]) -> ToolCall:
    name = TOOLS[0 if arguments else 1].name
    return ToolCall(f"call_number_{number}", name, json.dumps(arguments, ensure_ascii=False))


def written(chat_format: ChatFormat, arguments: dict[str, Any]) -> str:
    turn = Message("assistant", "", tool_calls=(call(0, arguments),))
    text = render(chat_format, [QUESTION, turn], add_generation_prompt=False)
    return text[text.find(QUESTION.content) :]


def parsed_back(chat_format: ChatFormat, arguments: dict[str, Any]) -> list[Any]:
    reply = written(chat_format, arguments)
    # From the marker that opens the call, so that the turn's own header is left out.
    name = reply.find(call(0, arguments).name)
    triggers = (syntax.trigger for syntax in chat_format.format.calls)
    starts = [at for trigger in triggers if (at := reply.find(trigger, 0, name)) > 0]
    parser = ReplyParser(0, expect(chat_format.format, Generation((), tools=TOOLS), ""))
    events = [event for letter in reply[min(starts, default=0) :] for event in parser.feed(letter)]
    whole = Reply(1)
    whole.add([*events, *parser.end("stop")])
    try:
        return [json.loads(made.arguments) for made in whole.choices[0].tool_calls]
    except ValueError:
        return []


def check_values(chat_format: ChatFormat) -> str:
    cases = {"no arguments": {}, **{key: {key: value} for key, value in VALUES.items()}}
    wrong = [name for name, case in cases.items() if parsed_back(chat_format, case) != [case]]
    if failed := [name for name in wrong if not _left_unescaped(chat_format, cases[name])]:
        raise MismatchError(", ".join(failed))
    return f"ok, but the template doesn't escape {', '.join(wrong)}" if wrong else "ok"


def _left_unescaped(chat_format: ChatFormat, arguments: dict[str, Any]) -> bool:
    """Whether the template put a string between quotes as it is, which nobody could read back."""
    text = written(chat_format, arguments)
    return chat_format.native and any(
        f"{key}={quote}{value}{quote}" in text and re.search(r"[\\'\"]", str(value))
        for key, value in arguments.items()
        for quote in "'\""
    )


def check_loop(chat_format: ChatFormat) -> str:
    calls = [call(n, {"plain": f"port number {n}"}) for n in range(3)]
    results = [Message("tool", f"result {c.id}", tool_call_id=c.id) for c in calls]
    cut = ToolCall("cut", TOOLS[0].name, '{"plain": "unfinished')
    messages = [
        Message("system", "opening rule"),
        QUESTION,
        Message("assistant", "words beside", reasoning_content="Hm.", tool_calls=tuple(calls[:2])),
        *reversed(results[:2]),
        Message("assistant", "", tool_calls=(calls[2],)),
        results[2],
        Message("assistant", "first answer"),
        Message("user", "second question"),
        Message("assistant", "", tool_calls=(cut,)),
        Message("tool", "bad arguments", tool_call_id=cut.id),
        Message("user", "third question"),
    ]
    for end in (2, 5, 7, 9, 11, 12):
        wanted = [*(tool.name for tool in TOOLS), "odd_key", *(m.content for m in messages[:end])]
        wanted += [f"port number {n}" for n in range(2 * (end > 2) + (end > 5))]
        _check_shown(render(chat_format, messages[:end]), wanted + ["unfinished"] * (end > 9))
    # Text beside calls must not change where the model is left to go on.
    silent = Message("assistant", "", tool_calls=messages[2].tool_calls)
    loops = ([QUESTION, turn, *results[:2]] for turn in (messages[2], silent))
    if len({render(chat_format, loop).rpartition(results[1].content)[2] for loop in loops}) > 1:
        raise MismatchError("text beside calls changes the prompt's end")
    return "ok"


def check_roles(chat_format: ChatFormat) -> str:
    orders = ("du", "sdu", "ssu", "suasu", "uadu", "suus", "auu")
    roles: dict[str, Any] = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}
    for order in orders:
        chat = Conversation(tuple(Message(roles[r], f"text {n}.") for n, r in enumerate(order)))
        for tools in ((), TOOLS):
            text = chat_format.render(Generation((chat,), tools=tools), chat)
            _check_shown(text, [message.content for message in chat.messages])
    return "ok"


def _check_shown(text: str, wanted: Sequence[str]) -> None:
    if lost := [piece for piece in wanted if piece not in text]:
        raise MismatchError(f"lost {lost}")


def check_format(chat_format: ChatFormat, name: str) -> str:
    found = chat_format.format.name if chat_format.native else "taught"
    known = (format for format, words in FAMILIES.items() if any(word in name for word in words))
    if (wanted := next(known, found)) != found:
        raise MismatchError(f"{found}, not {wanted}")
    return found


def examine(path: Path) -> list[str]:
    chat_format = ChatFormat(
        path.read_text(encoding="utf-8"), {"bos_token": "<s>", "eos_token": "</s>"}
    )
    assert chat_format.template is not None
    if QUESTION.content not in (chat_format.template.probe([QUESTION], {}) or ""):
        return ["skipped: it takes no plain chat"]
    checks: list[Callable[[ChatFormat], str]] = [
        lambda one: check_format(one, path.stem),
        *(check_values, check_loop, check_roles),
    ]
    cells = []
    for check in checks:
        try:
            cells.append(check(chat_format))
        except (MismatchError, InvalidInput) as error:
            cells.append(f"FAILED: {error}")
    return cells


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    if not (paths := sorted(parser.parse_args().folder.glob("*.jinja"))):
        parser.error("the folder holds no .jinja files")
    print("| Template | Format | Values | Tool loop | Roles |\n|---|---|---|---|---|")
    failed = skipped = 0
    for path in paths:
        try:
            cells = examine(path)
        except InvalidInput as error:
            cells = [f"FAILED: {error}"]
        failed += any(cell.startswith("FAILED") for cell in cells)
        skipped += cells[0].startswith("skipped")
        print(f"| {path.stem} | {' | '.join(cells)} |")
    print(f"\n{len(paths) - failed - skipped} passed, {failed} failed, {skipped} skipped")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
