"""Finds out whether a model would load, without reading its weights.

This runs in the process that prepares files. That process has the user's keys, so a model's own
code never runs in it, even if it is trusted.
"""

from pathlib import Path

import transformers

from tokenrig.backends.transformers import device
from tokenrig.backends.transformers.checkpoint import (
    WITHOUT_VALUES,
    Checkpoint,
    blamed,
    check_known,
)
from tokenrig.backends.transformers.model_kind import check_steps, choose_task
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun

_OWN_FILES = {"trust_remote_code": False, "local_files_only": True}


def check_description(settings: ModelSettings, folder: Path) -> None:
    """Reads only the files beside the weights."""
    device.quieten()
    device.choose_dtype(settings)
    embeds = choose_task(folder, settings.source, settings.task) == "embed"
    if embeds:
        check_steps(folder, trusted=settings.trust_remote_code)
    if settings.trust_remote_code:
        return
    if embeds:
        _check_encoder(folder, settings.source)
    else:
        Checkpoint(folder, trust_code=False).vocabulary()


def check_weights(settings: ModelSettings, folder: Path) -> None:
    """Matches the names and shapes in the files with the model's, and keeps no values."""
    if settings.trust_remote_code:
        return
    if choose_task(folder, settings.source, settings.task) == "embed":
        _check_encoder_weights(folder, settings.source)
    else:
        Checkpoint(folder, trust_code=False).check_weights()


def _check_encoder(folder: Path, name: str) -> None:
    check_known(folder, trust_code=False)
    with blamed(f"read {name}", "Check its files, or use a GGUF version of it."):
        config = transformers.AutoConfig.from_pretrained(folder, **_OWN_FILES)
        kinds = transformers.MODEL_MAPPING.get(type(config), None)
        reads = getattr(kinds, "input_modalities", "text")
        has_processor = any(folder.glob("*processor_config.json"))
        if has_processor and reads not in ("text", ("text",), ["text"]):
            raise CannotRun(f"{name} reads more than text. Use a model for text.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_OWN_FILES)
    # With no files to read, transformers makes one that holds only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise CannotRun(f"{name} has no tokenizer. Add its tokenizer.json.")


def _check_encoder_weights(folder: Path, name: str) -> None:
    with blamed(f"load {name}", "Check its files, or use a GGUF version of it."):
        _, report = transformers.AutoModel.from_pretrained(
            folder,
            use_safetensors=True,
            output_loading_info=True,
            # Overrides config.json, where it can name code to fetch.
            attn_implementation=None,
            **_OWN_FILES | WITHOUT_VALUES,
        )
    # sentence-transformers uses neither BERT's pooler nor T5's decoder.
    unused = ("pooler.", "decoder.")
    if gaps := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise CannotRun(f"{name} has no weights for {gaps[0]}. Fetch the model again.")
