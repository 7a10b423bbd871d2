"""The backend over llama.cpp's C API.

That API changes between releases, so only this file and `encoder.py` use it.
"""

import contextlib
import ctypes
import sys
import unicodedata
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from tokenrig.backends.backend import GPU_COST, CacheFull, Cost, Logits, Slice, step_limits
from tokenrig.backends.sizing import MemoryBudget, Sizes, fit_gguf_cache, gpu_share, spare_across
from tokenrig.config.machine import available_memory
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, InvalidInput, Unavailable
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.gguf_kv_size import cache_shape
from tokenrig.models.gguf_vocabulary import normalizes_to_nfc
from tokenrig.models.model_kind import SCORES
from tokenrig.models.selection import gguf_parts
from tokenrig.models.vocabulary import AddedToken

_MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

# The bindings' annotations describe ctypes values loosely, and differ from what they accept.
c: Any = llama_cpp

# ggml's number for each type, and its bytes a value.
CACHE_TYPES = {
    "f32": (0, 4.0),
    "f16": (1, 2.0),
    "bf16": (30, 2.0),
    "q8_0": (8, 34 / 32),
    "q4_0": (2, 18 / 32),
}
# ggml's numbers for a GPU with memory of its own, and for one that shares the host's.
_GPU, _INTEGRATED_GPU = 1, 2
# llama.cpp's number for the pooling that gives a score.
_RANK_POOLING = 4
# Measured on Q8_0 with AVX2, where a second token doubles the time of a pass.
_CPU_COST = Cost(3.6, 2.9)
_errors: deque[str] = deque(maxlen=4)


def is_worth_copying(gguf: Path) -> bool:
    """Whether to read the weights into memory instead of mapping their file.

    A mapped file gets no huge pages. But the system can drop its pages, and not those of a copy.
    """
    try:
        offered = "[never]" not in _MODES.read_text()
        size = sum(gguf.with_name(name).stat().st_size for name in gguf_parts(gguf.name))
    except OSError:
        return False
    return offered and size < available_memory() / 3


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """Turns huge pages off while the KV cache is allocated.

    A worker's environment makes glibc ask for them. The cache gains no speed from them, and can be
    slower to clear in them.
    """
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    if prctl is None or prctl(_PR_GET_THP_DISABLE, *_arguments(0)) != 0:
        yield
        return
    prctl(_PR_SET_THP_DISABLE, *_arguments(1))
    try:
        yield
    finally:
        prctl(_PR_SET_THP_DISABLE, *_arguments(0))


def _arguments(first: int) -> list[ctypes.c_ulong]:
    return [ctypes.c_ulong(value) for value in (first, 0, 0, 0)]


def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == 4:
        _errors.append(text.decode(errors="replace").strip().partition(": ")[2])


# Kept here, since llama.cpp holds only a pointer to it.
_log_callback = c.llama_log_callback(_keep_errors)


def _cause() -> str:
    """The first error is the cause; later ones say only that something failed."""
    return next(filter(None, _errors), "llama.cpp gave no reason").rstrip(".")


def has_gpu() -> bool:
    c.llama_log_set(_log_callback, None)
    c.llama_backend_init()
    return bool(c.llama_supports_gpu_offload())


def free_device_memory(kind: int) -> int:
    """Sums over ggml's devices of this type, since a model's layers are divided between them."""
    ggml, total = c.llama_cpp._lib, 0
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if ggml.ggml_backend_dev_type(device) == kind:
            free, size = ctypes.c_size_t(), ctypes.c_size_t()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(size))
            total += free.value
    return total


def has_amx() -> bool:
    return b"AMX_INT8 = 1" in c.llama_print_system_info()


class LlamaModel:
    def __init__(
        self,
        path: str,
        settings: ModelSettings,
        *,
        with_vocabulary: bool,
        with_weights: bool = True,
    ) -> None:
        gpu = has_gpu()
        _errors.clear()
        if settings.gpu_layers and not gpu:
            raise InvalidInput(
                "gpu_layers is set, but this llama.cpp build sees no GPU. Remove the setting, or "
                'reinstall llama-cpp-python with CMAKE_ARGS="-DGGML_CUDA=on".'
            )
        self.on_gpu: bool = gpu and settings.gpu_layers != 0
        params = c.llama_model_default_params()
        params.n_gpu_layers = -1 if settings.gpu_layers is None else settings.gpu_layers
        # Compiled by GCC 12, the AMX kernels die of an illegal instruction at their first batch.
        # They only run on repacked weights, and llama.cpp has no narrower switch than this one.
        params.use_extra_bufts = not has_amx()
        copies = not self.on_gpu and is_worth_copying(Path(path))
        if settings.mmap is False or (settings.mmap is None and copies):
            params.load_mode = c.LLAMA_LOAD_MODE_MLOCK if settings.mlock else c.LLAMA_LOAD_MODE_NONE
        elif settings.mlock:
            params.load_mode = c.LLAMA_LOAD_MODE_MMAP_MLOCK
        if not with_weights:
            params.no_alloc, params.use_extra_bufts = True, False
            params.n_gpu_layers, params.load_mode = 0, c.LLAMA_LOAD_MODE_NONE
        # The array ends at its first empty key.
        overrides = (c.llama_model_kv_override * 2)()
        if not with_vocabulary:
            overrides[0].tag = c.LLAMA_KV_OVERRIDE_TYPE_STR
            overrides[0].key = b"tokenizer.ggml.model"
            overrides[0].value.val_str = b"none"
            params.kv_overrides = overrides
        self.handle = c.llama_model_load_from_file(path.encode(errors="surrogateescape"), params)
        if not self.handle:
            raise CannotRun(
                f"llama.cpp cannot load {path}: {_cause()}. "
                "Fetch the file again, or use another GGUF version of the model."
            )
        self.vocab = c.llama_model_get_vocab(self.handle)
        self.trained_context: int = c.llama_model_n_ctx_train(self.handle)
        self.weight_bytes: int = c.llama_model_size(self.handle)
        self.file = read_gguf(path)

    def setting(self, key: str) -> str | None:
        return self._metadata(f"{self._metadata('general.architecture')}.{key}")

    def check_purpose(self, source: str) -> None:
        """Refuses a model that neither writes text nor gives vectors."""
        handle = self.handle
        if self.setting("pooling_type") == str(_RANK_POOLING) or c.llama_model_cls_label(handle, 0):
            what = SCORES
        elif c.llama_model_has_encoder(handle) and c.llama_model_has_decoder(handle):
            what = "an encoder and a decoder"
        elif c.llama_model_is_diffusion(handle):
            what = "a diffusion model"
        else:
            return
        raise CannotRun(f"{source} is {what}. Name a causal language model, or an embedding model.")

    def fit_cache(self, settings: ModelSettings, budget: MemoryBudget) -> tuple[Sizes, int]:
        """The sizes that memory allows, and the bytes that a cache of those sizes takes."""
        spare = budget.spare(self.weight_bytes)
        if self.on_gpu:
            share = gpu_share(settings, c.llama_model_n_layer(self.handle))
            # The GPU has its part of the weights by now. An integrated one is used only alone.
            free = free_device_memory(_GPU) or free_device_memory(_INTEGRATED_GPU)
            host = budget.spare(int(self.weight_bytes * (1 - share)))
            across = spare_across(share, gpu_spare=free, host_spare=host)
            spare = budget.within_limit(across, self.weight_bytes)
        return fit_gguf_cache(
            cache_shape(self.file),
            settings,
            value_bytes=CACHE_TYPES[settings.cache_type][1],
            model_context=self.trained_context,
            spare_memory=spare,
            on_gpu=self.on_gpu,
        )

    def close(self) -> None:
        c.llama_model_free(self.handle)

    def _metadata(self, key: str) -> str | None:
        value = ctypes.create_string_buffer(256)
        found = c.llama_model_meta_val_str(self.handle, key.encode(), value, len(value)) >= 0
        return value.value.decode(errors="replace") if found else None


def check_loadable(settings: ModelSettings, path: Path) -> None:
    """Has llama.cpp read the architecture, the vocabulary and the shapes, but not the weights."""
    model = LlamaModel(str(path), settings, with_vocabulary=True, with_weights=False)
    with contextlib.closing(model):
        model.check_purpose(settings.source)


class LlamaContext:
    """What runs a model: its cache, if it has one, and a batch to fill."""

    def __init__(
        self, model: LlamaModel, settings: ModelSettings, threads: int, **parameters: int
    ) -> None:
        params = c.llama_context_default_params()
        for name, value in parameters.items():
            setattr(params, name, value)
        params.n_ubatch = params.n_batch
        params.n_threads = params.n_threads_batch = threads
        params.type_k = params.type_v = CACHE_TYPES[settings.cache_type][0]
        if settings.flash_attention is not None:
            params.flash_attn_type = int(settings.flash_attention)
        # One pool for all sequences: a prefix is shared without copying, and no sequence has a
        # quota.
        params.kv_unified = True
        params.no_perf = True
        with small_pages():
            self.handle = c.llama_init_from_model(model.handle, params)
        if not self.handle:
            size = "--context" if params.embeddings else "--cache-tokens"
            raise Unavailable(
                f"llama.cpp cannot set up a cache of {params.n_ctx} tokens: {_cause()}. "
                f"Lower {size} or --slots, or check cache_type and flash_attention."
            )
        self.memory = c.llama_get_memory(self.handle)
        self.batch = c.llama_batch_ext_init(self.handle)
        self._position = ctypes.c_int32()

    def add(self, seq_id: int, start: int, tokens: Sequence[int]) -> int:
        """Gives the last token's index in the batch."""
        batch, position = self.batch, self._position
        add, place = c.llama_batch_ext_add_token, c.llama_batch_ext_set_pos
        for position.value, token in enumerate(tokens, start):
            index: int = add(batch, seq_id, token)
            if index < 0:
                raise Unavailable(f"llama.cpp refused token {token} (status {index}).")
            place(batch, index, position)
        return index

    def process(self, how: int) -> None:
        _errors.clear()
        status = c.llama_process(self.handle, how, self.batch)
        if status == 1:
            # A sliding window has a smaller pool of its own, which shared cells can fill.
            raise CacheFull
        if status != 0:
            raise Unavailable(f"llama.cpp failed to run the model: {_cause()}.")

    def use_threads(self, count: int) -> None:
        c.llama_set_n_threads(self.handle, count, count)

    def close(self) -> None:
        c.llama_batch_ext_free(self.batch)
        c.llama_free(self.handle)


class LlamaBackend:
    def __init__(
        self,
        model: LlamaModel,
        settings: ModelSettings,
        threads: int,
        budget: MemoryBudget | None = None,
    ) -> None:
        refusal = InvalidInput(
            f"{settings.source} doesn't generate left to right. Use a causal model."
        )
        if (
            c.llama_model_has_encoder(model.handle)
            or c.llama_model_is_diffusion(model.handle)
            or model.setting("attention.causal") == "false"
        ):
            raise refusal
        budget = budget or MemoryBudget()
        (self.context, self.capacity, self.max_seqs), cache_bytes = model.fit_cache(
            settings, budget
        )
        budget.claim(model.weight_bytes + cache_bytes, on_gpu=model.on_gpu)
        self.vocabulary_size: int = c.llama_vocab_n_tokens(model.vocab)
        self._window: int = c.llama_model_n_swa(model.handle)
        # Attention reads only a sequence's own cells if the batch has equally many tokens of each.
        # Otherwise every token meets all the batch's cells, which a CPU pays for in full.
        self.mixes = model.on_gpu
        self.cost = GPU_COST if model.on_gpu else _CPU_COST

        batch, outputs = step_limits(settings, self.max_seqs)
        self._native = LlamaContext(
            model,
            settings,
            threads,
            n_ctx=max(self.capacity, batch),
            n_batch=batch,
            n_seq_max=self.max_seqs,
            n_outputs_max=outputs,
            swa_full=False,
        )
        self._memory = self._native.memory
        if not self._memory:
            self._native.close()
            raise refusal
        self._row = ctypes.c_float * self.vocabulary_size
        self._whole_only = self._forgets_positions()
        self.rewinds = not (self._whole_only or self._window)

    def forward(self, batch: Sequence[Slice]) -> list[Logits]:
        native = self._native
        wanted: list[int] = []
        c.llama_batch_ext_clear(native.batch)
        for seq_id, start, tokens, wants_logits, earlier, _ in batch:
            last = native.add(seq_id, start, tokens)
            if wants_logits:
                wanted += range(last - earlier, last + 1)
        for index in wanted:
            c.llama_batch_ext_set_output_logits(native.batch, index, True)
        native.process(c.LLAMA_PROCESS_TYPE_DECODE)
        rows = (c.llama_get_logits_ith(native.handle, index).contents for index in wanted)
        return [
            np.frombuffer(self._row.from_address(ctypes.addressof(row)), np.float32) for row in rows
        ]

    def shortest(self, seq_id: int, length: int) -> int:
        if self._whole_only:
            return length
        # Removing a suffix reports success even when the window before it has been overwritten.
        oldest = c.llama_memory_seq_pos_min(self._memory, seq_id) if self._window else 0
        if oldest < 0:
            return length + 1
        return min(length, oldest + self._window) if oldest else 0

    def copy(self, source: int, target: int, length: int) -> None:
        # Some of the caches that only copy whole sequences abort if given an end, even the right
        # one.
        c.llama_memory_seq_cp(self._memory, source, target, 0, -1 if self._whole_only else length)

    def truncate(self, seq_id: int, length: int) -> None:
        if not c.llama_memory_seq_rm(self._memory, seq_id, length, -1):
            raise Unavailable("This model's cache can't be rewound. Set prefix_cache = false.")

    def wipe(self) -> None:
        c.llama_memory_clear(self._memory, True)

    def use_threads(self, count: int) -> None:
        self._native.use_threads(count)

    def close(self) -> None:
        self._native.close()

    def _forgets_positions(self) -> bool:
        """Whether the cache is a recurrent state, which can't be cut back to a prefix.

        The cache itself is probed, because some models that llama.cpp calls neither recurrent nor
        hybrid, such as DeepSeek V4, have such a state too.
        """
        self.forward([Slice(0, 0, [0, 0], wants_logits=False)])
        oldest: int = c.llama_memory_seq_pos_min(self._memory, 0)
        self.truncate(0, 0)
        return oldest != 0


class LlamaVocabulary:
    """The tokenizer inside a GGUF file."""

    def __init__(self, model: LlamaModel) -> None:
        vocab = self._vocab = model.vocab
        if c.llama_vocab_type(vocab) == c.LLAMA_VOCAB_TYPE_NONE:
            raise InvalidInput("This GGUF file has no tokenizer. Serve the model it was made from.")
        self._composes = normalizes_to_nfc(model.file)
        self.size: int = c.llama_vocab_n_tokens(vocab)
        special = c.LLAMA_TOKEN_ATTR_CONTROL | c.LLAMA_TOKEN_ATTR_UNKNOWN
        self.added: Mapping[str, AddedToken] = {
            self._text(token): AddedToken(
                token,
                special=bool(flags & special),
                strips_left=bool(flags & c.LLAMA_TOKEN_ATTR_LSTRIP),
                strips_right=bool(flags & c.LLAMA_TOKEN_ATTR_RSTRIP),
            )
            for token in range(self.size)
            if (flags := c.llama_vocab_get_attr(vocab, token))
            & (special | c.LLAMA_TOKEN_ATTR_USER_DEFINED)
        }
        named = {name: getattr(c, f"llama_vocab_{name}")(vocab) for name in ("bos", "eos", "pad")}
        self.named_tokens: Mapping[str, str] = {
            f"{name}_token": self._text(token) for name, token in named.items() if token >= 0
        }
        likely = (named["eos"], c.llama_vocab_eot(vocab), *(t.id for t in self.added.values()))
        self.end_ids = frozenset(token for token in likely if c.llama_vocab_is_eog(vocab, token))
        template = c.llama_model_chat_template(model.handle, None)
        self.chat_template: str | None = template.decode(errors="replace") if template else None
        template = c.llama_model_chat_template(model.handle, b"tool_use")
        self.tool_template: str | None = template.decode(errors="replace") if template else None

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        return self._tokenize(text, add_start, parse_special=True)

    def encode_plain(self, text: str, *, first: bool) -> list[int]:
        # llama.cpp treats text after a special token just as it does the start of a prompt.
        return self._tokenize(text, False, parse_special=False)

    def piece(self, token: int) -> bytes:
        size = max(0, -c.llama_token_to_piece(self._vocab, token, None, 0, 0, True))
        buffer = ctypes.create_string_buffer(size)
        c.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
        return buffer.raw

    def _tokenize(self, text: str, add_start: bool, parse_special: bool) -> list[int]:
        if self._composes:
            # This one accent would join the bracket that ends a special token.
            text = ">\u0338".join(unicodedata.normalize("NFC", p) for p in text.split(">\u0338"))
        data, room = text.encode(), len(text) + 8
        while True:
            tokens = (ctypes.c_int32 * room)()
            count = c.llama_tokenize(
                self._vocab, data, len(data), tokens, room, add_start, parse_special
            )
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def _text(self, token: int) -> str:
        return str(c.llama_vocab_get_text(self._vocab, token).decode(errors="replace"))
