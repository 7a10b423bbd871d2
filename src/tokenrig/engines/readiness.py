"""Finds out from a model's files whether its engine will load it, without the memory of a load.

The libraries are imported late, since each is there only with its extra and takes seconds.
"""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.models.files import ModelFiles
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.locate import locate
from tokenrig.models.purpose import SCORES, check_config

# llama.cpp's numbers for an error in its log, and for pooling that gives a score.
_ERROR, _RANK = 4, 4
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
        from tokenrig.engines.local.transformers import preflight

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
            _check_with_llamacpp(settings, files.gguf)


def _check_safetensors(settings: ModelSettings, folder: Path) -> None:
    check_description(settings, folder)
    for shard in locate(str(folder), "safetensors").weights:
        _check_shard(folder / shard)
    if settings.engine == "transformers":
        from tokenrig.engines.local.transformers import preflight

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


def _check_with_llamacpp(settings: ModelSettings, path: str) -> None:
    """It reads the architecture, the vocabulary and every tensor's shape, and no weights."""
    import llama_cpp

    c: Any = llama_cpp
    errors: list[str] = []

    def keep_error(level: int, text: bytes, _: object) -> None:
        if level == _ERROR:
            errors.append(text.decode(errors="replace").strip().partition(": ")[2])

    callback = c.llama_log_callback(keep_error)
    c.llama_log_set(callback, None)
    c.llama_backend_init()
    params = c.llama_model_default_params()
    params.no_alloc, params.n_gpu_layers, params.load_mode = True, 0, c.LLAMA_LOAD_MODE_NONE
    params.use_extra_bufts = False
    model = c.llama_model_load_from_file(path.encode(errors="surrogateescape"), params)
    try:
        if not model:
            cause = next(filter(None, errors), "it gave no reason").rstrip(".")
            raise CannotRun(
                f"llama.cpp cannot load {path}: {cause}. Use another GGUF version of the model, "
                "or its safetensors."
            )
        if what := _unservable(c, model, path):
            raise CannotRun(
                f"{settings.source} is {what}. Name a causal language model, or an embedding model."
            )
    finally:
        if model:
            c.llama_model_free(model)
        # llama.cpp holds only a pointer to the callback, which is about to be freed.
        c.llama_log_set(c.llama_log_callback(0), None)


def _unservable(c: Any, model: Any, path: str) -> str | None:
    metadata = read_gguf(path).metadata
    pooling = metadata.get(f"{metadata['general.architecture']}.pooling_type")
    if pooling == _RANK or c.llama_model_cls_label(model, 0):
        return SCORES
    if c.llama_model_has_encoder(model) and c.llama_model_has_decoder(model):
        return "an encoder and a decoder"
    return "a diffusion model" if c.llama_model_is_diffusion(model) else None
