"""A worker that runs its model with llama.cpp."""

from pathlib import Path

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.llamacpp.backend import (
    LlamaBackend,
    LlamaModel,
    LlamaVocabulary,
    has_amx,
    has_gpu,
)
from tokenrig.backends.llamacpp.encoder import LlamaEncoder, is_for_embedding
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.engines.local.worker import Embedder, Generator, serve
from tokenrig.inference.messages import Load
from tokenrig.models.gguf_vocabulary import is_wordpiece
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.vocabulary import Vocabulary
from tokenrig.process.channel import Channel

_AMX_NOTE = (
    "weights are not repacked, because this build of llama.cpp would then use AMX, which can "
    "crash. For more speed, compile it with CFLAGS=-mno-amx-int8 CXXFLAGS=-mno-amx-int8."
)


def run(channel: Channel) -> None:
    """Entry point."""
    serve(channel, _load)


def _load(load: Load, budget: MemoryBudget) -> Generator | Embedder:
    settings, files = load.settings, load.files
    assert files.gguf is not None
    vocabulary: Vocabulary | None = None
    if files.original is not None:
        vocabulary = HuggingFaceVocabulary(Path(files.original))
        budget.count_own()
    budget.claim(files.weight_bytes, on_gpu=settings.gpu_layers != 0 and has_gpu())
    model = LlamaModel(files.gguf, settings, with_vocabulary=vocabulary is None)
    if vocabulary is None and is_wordpiece(model.file):
        vocabulary = HuggingFaceVocabulary.from_gguf(model.file)
    elif vocabulary is None:
        vocabulary = LlamaVocabulary(model)
    if settings.task == "embed" or (settings.task is None and is_for_embedding(model)):
        encoder = LlamaEncoder(model, vocabulary, settings, load.threads, budget)
        info = EngineInfo(
            *("llamacpp", "embed", encoder.context, settings.slots, files.weight_bytes),
            on_gpu=model.on_gpu,
            model_context=encoder.model_context,
        )
        return Embedder(encoder, info, encoder.notes)
    backend = LlamaBackend(model, settings, load.threads, budget)
    info = EngineInfo(
        "llamacpp",
        "generate",
        backend.context,
        settings.slots,
        files.weight_bytes,
        model.on_gpu,
        backend.capacity,
        model_context=model.trained_context,
    )
    return Generator(backend, vocabulary, info, (_AMX_NOTE,) if has_amx() else ())
