"""The models that were pulled or imported: a file that the command line and all servers share."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenrig.config.engine_specs import HostedEngineName
from tokenrig.config.file import checked
from tokenrig.config.machine import home_folder
from tokenrig.config.settings import ModelSettings, ToolFormat, Weights
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.textfile import json_text, read_json_object

_FORMAT = 1
_LOCK_TIMEOUT_S = 10


class AddedModel(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A pulled or imported model. It has no setting that runs a program or names a host."""

    origin: Literal["pulled", "imported"]
    source: Annotated[str, Meta(min_length=1)]
    engine: HostedEngineName = "auto"
    weights: Weights | None = None
    tool_format: ToolFormat = "auto"

    def __post_init__(self) -> None:
        self.settings()

    def settings(self) -> ModelSettings:
        return ModelSettings(
            self.source, self.engine, weights=self.weights, tool_format=self.tool_format
        )


class AddedFile:
    def __init__(self, home: Path) -> None:
        self.path = home / "models.json"

    def stamp(self) -> object:
        """Differs after any change, and is cheap enough to take for every request."""
        try:
            found = self.path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_ctime_ns

    def read(self) -> dict[str, AddedModel]:
        if not os.path.lexists(self.path):
            return {}
        try:
            return self._models(read_json_object(self.path))
        except InvalidInput as error:
            # A damaged file is the server's failure, not the fault of the request.
            raise TokenrigError(error.message) from None

    @contextlib.contextmanager
    def editing(self) -> Iterator[dict[str, AddedModel]]:
        """Locks out other writers. Readers need no lock, since the file is replaced whole."""
        from filelock import FileLock, Timeout

        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_TIMEOUT_S):
                before = self.read()
                models = dict(before)
                yield models
                if models != before:
                    self._write(models)
        except Timeout:
            raise TokenrigError(f"Another process keeps {self.path} locked. Try again.") from None
        except OSError as error:
            raise TokenrigError(
                f"Cannot write {self.path}: {error.strerror}. Free some space, or set "
                "TOKENRIG_HOME to a folder that you may write to."
            ) from None

    def _models(self, document: dict[str, object]) -> dict[str, AddedModel]:
        version, models = document.get("format"), document.get("models")
        if isinstance(version, int) and version > _FORMAT:
            raise InvalidInput(
                f"{self.path} was written by a newer tokenrig (format {version}). Upgrade, or set "
                "TOKENRIG_HOME to another folder."
            )
        try:
            if version != _FORMAT or not isinstance(models, dict) or len(document) != 2:
                raise InvalidInput(f'it must hold "format": {_FORMAT} and "models", and no more.')
            return {
                check_name(name): checked(entry, AddedModel, f"models.{name}.")
                for name, entry in models.items()
            }
        except InvalidInput as error:
            raise InvalidInput(
                f"{self.path}: {error.message} Mend it, or delete it and add the models again."
            ) from None

    def _write(self, models: dict[str, AddedModel]) -> None:
        text = json_text({"format": _FORMAT, "models": models})
        target = self.path.resolve()
        draft = target.with_suffix(".partial")
        try:
            with draft.open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def added_models() -> dict[str, ModelSettings]:
    """By name. Callers let a configured model of the same name or alias win."""
    return {name: model.settings() for name, model in AddedFile(home_folder()).read().items()}


def check_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= 1024):
        raise InvalidInput(
            f"{name[:80]!a} can't name a model. Use 1 to 1,024 printable characters.", param="model"
        )
    if name == "pull" or name.startswith("status/"):
        raise InvalidInput(
            f"/v1/models/{name} is another route. Choose another name.", param="model"
        )
    return name
