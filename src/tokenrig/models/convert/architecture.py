"""Reads config.json, and refuses whatever llama.cpp would compute differently."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

import msgspec

from tokenrig.core.errors import CannotRun
from tokenrig.core.textfile import read_json_object
from tokenrig.core.validation import shaped

Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Scale = Annotated[float, msgspec.Meta(gt=0, le=1e38)]


@dataclass(frozen=True)
class Family:
    """A model type, and what transformers assumes where its config.json is silent."""

    title: str
    gguf_name: str
    context: int
    kv_heads: int | None = None
    head_size: int | None = None
    window: int | None = None


_FAMILIES = {
    "llama": Family("Llama", "llama", context=2048),
    "mistral": Family("Mistral", "llama", context=131072, kv_heads=8, window=4096),
    "qwen2": Family("Qwen2", "qwen2", context=32768, kv_heads=32, window=4096),
    "qwen3": Family("Qwen3", "qwen3", context=32768, kv_heads=32, head_size=128, window=4096),
}


class Rope(msgspec.Struct, frozen=True):
    rope_type: str = "default"
    rope_theta: Scale = 10000.0
    factor: Scale = 1.0
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Scale = 1.0
    high_freq_factor: Scale = 4.0


class Config(msgspec.Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None
    head_dim: Size | None
    max_position_embeddings: Size
    sliding_window: int | None
    use_sliding_window: bool = False
    rms_norm_eps: Scale = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    architectures: list[str] | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None


@dataclass(frozen=True)
class Architecture:
    family: Family
    config: Config
    rope: Rope
    kv_heads: int
    head_size: int
    context: int
    notes: tuple[str, ...]


# Options that change the computation, each with the only values that llama.cpp reproduces.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "quantization": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
_FIXED_ROPE: dict[str, tuple[object, ...]] = {
    "partial_rotary_factor": (1,),
    "beta_fast": (32,),
    "beta_slow": (1,),
    "truncate": (True,),
    # transformers reads neither of these two.
    "finetuned": (True, False),
    "type": ("default", "linear", "llama3", "yarn"),
}
INSTEAD = "Use a GGUF version (owner/name-GGUF, or a .gguf file), or the transformers engine."


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    raw = read_json_object(path)
    if raw.get("model_type") is None:
        raise CannotRun(f"{path} has no model_type, so it can't be converted. {INSTEAD}")
    family = _FAMILIES.get(str(raw["model_type"]))
    if family is None:
        raise CannotRun(
            f"The '{raw['model_type']}' architecture can't be converted; only "
            f"{', '.join(known.title for known in _FAMILIES.values())} can. {INSTEAD}"
        )
    assumed = {
        "num_key_value_heads": family.kv_heads,
        "head_dim": family.head_size,
        "max_position_embeddings": family.context,
        "sliding_window": family.window,
    }
    config = shaped(assumed | raw, Config, path)
    rope = _rope(family, config, raw, path)
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    kv_heads = config.num_key_value_heads or config.num_attention_heads
    _check_options(family, config, raw, head_size, kv_heads)

    context, notes = config.max_position_embeddings, []
    if rope.rope_type == "yarn":
        context = max(context, int(rope.factor * (rope.original_max_position_embeddings or 0)))
    slides = family.title == "Mistral" or (family.window is not None and config.use_sliding_window)
    if slides and config.sliding_window and 0 < config.sliding_window < context:
        # llama.cpp has no window for these architectures. Within the window none is needed.
        context = config.sliding_window
        notes.append(f"the context is limited to the model's sliding window of {context} tokens")
    return Architecture(family, config, rope, kv_heads, head_size, context, tuple(notes))


def _rope(family: Family, config: Config, raw: dict[str, Any], path: Path) -> Rope:
    given = config.rope_scaling or config.rope_parameters or {}
    given = {key: value for key, value in given.items() if value is not None}
    assumed = {
        "rope_type": given.get("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    # transformers lets this one, at the top level, override the table's.
    if original := raw.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = original
    rope = shaped(assumed | given, Rope, path)
    kinds = ["default", "linear", "yarn", *(["llama3"] if family.gguf_name == "llama" else [])]
    if rope.rope_type not in kinds:
        _refuse("rope_scaling.rope_type", rope.rope_type)
    if rope.rope_type != "default" and "factor" not in given:
        _refuse("rope_scaling.factor", None)
    if rope.high_freq_factor < rope.low_freq_factor:
        _refuse("rope_scaling.high_freq_factor", rope.high_freq_factor)
    for key, value in given.items():
        if key not in Rope.__struct_fields__ and value not in _FIXED_ROPE.get(key, ()):
            _refuse(f"rope_scaling.{key}", value)
    return rope


def _check_options(
    family: Family, config: Config, raw: dict[str, Any], head_size: int, kv_heads: int
) -> None:
    for key, allowed in _FIXED.items():
        if raw.get(key) is not None and raw[key] not in allowed:
            _refuse(key, raw[key])
    # The first Llama conversions spelt it LLaMA.
    classes = [name.lower() for name in config.architectures or ()]
    if classes and f"{family.title}ForCausalLM".lower() not in classes:
        _refuse("architectures", config.architectures)
    if isinstance(raw.get("auto_map"), dict) and "AutoModelForCausalLM" in raw["auto_map"]:
        _refuse("auto_map", raw["auto_map"])
    if family.title == "Qwen3" and config.attention_bias:
        _refuse("attention_bias", True)
    heads = config.num_attention_heads
    pairs_up = head_size > 0 and head_size % 2 == 0
    if not pairs_up or (family.title == "Qwen2" and head_size * heads != config.hidden_size):
        _refuse("head_dim", head_size)
    if heads % kv_heads:
        _refuse("num_key_value_heads", kv_heads)


def _refuse(option: str, value: object) -> NoReturn:
    shown = msgspec.json.encode(value).decode()
    shown = shown if len(shown) <= 60 else shown[:57] + "..."
    raise CannotRun(f"config.json has {option} = {shown}, which can't be converted. {INSTEAD}")
