"""Builds settings from a configuration file and the command-line options that override it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tokenrig.config.file import checked, load_settings
from tokenrig.config.settings import ENGINE_SETTINGS, ModelSettings, Settings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.registry import spec_of
from tokenrig.runtime.model_registry import ModelRegistry
from tokenrig.runtime.models_file import added_models

log = logging.getLogger("tokenrig")

_USUAL_FILE = Path("tokenrig.toml")
# The options that also apply to added models, whose engine and weights are fixed when they are
# added.
_FOR_ADDED = (
    *("slots", "context", "cache_tokens", "threads"),
    *("tool_format", "speculation", "replicas"),
)


def gather_settings(
    file: Path | None, typed: Sequence[str], options: Mapping[str, object]
) -> tuple[Settings, list[str]]:
    """Returns the settings, and the names in them of the models given on the command line.

    Options apply to those models. If no model was given, each option applies to the configured
    models whose engine takes it.
    """
    if file is None and _USUAL_FILE.is_file():
        file = _USUAL_FILE
        log.info("Using %s", file)
    settings = Settings() if file is None else load_settings(file)
    configured = ModelRegistry(settings.models)
    names = [configured.resolve(name) if name in configured else check_name(name) for name in typed]
    given = {key: value for key, value in options.items() if value is not None}
    models = dict(settings.models)
    if others := [name for name in names if name not in models]:
        added = added_models()
        models |= {name: added[name] for name in others if name in added}
    unused = dict(given)
    for name in names or settings.models:
        table = msgspec.to_builtins(models[name]) if name in models else {"source": name}
        taken = given if names else _taken_by(models[name], given)
        unused = {key: value for key, value in unused.items() if key not in taken}
        models[name] = _with_options(table, taken)
    # If no model is configured, an option can only be meant for the added models, so it needs no
    # warning.
    for key in (key for key in unused if settings.models or key not in _FOR_ADDED):
        effect = "applies only to added models" if key in _FOR_ADDED else "does nothing"
        log.warning("%s %s: no configured model's engine takes it.", _option(key), effect)
    return msgspec.structs.replace(settings, models=models), list(dict.fromkeys(names))


def options_for_added(options: Mapping[str, object]) -> dict[str, object]:
    given = {key: options[key] for key in _FOR_ADDED if options.get(key) is not None}
    _with_options({"source": "any"}, given)
    return given


def _taken_by(model: ModelSettings, given: Mapping[str, object]) -> dict[str, object]:
    """Returns the options that apply to a model.

    A remote model keeps its engine, because its source is a name on the remote server, which no
    other engine could load.
    """
    if spec_of(model).remote:
        return {key: value for key, value in given.items() if key == "tool_format"}
    takes = ENGINE_SETTINGS.get(str(given.get("engine", model.engine)), given)
    return {key: value for key, value in given.items() if key in takes}


def _with_options(table: dict[str, object], given: Mapping[str, object]) -> ModelSettings:
    try:
        return checked(table | dict(given), ModelSettings)
    except InvalidInput as error:
        key = next((key for key in given if error.message.startswith(key)), "source")
        shown = "MODEL" if key == "source" else _option(key)
        raise InvalidInput(error.message.replace(key, shown, 1)) from None


def _option(key: str) -> str:
    return "--" + key.replace("_", "-")


def check_name(model: str) -> str:
    if not model.isprintable():
        raise InvalidInput(f"The model name {model!a} is not plain UTF-8 text. Rename the file.")
    return model
