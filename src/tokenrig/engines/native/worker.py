"""A worker that runs its model on tokenrig's own kernels."""

from pathlib import Path

from tokenrig.backends.backend import step_limits
from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.native.abi import PAGE, Kernels, Library
from tokenrig.backends.native.architectures import graph_of
from tokenrig.backends.native.backend import SPARE_PAGES, NativeBackend, map_weights, memory_needed
from tokenrig.backends.native.packing import WEIGHTS, layout_of
from tokenrig.backends.native.program import Limits
from tokenrig.backends.sizing import MemoryBudget, choose_sizes
from tokenrig.engines.local.worker import Generator, serve
from tokenrig.inference.messages import Load
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.process.channel import Channel


def run(channel: Channel) -> None:
    """Entry point."""
    serve(channel, _load)


def _load(load: Load, budget: MemoryBudget) -> Generator:
    settings, files = load.settings, load.files
    assert files.packed is not None
    assert files.kernels is not None
    vocabulary = HuggingFaceVocabulary(Path(files.original or files.packed))
    budget.count_own()
    backend = load_backend(load, budget, Library(files.kernels))
    info = EngineInfo(
        "native",
        "generate",
        backend.context,
        settings.slots,
        files.weight_bytes,
        cache_tokens=backend.capacity,
        model_context=backend.model_context,
    )
    return Generator(backend, vocabulary, info)


def load_backend(load: Load, budget: MemoryBudget, kernels: Kernels) -> NativeBackend:
    settings, files = load.settings, load.files
    assert files.gguf is not None
    assert files.packed is not None
    file = read_gguf(files.gguf)
    graph, layout = graph_of(file), layout_of(file.tensors)
    budget.claim(layout.size, on_gpu=False)
    token_bytes = 2 * graph.cache_values
    context, capacity, max_seqs = choose_sizes(
        settings,
        model_context=graph.context,
        token_bytes=token_bytes,
        seq_bytes=SPARE_PAGES * PAGE * token_bytes,
        spare_memory=budget.spare(layout.size),
    )
    limits = Limits(*step_limits(settings, max_seqs), context, load.threads)
    needed = memory_needed(graph, limits, capacity=capacity, max_seqs=max_seqs)
    budget.claim(layout.size + needed, on_gpu=False)
    weights = map_weights(Path(files.packed, WEIGHTS), layout)
    return NativeBackend(
        graph, kernels, weights, layout, limits, capacity=capacity, max_seqs=max_seqs
    )
