"""Prepares a model for the openvino engine, by converting safetensors or copying an export."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenrig.config.settings import Weights
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json_object
from tokenrig.core.validation import shaped
from tokenrig.models import cache
from tokenrig.models.conversions import ensure_conversion
from tokenrig.models.convert.architecture import (
    OPENVINO_TYPES,
    Architecture,
    Size,
    read_architecture,
)
from tokenrig.models.files import ModelFiles
from tokenrig.models.locate import locate
from tokenrig.models.progress import Report, on_standard_error
from tokenrig.models.selection import GRAPH, GRAPH_WEIGHTS

# Increase this when the writer's output changes, so that older folders are not reused.
_WRITER = 2


class Export(NamedTuple):
    context: int
    notes: tuple[str, ...] = ()


class _Config(msgspec.Struct):
    # Different architectures use different keys for the context length.
    max_position_embeddings: Size | None = None
    n_positions: Size | None = None
    max_seq_len: Size | None = None
    seq_length: Size | None = None
    original_max_position_embeddings: Size | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


def read_export(folder: Path) -> Export:
    path = folder / "config.json"
    config = shaped(read_json_object(path), _Config, path)
    context = (
        config.max_position_embeddings
        or config.n_positions
        or config.max_seq_len
        or config.seq_length
    )
    if context is None:
        raise InvalidInput(f"{path} lacks max_position_embeddings. Add the model's context there.")
    rope = config.rope_scaling or config.rope_parameters or {}
    # LongRoPE has had three type names, but has always had this key.
    if "long_factor" not in rope:
        return Export(context)
    # The graph picks the frequencies for every sequence in a batch by the batch's highest position.
    steady = (
        config.original_max_position_embeddings
        or shaped(rope, _Config, path).original_max_position_embeddings
        or context
    )
    if steady >= context:
        return Export(context)
    note = (
        f"the context is limited to {steady} tokens, since with LongRoPE a longer request would "
        "change the replies of others. The transformers engine can go beyond"
    )
    return Export(steady, (note,))


def prepare_graph(source: str, weights: Weights | None, report: Report = None) -> ModelFiles:
    located = locate(source, "openvino", report)
    folder, exported = Path(located.folder), GRAPH in located.weights
    if exported and weights is not None:
        raise InvalidInput(
            f"{source} is in OpenVINO's format already, so weights = {weights} can't apply. "
            "Leave it out."
        )
    model = read_export(folder) if exported else read_architecture(folder, OPENVINO_TYPES)
    weights = weights or "q8_0"
    kind = "exported" if exported else weights
    label = f"{Path(source).absolute().name}-{kind}"
    # The context length is stored in the copy, so a reduced context needs its own cache key.
    limit = (model.context,) if exported and model.notes else ()
    key = ("ir", _WRITER, kind, located.stamps, *limit)
    target = cache.entry("converted", label, key, ".openvino")

    def write(scratch: Path) -> None:
        from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
        from tokenrig.models.openvino import writer

        # Finds a broken tokenizer now, not after minutes of converting.
        HuggingFaceVocabulary(folder)
        scratch.mkdir()
        if isinstance(model, Architecture):
            writer.convert(located, model, weights, scratch, report or on_standard_error(source))
        else:
            writer.adopt(folder, model.context, scratch)

    ensure_conversion(target, source, write, report)
    how = "copied from the export" if exported else "converted from safetensors"
    notes = (f"using {kind} weights, {how} ({target})", *model.notes)
    size = (target / GRAPH_WEIGHTS).stat().st_size
    return ModelFiles(None, located.folder, notes, size, str(target))
