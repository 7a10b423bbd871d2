"""Whether a safetensors model writes text or gives vectors, and which steps it may name."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tokenrig.config.settings import Task
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json, read_json_object
from tokenrig.core.validation import shaped
from tokenrig.models.model_kind import SCORES, is_classifier
from tokenrig.models.selection import MODULES, SINGLE_WEIGHTS

_INSTEAD = "Name an embedding model, such as sentence-transformers/all-MiniLM-L6-v2."

_LIBRARY = re.compile(
    r"sentence_transformers\.(?:models|(?:base|sentence_transformer)\.modules)(?:\.\w+)?\.(\w+)"
)
_WITH_WEIGHTS = ("Dense", "LayerNorm", "WeightedLayerPooling")
_KNOWN = ("Transformer", "Pooling", "Normalize", "Dropout", *_WITH_WEIGHTS)
_TRUST = "If you trust the model's code, set trust_remote_code = true."


class _Config(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    auto_map: dict[str, object] | None = None
    is_encoder_decoder: bool | None = None


def choose_task(folder: Path, name: str, wanted: Task | None) -> Task:
    if wanted == "generate":
        return wanted
    kind = _read(folder / "config_sentence_transformers.json").model_type
    if kind == "CrossEncoder":
        raise InvalidInput(f"{name} is {SCORES}. {_INSTEAD}")
    if kind not in (None, "SentenceTransformer"):
        raise InvalidInput(f"{name} is a {kind!r}, which gives no single dense vector. {_INSTEAD}")
    if wanted == "embed" or (folder / MODULES).exists():
        return "embed"

    config = _read(folder / "config.json")
    head = next(iter(config.architectures or ()), "")
    if is_classifier(head):
        raise InvalidInput(f"{name} is {SCORES}. {_INSTEAD}")
    if head.endswith("EncoderModel"):
        return "embed"
    heads = (head, *(config.auto_map or ()))
    if config.is_encoder_decoder or any(h.endswith(("CausalLM", "HeadModel")) for h in heads):
        return "generate"
    headless = head.endswith(("Model", "ForMaskedLM"))
    encodes = headless or config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "embed" if encodes else "generate"


def _read(path: Path) -> _Config:
    return shaped(read_json_object(path), _Config, path) if path.exists() else _Config()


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
