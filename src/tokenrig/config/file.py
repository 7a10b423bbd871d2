"""Reads `tokenrig.toml`."""

import os
import re
import tomllib
import typing
import unicodedata
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tokenrig.config.engine_specs import engine_spec
from tokenrig.config.settings import ModelSettings, Settings
from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_text
from tokenrig.core.validation import locate, suggest

S = TypeVar("S", bound=msgspec.Struct)


def load_settings(path: Path) -> Settings:
    return parse_settings(read_text(path), path)


def parse_settings(text: str, path: Path) -> Settings:
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"{path} is not valid TOML: {error}.{_look_alike(text, error)}"
        ) from None
    try:
        models = document.get("models")
        if isinstance(models, dict):
            # Each model is checked separately, so that an error can name it.
            document["models"] = {
                name: _anchored(checked(table, ModelSettings, f"models.{name}."), path.parent)
                for name, table in models.items()
            }
        return checked(document, Settings)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error.message}", param=error.param) from None


def checked(table: object, shape: type[S], prefix: str = "") -> S:
    """Builds settings from plain values. Errors name the key, after `prefix`."""
    if isinstance(table, dict):
        _check_keys(table, shape, prefix)
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        place, problem = locate(error)
        key = (prefix + place).rstrip(".")
        raise InvalidInput(f"{key}: {problem}.", param=place) from None
    except InvalidInput as error:
        raise InvalidInput(prefix + error.message, param=error.param) from None


def _look_alike(text: str, error: Exception) -> str:
    """Names a non-ASCII character at the error, such as a curly quote pasted from a web page."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found.isascii():
        return ""
    return f" The character there is {unicodedata.name(found, ascii(found))}: retype or quote it."


def _check_keys(table: dict[str, Any], shape: type[msgspec.Struct], prefix: str) -> None:
    types = typing.get_type_hints(shape)
    for key, value in table.items():
        if key not in types:
            remedy = suggest(key, types)
            if shape is ModelSettings and isinstance(value, dict) and "source" not in table:
                name = f"{prefix}{key}".removeprefix("models.")
                remedy = f'A name with a dot needs quotes: [models."{name}"].'
            raise InvalidInput(f"unknown key '{prefix}{key}'. {remedy}")
        kind = types[key]
        if isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, msgspec.Struct):
            _check_keys(value, kind, f"{prefix}{key}.")
        elif isinstance(value, str) and (words := _choices(kind)) and value not in words:
            raise InvalidInput(f"{prefix}{key} can't be '{value}'. Use one of: {', '.join(words)}.")
        elif _holds_nul(value):
            raise InvalidInput(f"{prefix}{key} holds a NUL character. Remove it.", param=key)


def _holds_nul(value: object) -> bool:
    """Whether a value contains NUL, which no path, argument, variable or header may."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return any(isinstance(item, str) and "\0" in item for item in value)
    return isinstance(value, str) and "\0" in value


def _choices(kind: object) -> list[str]:
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    return [word for member in typing.get_args(kind) for word in _choices(member)]


def _anchored(model: ModelSettings, folder: Path) -> ModelSettings:
    """Paths in the file are relative to the file, wherever the server is started from."""
    changes: dict[str, object] = {}
    source = model.source
    # Anything else may be a Hugging Face name.
    surely_path = source.startswith(("./", "../")) or (
        source.lower().endswith(".gguf") and ":" not in source and not source.startswith("~")
    )
    readings = filter(None, (source, source.rpartition(":")[0]))
    # Unlike pathlib, os.path doesn't raise for a name that is too long, or an unknown ~user.
    is_path = surely_path or any(os.path.exists(folder / name) for name in readings)  # noqa: PTH110
    if is_path and not engine_spec(model.engine).remote:
        changes["source"] = str(folder.absolute() / source)
    for key in ("chat_template", "ca_bundle"):
        if (path := getattr(model, key)) is not None:
            changes[key] = str(folder.absolute() / typed_path(path))
    if model.command and "/" in model.command[0]:
        program = folder.absolute() / typed_path(model.command[0])
        changes["command"] = (str(program), *model.command[1:])
    return msgspec.structs.replace(model, **changes)
