"""Writes the winning settings into a configuration file."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenrig.config.editing import edited
from tokenrig.config.file import load_settings
from tokenrig.config.settings import ENGINE_SETTINGS, ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.models.locate import anchored
from tokenrig.runtime.model_registry import ModelRegistry
from tokenrig.tuning.document import TUNED_SETTINGS
from tokenrig.tuning.model_under_test import PROGRAM_SETTINGS


class Edit(NamedTuple):
    content: bytes
    removed: list[str]


def holds(path: Path, name: str) -> bool:
    return path.is_file() and name in ModelRegistry(load_settings(path).models)


def edit_for(path: Path, name: str, table: dict[str, Any]) -> Edit:
    """Gives the model in `path` the engine and the tuned settings of `table`."""
    if path.exists() and not path.is_file():
        raise InvalidInput(f"{path} is not a file. Give --write a configuration file, old or new.")
    models = load_settings(path).models if path.exists() else {}
    model_registry = ModelRegistry(models)
    if name not in model_registry:
        # Aliases and fallbacks only make sense in the file that the model came from.
        own = {key: value for key, value in table.items() if key not in ("aliases", "fallback")}
        return Edit(edited(path, name, own, ()), [])
    name = model_registry.resolve(name)
    there, engine = models[name], table["engine"]
    if os.path.realpath(anchored(there.source)) != os.path.realpath(table["source"]):
        raise InvalidInput(
            f"In {path}, {name} is {there.source}, not {table['source']}. Give --write another "
            "file, or tune that one with --config."
        )
    given, usual = msgspec.to_builtins(there), ModelSettings(there.source)
    changes: dict[str, Any] = {"engine": engine}
    removed = [key for key in given if key not in ENGINE_SETTINGS[engine]]
    for setting in ENGINE_SETTINGS[engine].intersection(TUNED_SETTINGS):
        value = table.get(setting, getattr(usual, setting))
        if value != getattr(there, setting):
            if value is None:
                removed.append(setting)
            else:
                changes[setting] = value
    if there.engine != engine:
        changes |= {key: table[key] for key in PROGRAM_SETTINGS if key in table}
        removed += [key for key in PROGRAM_SETTINGS if key in given and key not in table]
    ordered = {key: changes[key] for key in ModelSettings.__struct_fields__ if key in changes}
    return Edit(edited(path, name, ordered, removed), sorted(set(removed)))
