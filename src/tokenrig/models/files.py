"""What is known about a model once its files are on disk."""

import msgspec


class ModelFiles(msgspec.Struct, frozen=True):
    # The GGUF file; of a split one, the first part. None for safetensors that stay as they are.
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
