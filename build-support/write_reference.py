"""Writes docs/reference/commands.md and settings.md from the code.

Run it after changing a command, an option or a setting. tests/test_docs.py fails until you do.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import typer
from msgspec import inspect

from tokenrig.cli.main import app
from tokenrig.config.settings import ENGINE_SETTINGS, Duration, ModelSettings, Settings, Size

REFERENCE = Path(__file__).parent.parent / "docs" / "reference"
NOTICE = "<!-- Written by build-support/write_reference.py. Change the code, and run that. -->"

COMMANDS_INTRODUCTION = """\
Every command and option, as `--help` describes it. A `TIME` is `500ms`, `30s`, `10m`, `1h30m`, or a
number of seconds. An option with a value may be given only once, unless it is repeatable.

The exit code is 0 when a command has done its work, 1 when it failed or an SLO was missed, 2 for
wrong usage or input, and 130 when it was interrupted."""

SETTINGS_INTRODUCTION = """\
Every key of `tokenrig.toml`, with its type and default. Each section links to the pages that say
what its keys do. An unknown key is an error.

A *duration* is a number of seconds, or a string such as `"15m"`. A *size* is a number of bytes, or
a string such as `"16GiB"`. Where no default is shown, the key is unset: the feature is off, or
tokenrig chooses a value for the model and the machine."""

# For each table of the file, where its keys are explained.
EXPLAINED = {
    "server": "See [Serving models](../serve/models.md), "
    "[Loading and unloading](../operate/lifecycle.md) and "
    "[Logs and metrics](../operate/logs-and-metrics.md).",
    "limits": "See [the API's limits](../serve/api.md#limits).",
    "models": """\
One table for each model. Setting a key that the model's engine doesn't take is an error.
[Serving models](../serve/models.md) explains the common keys, and those of `native` and `llamacpp`.
The others are explained under [transformers](../serve/transformers.md),
[OpenVINO](../serve/openvino.md), [vLLM and llama-server](../serve/managed.md),
[remote models](../serve/remote.md), [embeddings](../serve/embeddings.md),
[replicas](../operate/replicas.md) and [loading and unloading](../operate/lifecycle.md).""",
    "console": "See [the console's settings](../measure/console.md#settings).",
    "cluster": "See [Replicas](../operate/replicas.md) and "
    "[Load testing from a Ray cluster](../measure/cluster.md).",
}

TYPE_NAMES = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
}
# A bound this high only guards against overflow, so it isn't shown.
UNBOUNDED = 10**9


def pages() -> dict[Path, str]:
    command = typer.main.get_command(app)
    commands = ["# Commands", NOTICE, COMMANDS_INTRODUCTION, *_command_sections(command, [])]
    settings = ["# Settings", NOTICE, SETTINGS_INTRODUCTION, *_settings_sections()]
    return {
        REFERENCE / "commands.md": "\n\n".join(commands) + "\n",
        REFERENCE / "settings.md": "\n\n".join(settings) + "\n",
    }


def _command_sections(command: Any, words: list[str]) -> Iterator[str]:
    name = " ".join(["tokenrig", *words])
    context = typer.Context(command, info_name=name)
    yield f"{'#' * max(2, len(words) + 1)} {name}"
    yield f"```text\n{' '.join([name, *command.collect_usage_pieces(context)])}\n```"
    yield _escaped(command.help)
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    if rows := [(f"`{usage}`", _escaped(" ".join(text.split()))) for usage, text in records]:
        yield _table(["Argument or option", "Meaning"], rows)
    if subcommands := getattr(command, "commands", {}):
        links = [f"[{word}](#{name.replace(' ', '-')}-{word})" for word in subcommands]
        yield f"Its commands: {', '.join(links)}."
    for word, subcommand in subcommands.items():
        yield from _command_sections(subcommand, [*words, word])


def _settings_sections() -> Iterator[str]:
    for table in msgspec.structs.fields(Settings):
        if table.name == "models":
            yield from ("## `[models.NAME]`", EXPLAINED[table.name])
            rows = [
                (f"`{key}`", *rest, _engines_taking(key)) for key, *rest in _keys(ModelSettings)
            ]
            yield _table(["Key", "Type", "Default", "Engines"], rows)
        else:
            yield from (f"## `[{table.name}]`", EXPLAINED[table.name])
            rows = [(f"`{key}`", *rest) for key, *rest in _keys(table.type)]
            yield _table(["Key", "Type", "Default"], rows)


def _keys(struct: type[msgspec.Struct]) -> Iterator[tuple[str, str, str]]:
    """The name, type and default of each key. A nested table's keys get dotted names."""
    for field in msgspec.structs.fields(struct):
        kind = inspect.type_info(field.type)
        if isinstance(kind, inspect.StructType):
            yield from ((f"{field.name}.{key}", *rest) for key, *rest in _keys(kind.cls))
        else:
            yield field.name, _type_name(kind), _default(field)


def _type_name(kind: Any) -> str:
    match kind:
        case inspect.UnionType():
            members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
            for name, alias in (("duration", Duration), ("size", Size)):
                if inspect.UnionType(tuple(members)) == inspect.type_info(alias):
                    return name
            return " or ".join(map(_type_name, members))
        case inspect.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case inspect.VarTupleType():
            return f"array of {_type_name(kind.item_type)}s"
        case inspect.DictType():
            return f"table of {_type_name(kind.value_type)}s"
    limits = {"at least": "ge", "above": "gt", "at most": "le", "under": "lt"}
    bounds = [
        f"{words} {bound:,}"
        for words, attribute in limits.items()
        if (bound := getattr(kind, attribute, None)) is not None and bound < UNBOUNDED
    ]
    return ", ".join([TYPE_NAMES[type(kind)], *bounds])


def _default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    value = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
    return "" if value is None else f"`{json.dumps(value)}`"


def _engines_taking(key: str) -> str:
    field = key.partition(".")[0]
    engines = [engine for engine in ENGINE_SETTINGS if engine != "auto"]
    taking = [engine for engine in engines if field in ENGINE_SETTINGS[engine]]
    return "all" if taking == engines else ", ".join(f"`{engine}`" for engine in taking)


def _escaped(text: str) -> str:
    """Help is plain text, so characters that Markdown would act on are escaped, except in code."""
    return re.sub(r"(`[^`]*`)|[<*]", lambda found: found[1] or "\\" + found[0], text)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
        for row in (header, ["---"] * len(header), *rows)
    )


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
