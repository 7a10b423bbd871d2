"""How much memory llama.cpp's cache takes for a GGUF model, summed over the model's layers."""

import re
from typing import Any, NamedTuple

from tokenrig.models.gguf_file import GgufFile

# Defaults for architectures whose files don't say: every Nth layer uses full attention, and the
# others use the sliding window. With 0, no layer uses full attention.
_WINDOW_PERIODS = {
    "lfm2": 0,
    "lfm2moe": 0,
    "gemma2": 2,
    "gpt-oss": 2,
    "cohere2": 4,
    "exaone4": 4,
    "olmo2": 4,
    "gemma3n": 5,
    "gemma3": 6,
}
_RECURRENT_TENSOR = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")
# Recurrent states are float32, whatever the type of the cache.
_STATE_VALUE_BYTES = 4


class CacheShape(NamedTuple):
    # The keys and values of one token, in the layers that attend to the whole context.
    full_values: int
    # The same in the layers that attend only to the last `window` tokens.
    window_values: int
    window: int
    # The recurrent state of one sequence.
    state_bytes: int


def cache_shape(file: GgufFile) -> CacheShape:
    model = _Hyperparameters(file)
    layers = model.number("block_count") - model.number("nextn_predict_layers")
    # The last layers of some models read an earlier layer's keys and values.
    with_own_cache = layers - model.number("attention.shared_kv_layers")
    recurrent = {int(found[1]) for name in file.tensors if (found := _RECURRENT_TENSOR.match(name))}
    full = windowed = state = 0
    for layer in range(min(layers, len(file.tensors))):
        if layer in recurrent:
            state += _state_values(model, layer)
        # A layer may be both recurrent and attending, as in Falcon-H1.
        attends = layer not in recurrent or f"blk.{layer}.attn_output.weight" in file.tensors
        if attends and layer < with_own_cache:
            if _has_window(model, layer):
                windowed += _attention_values(model, layer, "_swa")
            else:
                full += _attention_values(model, layer, "")
    window = model.number("attention.sliding_window")
    return CacheShape(full, windowed, window, _STATE_VALUE_BYTES * state)


class _Hyperparameters:
    def __init__(self, file: GgufFile) -> None:
        self._metadata = file.metadata
        self.architecture = str(file.metadata.get("general.architecture"))

    def get(self, key: str) -> Any:
        return self._metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str, layer: int = 0, default: int = 0) -> int:
        """A file gives one number for all layers, or a list. llama.cpp refuses anything else."""
        value = self.get(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return max(value, 0) if isinstance(value, int) else default


def _has_window(model: _Hyperparameters, layer: int) -> bool:
    key = "attention.sliding_window_pattern"
    if not model.number("attention.sliding_window"):
        return False
    if isinstance(model.get(key), list):
        return bool(model.number(key, layer))
    period = model.number(key, default=_WINDOW_PERIODS.get(model.architecture, 1))
    return period == 0 or (layer + 1) % period != 0


def _attention_values(model: _Hyperparameters, layer: int, suffix: str) -> int:
    heads = model.number("attention.head_count", layer)
    usual = model.number("embedding_length") // heads if heads else 0

    def length(part: str) -> int:
        key = f"attention.{part}_length"
        return model.number(key + suffix, default=model.number(key, default=usual))

    # Multi-head latent attention derives its values from its keys, so only the keys are stored.
    latent = model.number("attention.key_length_mla")
    head_values = length("key") + (0 if latent else length("value"))
    return model.number("attention.head_count_kv", layer, default=heads) * head_values


def _state_values(model: _Hyperparameters, layer: int) -> int:
    width = model.number("embedding_length")
    if head := model.number("wkv.head_size"):
        return width * (head + model.number("token_shift_count", default=2))
    if history := model.number("shortconv.l_cache"):
        return width * (history - 1)
    history = max(model.number("ssm.conv_kernel") - 1, 0)
    if head := model.number("kda.head_dim"):
        return model.number("attention.head_count", layer) * head * (head + 3 * history)
    inner, size = model.number("ssm.inner_size"), model.number("ssm.state_size")
    return inner * size + history * (inner + 2 * model.number("ssm.group_count") * size)
