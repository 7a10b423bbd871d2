"""Whether a safetensors model writes text or gives vectors, by its files."""

from pathlib import Path

import msgspec
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tokenrig.config.settings import Task
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json_object
from tokenrig.core.validation import shaped
from tokenrig.models.model_kind import SCORES, is_classifier
from tokenrig.models.selection import MODULES

_INSTEAD = "Name an embedding model, such as sentence-transformers/all-MiniLM-L6-v2."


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
