"""Refuses files that are not language models, based on their own metadata.

These rules apply to every engine, and need none of them to be installed.
"""

import re
from collections.abc import Collection
from pathlib import Path

from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.core.textfile import read_json_object
from tokenrig.models.gguf_file import GgufFile
from tokenrig.models.selection import MODULES

# The error code for a model that no other engine could run either.
NO_LANGUAGE_MODEL = "no_language_model"
SCORES = "a cross-encoder (reranker) or classifier, which gives scores and not vectors"

_TOKENIZER = re.compile(r"tokenizer|vocab|tekken|\.(model|tiktoken)$")
_NOT_TEXT = re.compile(
    r"For(CTC|XVector|(Image|Video|Audio)Classification|ObjectDetection|\w*Segmentation"
    r"|DepthEstimation|TextToSpeech)"
)
# Config keys of image and audio models. The last one is used by timm.
_MEDIA_KEYS = frozenset({"image_size", "num_channels", "num_mel_bins", "pretrained_cfg"})
_DRAFT = "a draft model, which only guesses tokens for another"
# By general.type, and then by general.architecture.
_COMPANIONS = {
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "mmproj": "a projector for images or sound",
    "clip": "a projector for images or sound",
    "controlvector": "a control vector",
    "eagle3": _DRAFT,
    "dflash": _DRAFT,
    "gemma4-assistant": _DRAFT,
}


def check_config(name: str, folder: Path, listing: Collection[str]) -> None:
    """Checks a safetensors model, whose weights need not be in `folder` yet."""
    if MODULES in listing:
        return
    config = read_json_object(folder / "config.json")
    heads = config.get("architectures")
    head = str(heads[0]) if isinstance(heads, list) and heads else ""
    has_tokens = "vocab_size" in config or any(map(_TOKENIZER.search, listing))
    has_media = "preprocessor_config.json" in listing or not _MEDIA_KEYS.isdisjoint(config)
    if _NOT_TEXT.search(head) or (has_media and not has_tokens):
        what = "a model that reads no text"
    elif is_classifier(head):
        what = SCORES
    elif config.get("is_encoder_decoder") and not head.endswith("EncoderModel"):
        what = "an encoder and a decoder"
    else:
        return
    raise CannotRun(
        f"{name} is {what}. Name a causal language model, or an embedding model.",
        code=NO_LANGUAGE_MODEL,
    )


def is_classifier(head: str) -> bool:
    return head.endswith(("ForSequenceClassification", "ForRanking"))


def check_gguf(file: GgufFile) -> None:
    """Refuses a companion file, such as an adapter or a draft model. Its name may not show that."""
    kind, architecture = (
        str(file.metadata.get(f"general.{key}")) for key in ("type", "architecture")
    )
    what = _COMPANIONS.get(kind) or _COMPANIONS.get(architecture)
    layers = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    # A head for multi-token prediction has its model's architecture, and only the last layers.
    if file.metadata.get(f"{architecture}.nextn_predict_layers") and "0" not in layers:
        what = what or _DRAFT
    if not file.tensors:
        what = what or "only a vocabulary"
    if what is not None:
        raise InvalidInput(f"{file.path} is {what}. Name the GGUF file of the model itself.")
