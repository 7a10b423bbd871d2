"""Embedding with llama.cpp's C API."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from tokenrig.backends.encoder import Matrix, choose_context, scratch_bytes
from tokenrig.backends.llamacpp.backend import LlamaContext, LlamaModel, c
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.models.tokenizer import PromptTokenizer
from tokenrig.models.vocabulary import Vocabulary

# llama.cpp's number for each.
_POOLING = {"mean": 1, "cls": 2, "last": 3}
_UNPOOLED = 0

# An input's number, a position in it, and the token there.
_BatchToken = tuple[int, int, int]


def is_for_embedding(model: LlamaModel) -> bool:
    if c.llama_model_is_diffusion(model.handle):
        return False
    pooled = model.setting("pooling_type") not in (None, str(_UNPOOLED))
    both_ways = model.setting("attention.causal") == "false"
    return pooled or both_ways or not c.llama_model_has_decoder(model.handle)


class LlamaEncoder:
    normalized = True
    pads = False

    def __init__(
        self,
        model: LlamaModel,
        vocabulary: Vocabulary,
        settings: ModelSettings,
        threads: int,
        budget: MemoryBudget,
    ) -> None:
        model.check_purpose(settings.source)
        self.vocabulary_size: int = c.llama_vocab_n_tokens(model.vocab)
        self.width: int = c.llama_model_n_embd_out(model.handle)
        self._vocabulary = vocabulary
        self._tokenizer = PromptTokenizer(vocabulary, None, self.vocabulary_size)
        self._causal = _is_causal(model)
        self.pooling = _choose_pooling(model, settings, causal=self._causal)

        self.context = self.model_context = choose_context(
            settings, usual=model.trained_context, most=model.trained_context
        )
        unshared = msgspec.structs.replace(settings, prefix_cache=False, cache_tokens=None)
        if self._causal:
            self.context = min(self.context, model.fit_cache(unshared, budget)[0].context)
        # A bidirectional model must get each input whole. A causal one can get it in slices.
        tokens = max(settings.batch_tokens, settings.slots + 1, 0 if self._causal else self.context)
        # With mean pooling, llama.cpp aborts unless the slots divide a batch evenly.
        self._slice = math.ceil(tokens / settings.slots) * settings.slots
        room = max(self.context, self._slice)
        # llama.cpp also computes logits for every token that it gives a vector for.
        outputs = settings.slots if self._causal and self.pooling != "mean" else self._slice
        size: float = model.weight_bytes + scratch_bytes(self._slice, self.width)
        if self._causal:
            size += model.fit_cache(msgspec.structs.replace(unshared, cache_tokens=room), budget)[1]
            size += 8 * outputs * self.vocabulary_size
        budget.claim(size, on_gpu=model.on_gpu)

        self._native = LlamaContext(
            model,
            settings,
            threads,
            n_ctx=room,
            n_batch=self._slice,
            n_seq_max=settings.slots,
            n_outputs_max=outputs,
            embeddings=True,
            # llama.cpp would pool each slice by itself.
            pooling_type=_UNPOOLED if self._causal else _POOLING[self.pooling],
        )
        encodes = c.llama_model_has_encoder(model.handle)
        self._how = c.LLAMA_PROCESS_TYPE_ENCODE if encodes else c.LLAMA_PROCESS_TYPE_DECODE
        self._clean = True
        self.notes: tuple[str, ...] = (f"pooling: {self.pooling}",)
        if not self._native.memory and settings.cache_type != "f16":
            self.notes += ("without effect on a model that keeps no cache: cache_type",)

    def read(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._vocabulary.encode(text, add_start=True) for text in texts]

    def read_bare(self, text: str) -> list[int]:
        return self._vocabulary.encode(text, add_start=False)

    def write(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)

    def embed(self, inputs: Sequence[Sequence[int]]) -> Matrix:
        if self._native.memory:
            # A NaN that is left in a cell gets through the attention mask.
            c.llama_memory_clear(self._native.memory, not self._clean)
        self._clean = False
        entries = [(i, *entry) for i, tokens in enumerate(inputs) for entry in enumerate(tokens)]
        matrix = np.zeros((len(inputs), self.width), np.float32)
        if self._causal:
            self._pool_slices(entries, [len(tokens) for tokens in inputs], matrix)
        else:
            self._process(entries, wanted=True)
            for i, row in enumerate(matrix):
                row[:] = self._row(c.llama_get_embeddings_seq(self._native.handle, i))
        self._clean = bool(np.isfinite(matrix).all())
        return matrix

    def use_threads(self, count: int) -> None:
        self._native.use_threads(count)

    def close(self) -> None:
        self._native.close()

    def _pool_slices(self, entries: list[_BatchToken], lengths: list[int], matrix: Matrix) -> None:
        """Sums are as good as means, since every vector is normalized."""
        if self.pooling == "cls":
            entries = [entry for entry in entries if entry[1] == 0]
        elif self.pooling == "last":
            before = [entry for entry in entries if entry[1] < lengths[entry[0]] - 1]
            entries = [entry for entry in entries if entry[1] == lengths[entry[0]] - 1]
            for start in range(0, len(before), self._slice):
                self._process(before[start : start + self._slice], wanted=False)
        for start in range(0, len(entries), self._slice):
            part = entries[start : start + self._slice]
            self._process(part, wanted=True)
            for place, (i, _, _) in enumerate(part):
                matrix[i] += self._row(c.llama_get_embeddings_ith(self._native.handle, place))

    def _process(self, entries: list[_BatchToken], *, wanted: bool) -> None:
        native = self._native
        c.llama_set_embeddings(native.handle, wanted)
        c.llama_batch_ext_clear(native.batch)
        for seq_id, position, token in entries:
            index = native.add(seq_id, position, (token,))
            c.llama_batch_ext_set_output_embd(native.batch, index, wanted)
        native.process(self._how)

    def _row(self, pointer: object) -> Matrix:
        if not pointer:
            raise InvalidInput("llama.cpp gives no vectors for this model.")
        return np.ctypeslib.as_array(pointer, (self.width,))


def _is_causal(model: LlamaModel) -> bool:
    if model.setting("attention.causal") == "false" or c.llama_model_has_encoder(model.handle):
        return False
    # Some architectures are bidirectional without saying so. They show it by having no KV cache.
    trial = LlamaContext(
        model, ModelSettings("trial"), 1, n_ctx=16, n_batch=16, embeddings=True, pooling_type=0
    )
    causal = bool(trial.memory)
    trial.close()
    return causal


def _choose_pooling(model: LlamaModel, settings: ModelSettings, *, causal: bool) -> str:
    own = {str(number): name for name, number in _POOLING.items()}
    pooling = settings.pooling or own.get(model.setting("pooling_type") or "")
    if pooling is None and not causal:
        raise InvalidInput(
            f"{settings.source} doesn't say how its tokens become one vector. If it is an "
            "embedding model, and no reranker, set pooling to mean, cls or last.",
            param="pooling",
        )
    return pooling or "last"
