"""What is known about a model once its files are on disk."""

import msgspec


class ModelFiles(msgspec.Struct, frozen=True):
    # The GGUF file, or the first part of a split one. None for safetensors that are not converted
    # to GGUF.
    gguf: str | None
    # The folder of a safetensors model, with its own tokenizer and chat template.
    original: str | None = None
    # Lines to log when the model is loaded.
    notes: tuple[str, ...] = ()
    # The size of the weights on disk.
    weight_bytes: int = 0
    # The folder with the model in OpenVINO's format.
    graph: str | None = None
    # For the native engine: the folder with the packed weights, and the compiled kernels.
    packed: str | None = None
    kernels: str | None = None
