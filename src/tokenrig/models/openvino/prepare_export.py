"""What the config.json of an export says about its context."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json_object
from tokenrig.core.validation import shaped
from tokenrig.models.convert.architecture import Size


class Export(NamedTuple):
    context: int
    notes: tuple[str, ...] = ()


class _Config(msgspec.Struct):
    # Architectures name their context in these ways.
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
    # LongRoPE has had three names, and always this key.
    if "long_factor" not in rope:
        return Export(context)
    # Its graph picks frequencies by the highest position in the batch, for all who are in it.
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
