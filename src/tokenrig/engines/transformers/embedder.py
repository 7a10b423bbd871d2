"""Loads an embedding model, which sentence-transformers runs."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

from tokenrig.backends.encoder import Matrix, choose_context, scratch_bytes
from tokenrig.backends.engine_info import EngineInfo
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.backends.transformers import device
from tokenrig.backends.transformers.checkpoint import blamed
from tokenrig.backends.transformers.model_kind import check_steps
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.local.worker import Embedder
from tokenrig.inference.messages import Load

_POOLING = {"mean": "mean", "cls": "cls", "last": "lasttoken"}
_UNLIMITED = 2**31 - 1


def load_embedder(load: Load, budget: MemoryBudget) -> Embedder:
    settings, files = load.settings, load.files
    assert files.original is not None
    check_steps(Path(files.original), trusted=settings.trust_remote_code)
    device.set_up(load.threads)
    place, dtype = device.choose_device(settings), device.choose_dtype(settings)
    on_gpu = place.type != "cpu"
    budget.count_own()
    budget.claim(files.weight_bytes, on_gpu=on_gpu)
    remedy = "Check its files, or use a GGUF version of it."
    with blamed(f"load {settings.source}", remedy), _whole_weights(settings.source):
        model = SentenceTransformer(
            files.original,
            device=str(place),
            local_files_only=True,
            trust_remote_code=settings.trust_remote_code,
            # The None overrides the model's files, where it can name code to fetch.
            model_kwargs={"dtype": dtype, "use_safetensors": True, "attn_implementation": None},
        )
        if not on_gpu and device.lacks_arithmetic(model.dtype):
            device.widen(model)
        encoder = TorchEncoder(model.eval(), settings)
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    tokens = max(encoder.context, settings.batch_tokens)
    budget.claim(weight_bytes + scratch_bytes(tokens, encoder.width), on_gpu=on_gpu)
    info = EngineInfo(
        "transformers", "embed", encoder.context, settings.slots, weight_bytes, on_gpu
    )
    return Embedder(encoder, info, encoder.notes)


@contextlib.contextmanager
def _whole_weights(name: str) -> Iterator[None]:
    """transformers makes up the weights that a file lacks, and sentence-transformers can't tell."""
    base = transformers.PreTrainedModel
    original = vars(base)["from_pretrained"]

    def checked(kind: Any, /, *arguments: Any, **options: Any) -> Any:
        model, report = original.__func__(kind, *arguments, **options, output_loading_info=True)
        # BERT's pooler is often left out, and is not used.
        if gaps := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            raise InvalidInput(f"{name} has no weights for {gaps[0]}. Fetch the model again.")
        return model

    base.from_pretrained = classmethod(checked)
    try:
        yield
    finally:
        base.from_pretrained = original


class TorchEncoder:
    pads = True

    def __init__(self, model: Any, settings: ModelSettings) -> None:
        # The library takes a text that looks like a path or a URL for a picture, and opens it.
        if not set(model.modalities) <= {"text", "message"}:
            raise InvalidInput(f"{settings.source} reads more than text. Use a model for text.")
        self._model, self._tokenizer, self._device = model, model.tokenizer, model.device
        # With no files to read, transformers makes one that holds only special tokens.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise InvalidInput(f"{settings.source} has no tokenizer. Add its tokenizer.json.")
        self._prompt: str | None = model.prompts.get(model.default_prompt_name)
        self.vocabulary_size: int = model.transformers_model.get_input_embeddings().num_embeddings
        self.normalized = isinstance(model[-1], Normalize)
        self.context = self._take_over_limit(settings)
        pooling = self._set_pooling(settings)

        features = model.preprocess(["a"], prompt=self._prompt)
        # What is the same for every batch, such as the length of the prompt.
        self._constants = {k: v for k, v in features.items() if not torch.is_tensor(v)}
        self._has_types = "token_type_ids" in features
        self.width: int = self.embed(self.read(["a"])).shape[1]
        self.notes: tuple[str, ...] = (pooling,)
        if self._prompt:
            self.notes += (f"every text gets the model's default prompt, {self._prompt!r}",)

    def read(self, texts: Sequence[str]) -> list[list[int]]:
        features = self._model.preprocess(list(texts), prompt=self._prompt)
        ids, masks = features["input_ids"].numpy(), features["attention_mask"].numpy()
        return [row[mask != 0].tolist() for row, mask in zip(ids, masks, strict=True)]

    def read_bare(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def write(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(tokens)))

    def embed(self, inputs: Sequence[Sequence[int]]) -> Matrix:
        # Always on the right: then no token's position depends on what it is batched with.
        ids = np.full((len(inputs), max(map(len, inputs))), self._tokenizer.pad_token_id, np.int64)
        arrays = {"input_ids": ids, "attention_mask": np.zeros_like(ids)}
        for row, tokens in enumerate(inputs):
            ids[row, : len(tokens)] = tokens
            arrays["attention_mask"][row, : len(tokens)] = 1
        if self._has_types:
            arrays["token_type_ids"] = np.zeros_like(ids)
        tensors = {name: torch.from_numpy(array).to(self._device) for name, array in arrays.items()}
        with torch.inference_mode():
            vectors = self._model(self._constants | tensors)["sentence_embedding"]
        matrix: Matrix = vectors[:, : self._model.truncate_dim].float().cpu().numpy()
        return matrix

    def use_threads(self, count: int) -> None:
        device.use_threads(count)

    def _take_over_limit(self, settings: ModelSettings) -> int:
        """Returns the context, and stops the library from silently truncating texts."""
        first, tokenizer = self._model[0], self._tokenizer
        options = getattr(first, "processing_kwargs", {}).setdefault("text", {})
        usual = options.pop("max_length", None) or self._model.max_seq_length or _UNLIMITED
        options.update(padding=True, truncation=False)
        self._model.max_seq_length = _UNLIMITED
        first.unpad_inputs = False
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        return choose_context(settings, usual=usual, most=self._positions())

    def _positions(self) -> int:
        network = self._model.transformers_model
        count: int = getattr(network.config, "max_position_embeddings", None) or 0
        table = getattr(getattr(network, "embeddings", None), "position_embeddings", None)
        # RoBERTa and its kin number the positions from after the padding's.
        padding: int | None = getattr(table, "padding_idx", None)
        return _UNLIMITED if count <= 0 else count - (0 if padding is None else padding + 1)

    def _set_pooling(self, settings: ModelSettings) -> str:
        steps = [step for step in self._model if isinstance(step, Pooling)]
        if settings.pooling is not None:
            if len(steps) != 1 or not isinstance(steps[0].pooling_mode, str):
                raise InvalidInput(
                    f"{settings.source} has no single pooling step for pooling = "
                    f"{settings.pooling} to replace. Take the setting out.",
                    param="pooling",
                )
            steps[0].pooling_mode = _POOLING[settings.pooling]
        return f"pooling: {steps[0].pooling_mode if steps else 'its own'}"
