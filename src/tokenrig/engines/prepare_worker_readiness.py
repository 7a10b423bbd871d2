"""Finds out from a model's files whether its engine will load it, without the memory of a load.

The libraries are imported late, since each is there only with its extra and takes seconds.
"""

import contextlib
from pathlib import Path

import msgspec

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.models.files import ModelFiles
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.locate import locate
from tokenrig.models.model_kind import check_config

# The limit that the safetensors format sets.
_LONGEST_HEADER = 100_000_000


class _Stored(msgspec.Struct):
    """An entry in the header of a safetensors file. That of the metadata has no offsets."""

    data_offsets: tuple[int, int] = (0, 0)


def check_description(settings: ModelSettings, folder: Path) -> None:
    """Of a safetensors model that runs as it is. Its weights need not be in `folder` yet."""
    if settings.task is None:
        check_config(settings.source, folder, [file.name for file in folder.iterdir()])
    if settings.engine == "transformers":
        from tokenrig.backends.transformers import preflight

        preflight.check_description(settings, folder)


def check_files(settings: ModelSettings, files: ModelFiles) -> None:
    """What we convert or pack was checked as it was made. This checks all else."""
    if files.packed is not None or files.graph is not None:
        return
    if files.gguf is None:
        assert files.original is not None
        _check_safetensors(settings, Path(files.original))
    elif files.original is None:
        read_gguf(files.gguf)
        if settings.engine == "llamacpp":
            from tokenrig.backends.llamacpp.backend import check_without_weights

            check_without_weights(files.gguf, settings)


def _check_safetensors(settings: ModelSettings, folder: Path) -> None:
    check_description(settings, folder)
    for shard in locate(str(folder), "safetensors").weights:
        _check_shard(folder / shard)
    if settings.engine == "transformers":
        from tokenrig.backends.transformers import preflight

        preflight.check_weights(settings, folder)


def _check_shard(path: Path) -> None:
    """A download or a copy that was cut short is the usual damage, and the header shows it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= min(size, _LONGEST_HEADER) else b""
    with contextlib.suppress(ValueError, RecursionError):
        tensors = msgspec.json.decode(header, type=dict[str, _Stored | None]).values()
        if 8 + length + max(tensor.data_offsets[1] for tensor in tensors if tensor) <= size:
            return
    raise InvalidInput(
        f"{path} is cut short, or is not safetensors. Fetch it again, in a clone with "
        "`git lfs pull`."
    )
