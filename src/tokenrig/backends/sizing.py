"""The memory that a model may take, and the sizes of cache and context that follow."""

from collections.abc import Callable
from typing import NamedTuple

import psutil

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.config.machine import available_memory
from tokenrig.config.settings import MAX_SLOTS, ModelSettings
from tokenrig.config.values import shown_size
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.models.gguf_kv_size import CacheShape

MODEST_CACHE = 16384
# With less than this, a system prompt and a few turns don't fit, and replies are cut short.
_USEFUL_CONTEXT = 2048
# One for a shared prompt, one for the last turn.
_FEWEST_SPARE_SEQS = 2

# Scratch space for a forward pass, and the tokenizer.
_MARGIN = 32 * 2**20


class Sizes(NamedTuple):
    context: int
    cache_tokens: int
    max_seqs: int


class Window(NamedTuple):
    """The sliding-window layers. Their cache holds only the last `tokens` of each sequence."""

    tokens: int = 0
    token_bytes: float = 0

    def cache_bytes(self, cache_tokens: int, max_seqs: int, batch_tokens: int) -> float:
        return self.token_bytes * min(cache_tokens, self.tokens * max_seqs + batch_tokens)


def choose_sizes(
    settings: ModelSettings,
    *,
    model_context: int,
    token_bytes: float,
    seq_bytes: int,
    spare_memory: int,
    window: Window | None = None,
    on_gpu: bool = False,
) -> Sizes:
    """Fits the context, the KV cache and the number of sequences to the spare memory.

    `seq_bytes` is what each sequence takes besides its tokens, such as a recurrent state.
    `token_bytes` leaves out the layers of `window`. `on_gpu` says that the spare memory is a GPU's.
    """
    check_context(settings, model_context)
    max_seqs, windowed = _max_seqs(settings, seq_bytes, spare_memory), window or Window()

    def cache_bytes(tokens: int) -> float:
        return tokens * token_bytes + windowed.cache_bytes(tokens, max_seqs, settings.batch_tokens)

    cache = settings.cache_tokens
    if cache is None:
        left = spare_memory - max_seqs * seq_bytes
        least = settings.context or min(model_context, _USEFUL_CONTEXT)
        if settings.context is None and cache_bytes(least) > left:
            needed = cache_bytes(least) + max_seqs * seq_bytes
            raise _too_little(least, needed, spare_memory, bool(seq_bytes), on_gpu)
        # Half of what is left stays free, unless a useful context needs it.
        affordable = (n for n in range(MODEST_CACHE, least, -256) if cache_bytes(n) <= left / 2)
        cache = next(affordable, least)
    context = settings.context or min(model_context, cache)
    if context > cache:
        raise InvalidInput(
            f"A context of {context} doesn't fit a cache of {cache} tokens. "
            "Raise --cache-tokens, or lower --context."
        )
    return Sizes(context, cache, max_seqs)


def fit_gguf_cache(
    shape: CacheShape,
    settings: ModelSettings,
    *,
    value_bytes: float,
    model_context: int,
    spare_memory: int,
    on_gpu: bool,
) -> tuple[Sizes, int]:
    """The sizes for llama.cpp's cache, and the bytes that it then takes."""
    token_bytes = shape.full_values * value_bytes
    window = Window(shape.window, shape.window_values * value_bytes)
    _, tokens, max_seqs = sizes = choose_sizes(
        settings,
        model_context=model_context,
        token_bytes=token_bytes,
        seq_bytes=shape.state_bytes,
        spare_memory=spare_memory,
        window=window,
        on_gpu=on_gpu,
    )
    windowed = window.cache_bytes(tokens, max_seqs, settings.batch_tokens)
    return sizes, int(tokens * token_bytes + windowed + max_seqs * shape.state_bytes)


def gpu_share(settings: ModelSettings, layers: int) -> float:
    """Returns the share of a model that is on the GPU. llama.cpp counts the output as a layer."""
    return min((settings.gpu_layers or layers + 1) / (layers + 1), 1)


def spare_across(share: float, *, gpu_spare: float, host_spare: float) -> int:
    """Each layer's cache lies where the layer does, so the tighter memory bounds the whole."""
    return int(gpu_spare if share == 1 else min(gpu_spare / share, host_spare / (1 - share)))


def describe_shortage(settings: ModelSettings, info: EngineInfo) -> str | None:
    """What to tell whoever starts a model whose context had to shrink."""
    if settings.context or settings.cache_tokens or not (info.context and info.model_context):
        return None
    if info.context >= (usual := min(info.model_context, MODEST_CACHE)):
        return None
    return (
        f"the context is {info.context} tokens instead of {usual}, because "
        f"{_memory(info.on_gpu)} is short. {_remedy(info.on_gpu)}, or set --context yourself."
    )


def check_context(settings: ModelSettings, model_context: int) -> None:
    if settings.context is not None and settings.context > model_context:
        raise InvalidInput(
            f"A context of {settings.context} is more than the model's {model_context} tokens. "
            "Lower --context."
        )


def _max_seqs(settings: ModelSettings, seq_bytes: int, spare_memory: int) -> int:
    """Allows a sequence for each slot, and more in which the prefix cache keeps earlier turns."""
    if not settings.prefix_cache:
        return settings.slots
    spare = max(settings.slots, 8)
    if seq_bytes:
        affordable = spare_memory // 2 // seq_bytes - settings.slots
        spare = max(_FEWEST_SPARE_SEQS, min(spare, affordable))
    return min(MAX_SLOTS, settings.slots + spare)


def _too_little(
    context: int, needed: float, spare: int, by_slot: bool, on_gpu: bool
) -> Unavailable:
    fewer = ", lower --slots" if by_slot else ""
    return Unavailable(
        f"The weights leave {shown_size(max(spare, 0))} of {_memory(on_gpu)}, and a context of "
        f"{context} tokens needs {shown_size(needed)}. {_remedy(on_gpu)}{fewer}, or set a "
        "smaller --context yourself.",
        code="insufficient_memory",
    )


def _memory(on_gpu: bool) -> str:
    return "the GPU's memory" if on_gpu else "memory"


def _remedy(on_gpu: bool) -> str:
    more = "Free some of it" if on_gpu else "Free some memory or raise any memory_limit"
    return f"{more}, use smaller weights"


class MemoryBudget:
    """A worker's view of the memory that it may use, and its way of asking the server for it."""

    def __init__(
        self, limit: int | None = None, ask: Callable[[int, bool], None] | None = None
    ) -> None:
        self._limit = limit
        self._ask = ask
        self._free: int | None = None
        self.count_own()

    def count_own(self) -> None:
        """Measures this process. Call it again after a large import, before reading weights."""
        self._own: int = psutil.Process().memory_info().rss + _MARGIN

    def spare(self, weight_bytes: int) -> int:
        """What the weights leave for a cache, whether or not they have been read by now."""
        free = available_memory() if self._free is None else self._free
        return self.within_limit(free - weight_bytes, weight_bytes)

    def within_limit(self, spare: int, weight_bytes: int) -> int:
        """As much of `spare` as memory_limit allows. It counts a GPU's memory like the host's."""
        return spare if self._limit is None else min(spare, self._limit - self._own - weight_bytes)

    def claim(self, size: float, *, on_gpu: bool) -> None:
        """`size` is that of the weights and the cache together. A refusal ends the worker.

        The first claim comes before any weights are read.
        """
        if self._ask is not None:
            self._ask(int(size) + self._own, on_gpu)
        if self._free is None:
            self._free = available_memory()
