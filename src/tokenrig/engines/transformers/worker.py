"""A worker that runs its model with PyTorch."""

from pathlib import Path
from typing import NoReturn

import msgspec
import torch

from tokenrig.backends.backend import Backend, Slice
from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.sizing import MemoryBudget, choose_sizes
from tokenrig.backends.transformers.attention import Unbatchable
from tokenrig.backends.transformers.batching_check import BatchingCheck
from tokenrig.backends.transformers.checkpoint import (
    Checkpoint,
    blamed,
    model_context,
    steady_context,
)
from tokenrig.backends.transformers.device import (
    choose_device,
    choose_dtype,
    lacks_arithmetic,
    set_up,
    widen,
)
from tokenrig.backends.transformers.model_kind import choose_task
from tokenrig.backends.transformers.network import Network
from tokenrig.backends.transformers.packed import PackedBackend
from tokenrig.backends.transformers.single import SingleBackend
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.local.worker import Embedder, Generator, serve
from tokenrig.inference.messages import Load
from tokenrig.process.channel import Channel

# The sequences to keep for a model that can't be batched: the running request, a checkpoint in its
# prompt, and the previous turn.
_UNBATCHED_SEQS = 3
# Roughly, for each token of a pass and each of the model's dimensions; and for each logit.
_ACTIVATION_BYTES, _LOGIT_BYTES = 96, 10


def load_generator(load: Load, budget: MemoryBudget) -> Generator:
    settings = load.settings
    assert load.files.original is not None
    set_up(load.threads)
    device, dtype = choose_device(settings), choose_dtype(settings)
    checkpoint = Checkpoint(Path(load.files.original), trust_code=settings.trust_remote_code)
    vocabulary = checkpoint.vocabulary()
    weight_bytes = checkpoint.weight_bytes(dtype)
    budget.claim(weight_bytes, on_gpu=device.type != "cpu")
    # Asked now, while the weights are not yet part of what is in use.
    spare = budget.spare(weight_bytes)
    model = checkpoint.model(dtype)
    with blamed(
        f"run this model on {device}", "Try other weights, a smaller cache or another device."
    ):
        if device.type == "cuda":
            torch.cuda.set_device(device)
            spare = torch.cuda.mem_get_info(device)[0] - weight_bytes
        model.to(device)
        if device.type == "cpu" and lacks_arithmetic(model.dtype):
            widen(model)
        fitting = _Fitting(Network(model), settings, budget, weight_bytes, spare)
        backend, slots = fitting.backend()
    ends = model.generation_config.eos_token_id
    vocabulary.end_ids |= frozenset([ends] if isinstance(ends, int) else ends or ())
    info = EngineInfo(
        "transformers",
        "generate",
        backend.context,
        slots,
        weight_bytes,
        device.type != "cpu",
        backend.capacity,
        model_context=fitting.model_context,
    )
    precision = f"{str(model.dtype).removeprefix('torch.')} weights on {device}"
    return Generator(backend, vocabulary, info, (precision, *checkpoint.notes, *fitting.notes))


class _Fitting:
    def __init__(
        self,
        network: Network,
        settings: ModelSettings,
        budget: MemoryBudget,
        weights: int,
        spare: int,
    ) -> None:
        self._network, self._settings, self._budget = network, settings, budget
        self._weight_bytes, self._spare = weights, spare
        self._row_tokens = max(settings.batch_tokens, settings.slots + 1)
        self._longest = model_context(network.config)
        self._steady = steady_context(network.config, self._row_tokens)
        # The context that the chosen backend would allow if memory were no limit.
        self.model_context = self._longest
        self._trial = BatchingCheck(network)
        self.notes: list[str] = []

    def backend(self) -> tuple[Backend, int]:
        """Returns the backend and its number of slots."""
        try:
            return self._packed(), self._settings.slots
        except Unbatchable as reason:
            self.notes.append(f"runs one request at a time: {reason}")
        return self._single(), 1

    def _packed(self) -> PackedBackend:
        wanted = self._settings.context or 1
        if self._steady < wanted <= self._longest:
            raise Unbatchable(f"past {self._steady} tokens, a request would change its neighbours")
        token_bytes = self._trial.batch().token_bytes
        sizes = choose_sizes(
            self._settings,
            model_context=self._longest,
            token_bytes=token_bytes,
            seq_bytes=0,
            spare_memory=self._spare,
            on_gpu=self._network.on_gpu,
        )
        if sizes.context > self._steady:
            sizes = sizes._replace(context=self._steady)
            self.notes.append(
                f"context is {self._steady} so that requests can be batched. "
                "With a larger --context they run one at a time"
            )
        self._claim(sizes.cache_tokens * token_bytes, self._settings.slots)
        backend = PackedBackend(self._network, sizes)
        # The first pass allocates the pool. If that fails, it is the load that should.
        backend.forward([Slice(0, 0, [0], wants_logits=False)])
        backend.truncate(0, 0)
        self.model_context = min(self._longest, self._steady)
        return backend

    def _single(self) -> SingleBackend:
        self._trial.check_single()
        settings = msgspec.structs.replace(self._settings, slots=1)
        token_bytes, seq_bytes = self._trial.footprint
        max_seqs = _UNBATCHED_SEQS if settings.prefix_cache else 1
        # These sequences share no memory, even where they hold the same tokens.
        sizes = choose_sizes(
            settings,
            model_context=self._longest,
            token_bytes=max_seqs * token_bytes,
            seq_bytes=0,
            spare_memory=self._spare - max_seqs * seq_bytes,
            on_gpu=self._network.on_gpu,
        )
        # Past the steady context, where a prompt is cut matters.
        cuts_matter = sizes.context > steady_context(self._network.config, 0)
        resumes = not cuts_matter and self._trial.resumes()
        if not resumes:
            max_seqs = 1
            self.notes.append("each prompt is computed whole, with no prefix cache")
        capacity = min(sizes.cache_tokens, max_seqs * sizes.context)
        self._claim(max_seqs * (sizes.context * token_bytes + seq_bytes), 1)
        sizes = sizes._replace(cache_tokens=capacity, max_seqs=max_seqs)
        return SingleBackend(self._network, sizes, resumes=resumes)

    def _claim(self, cache_bytes: float, slots: int) -> None:
        network = self._network
        scratch = self._row_tokens * getattr(network.config, "hidden_size", 0) * _ACTIVATION_BYTES
        scratch += slots * network.vocabulary_size * _LOGIT_BYTES
        self._budget.claim(self._weight_bytes + cache_bytes + scratch, on_gpu=network.on_gpu)


def run(channel: Channel) -> None:
    """Entry point."""
    # A model's files have many ways to point the libraries at a pickle. All of them end here.
    torch.load = _refuse_pickle
    serve(channel, _load)


def _load(load: Load, budget: MemoryBudget) -> Generator | Embedder:
    settings, folder = load.settings, load.files.original
    assert folder is not None
    if choose_task(Path(folder), settings.source, settings.task) == "generate":
        return load_generator(load, budget)
    from tokenrig.engines.transformers.embedder import load_embedder

    return load_embedder(load, budget)


def _refuse_pickle(f: object, *_: object, **__: object) -> NoReturn:
    raise InvalidInput(
        f"{f} is pickled, which can run code and is never loaded. "
        "Use a safetensors version of the model."
    )
