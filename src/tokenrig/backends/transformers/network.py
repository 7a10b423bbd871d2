"""The ways in which a loaded model is called."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from tokenrig.backends.backend import Logits
from tokenrig.core.errors import Unavailable

# What one step hands to the next, by argument. Most models have only a "cache".
Carried = dict[str, Any]


@contextlib.contextmanager
def running() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except (torch.OutOfMemoryError, MemoryError):
        raise Unavailable(
            "The model ran out of memory. Lower --cache-tokens, --context or batch_tokens."
        ) from None


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.on_gpu: bool = self.device.type != "cpu"
        self.config = model.config.get_text_config(decoder=True)
        self.vocabulary_size: int = self.config.vocab_size
        takes = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in takes
        self._picks_logits = "logits_to_keep" in takes

    def row_logits(self, ids: torch.Tensor, positions: torch.Tensor, wanted: list[int]) -> Logits:
        """Returns the logits of the tokens at `wanted`. The model keeps no cache of its own."""
        # Not every model's head copes with no tokens at all.
        picked = ids.new_tensor(wanted or [0])
        logits = self.model(
            input_ids=ids[None],
            position_ids=positions[None],
            # Without one, transformers reads the positions as several prompts and masks by index.
            attention_mask=torch.ones_like(ids[None], dtype=torch.bool),
            use_cache=False,
            return_dict=True,
            **({"logits_to_keep": picked} if self._picks_logits else {}),
        ).logits[0]
        return _to_numpy((logits if self._picks_logits else logits[picked])[: len(wanted)])

    def next_logits(
        self, tokens: list[int], cached: int, carried: Carried, rows: int
    ) -> tuple[Logits, Carried]:
        """One step as `generate` takes it, with the logits of its last `rows` tokens."""
        ids = torch.tensor([tokens], device=self.device)
        options: dict[str, Any] = {"attention_mask": torch.ones_like(ids), "use_cache": True}
        if self.takes_positions:
            options["position_ids"] = torch.arange(len(tokens), device=self.device)[None]
        if self._picks_logits:
            options["logits_to_keep"] = rows
        if not cached and self.model._supports_default_dynamic_cache():
            carried = {"cache": transformers.DynamicCache(config=self.config)}
        inputs = self.model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=len(tokens) - cached if cached else None,
            is_first_iteration=not cached,
            **options | carried,
        )
        outputs = self.model(**inputs, return_dict=True)
        carried = self.model._update_model_kwargs_for_generation(outputs, carried.copy())
        return _to_numpy(outputs.logits[0, -rows:]), carried

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], Logits]:
        """transformers' own greedy reply, and the logits behind it."""
        ids = torch.tensor([prompt], device=self.device)
        # The model's own may end the reply early, search with beams or compile.
        own, self.model.generation_config = (
            self.model.generation_config,
            transformers.GenerationConfig(),
        )
        try:
            result = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                output_logits=True,
                return_dict_in_generate=True,
            )
        finally:
            self.model.generation_config = own
        return result.sequences[0, len(prompt) :].tolist(), _to_numpy(torch.cat(result.logits))


def _to_numpy(logits: torch.Tensor) -> Logits:
    values: Logits = logits.cpu().float().numpy()
    return values
