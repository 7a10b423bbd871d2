"""What is known about a model once its files are on disk."""

import msgspec


class ModelFiles(msgspec.Struct, frozen=True):
    # The GGUF file; of a split one, the first part.
    gguf: str
    # For a converted model, the folder with its own tokenizer.json and chat template.
    original: str | None = None
    # Worth telling whoever starts the server.
    notes: tuple[str, ...] = ()
