"""Checks the steps that modules.json names, before sentence-transformers imports any of them."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
import transformers

from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json, read_json_object
from tokenrig.core.validation import shaped
from tokenrig.models.selection import MODULES, SINGLE_WEIGHTS

_LIBRARY = re.compile(
    r"sentence_transformers\.(?:models|(?:base|sentence_transformer)\.modules)(?:\.\w+)?\.(\w+)"
)
_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling")
_KNOWN = ("Transformer", "Pooling", "Normalize", "Dropout", *_WITH_WEIGHTS)
_TRUST = "If you trust the model's code, set trust_remote_code = true."


class _Step(msgspec.Struct):
    name: str
    path: str
    type: str


_Steps: Any = Annotated[list[_Step], msgspec.Meta(min_length=1)]


def check_steps(folder: Path, *, trusted: bool) -> None:
    if (folder / "adapter_config.json").exists():
        raise InvalidInput(f"{folder} holds an adapter. Merge it into its model, and serve that.")
    config = read_json_object(folder / "config.json")
    known = str(config.get("model_type")) in transformers.CONFIG_MAPPING
    if config.get("auto_map") and not known and not trusted:
        raise InvalidInput(f"{folder} can run only with code of its own. {_TRUST}")
    path = folder / MODULES
    if not path.exists():
        return
    steps: list[_Step] = shaped(read_json(path), _Steps, path)
    for step in steps:
        place = PurePosixPath(step.path)
        if place.is_absolute() or ".." in place.parts or "\0" in step.path:
            raise InvalidInput(f"{path} points outside the model, to {step.path!r}. Mend it.")
        if step.type.startswith("sentence_transformers."):
            _check_own_step(step, folder / place, path, trusted)
        elif not trusted:
            raise InvalidInput(f"{path} names the class {step.type!r}, which is code. {_TRUST}")


def _check_own_step(step: _Step, folder: Path, listing: Path, trusted: bool) -> None:
    named = _LIBRARY.fullmatch(step.type)
    if named is None or named[1] not in _KNOWN:
        raise InvalidInput(
            f"{listing} names the step {step.type!r}, which can't be served. "
            f"Use a model that is made of {', '.join(_KNOWN)}."
        )
    if named[1] in _WITH_WEIGHTS and not (folder / SINGLE_WEIGHTS).is_file():
        raise InvalidInput(
            f"{folder} has no {SINGLE_WEIGHTS}, and pickled weights are never loaded. "
            "Save the model again with sentence-transformers, which writes one."
        )
    if named[1] == "Dense" and not trusted:
        # The library would put Tanh in its place, and give other vectors.
        activation = read_json_object(folder / "config.json").get("activation_function")
        if activation is not None and not str(activation).startswith("torch.nn."):
            raise InvalidInput(f"{folder} names the function {activation!r}. {_TRUST}")
