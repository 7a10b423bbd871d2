"""Settings, from a configuration file and what was typed over it."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tokenrig.config.file import checked, load_settings
from tokenrig.config.settings import ModelSettings, Settings
from tokenrig.core.errors import InvalidInput
from tokenrig.runtime.catalogue import Catalogue

log = logging.getLogger("tokenrig")

_USUAL_FILE = Path("tokenrig.toml")


def gather_settings(
    file: Path | None, typed: Sequence[str], options: Mapping[str, object]
) -> tuple[Settings, list[str]]:
    """The settings, and the typed models' names in them.

    Options that were given apply to the typed models, or to all if none was typed.
    """
    if file is None and _USUAL_FILE.is_file():
        file = _USUAL_FILE
        log.info("Using %s", file)
    settings = Settings() if file is None else load_settings(file)
    configured = Catalogue(settings.models)
    names = [configured.resolve(name) if name in configured else check_name(name) for name in typed]
    given = {key: value for key, value in options.items() if value is not None}
    models = dict(settings.models)
    for name in names or settings.models:
        table = msgspec.to_builtins(models[name]) if name in models else {"source": name}
        try:
            models[name] = checked(table | given, ModelSettings)
        except InvalidInput as error:
            key = next((key for key in given if error.message.startswith(key)), "source")
            shown = "MODEL" if key == "source" else "--" + key.replace("_", "-")
            raise InvalidInput(error.message.replace(key, shown, 1)) from None
    return msgspec.structs.replace(settings, models=models), list(dict.fromkeys(names))


def check_name(model: str) -> str:
    if not model.isprintable():
        raise InvalidInput(f"The model name {model!a} is not plain UTF-8 text. Rename the file.")
    return model
