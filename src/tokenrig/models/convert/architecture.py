"""Reads config.json, and refuses whatever llama.cpp would compute differently."""

from collections.abc import Collection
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
    """A model type, with the defaults that transformers uses for keys missing from config.json."""

    title: str
    gguf_name: str
    context: int
    kv_heads: int | None = None
    head_size: int | None = None
    window: int | None = None
    tied: bool = False


_FAMILIES = {
    "llama": Family("Llama", "llama", context=2048),
    "mistral": Family("Mistral", "llama", context=131072, kv_heads=8, window=4096),
    "qwen2": Family("Qwen2", "qwen2", context=32768, kv_heads=32, window=4096),
    "qwen3": Family("Qwen3", "qwen3", context=32768, kv_heads=32, head_size=128, window=4096),
    "qwen3_moe": Family("Qwen3-MoE", "qwen3moe", context=32768, kv_heads=4, window=4096),
    "gemma3_text": Family(
        "Gemma 3", "gemma3", context=131072, kv_heads=4, head_size=256, window=4096, tied=True
    ),
}
# The model types for which models/openvino can build a graph.
OPENVINO_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# llama.cpp's limit.
_MOST_EXPERTS = 1024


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


class Experts(msgspec.Struct, frozen=True):
    """Qwen3-MoE's part of config.json."""

    num_experts: Size = 128
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768


class _GemmaConfig(msgspec.Struct, frozen=True):
    query_pre_attn_scalar: Scale = 256.0
    final_logit_softcapping: Scale | None = None
    sliding_window: Size | None = 4096
    sliding_window_pattern: Size = 6
    layer_types: list[str] | None = None


@dataclass(frozen=True)
class Gemma:
    """What Gemma 3 has beyond the other families."""

    # None if no layer has a sliding window.
    window: int | None
    # In each run of this many layers, the last uses full attention and the others use the sliding
    # window.
    window_pattern: int
    window_rope_theta: float
    # Queries are multiplied by this, so that llama.cpp's attention scale equals the model's own.
    query_scale: float
    logit_softcap: float | None


@dataclass(frozen=True)
class Architecture:
    family: Family
    config: Config
    rope: Rope
    kv_heads: int
    head_size: int
    context: int
    notes: tuple[str, ...]
    experts: Experts | None = None
    gemma: Gemma | None = None


# Options that change the computation, each with the only values that llama.cpp reproduces.
_FIXED: dict[str, tuple[object, ...]] = {
    "quantization_config": (),
    "quantization": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
}
_SILU: dict[str, tuple[object, ...]] = {"hidden_act": ("silu", "swish")}
# More such options, for each GGUF architecture.
_FIXED_BY_FAMILY: dict[str, dict[str, tuple[object, ...]]] = {
    "llama": _SILU,
    "qwen2": _SILU,
    "qwen3": _SILU | {"attention_bias": (False,)},
    "qwen3moe": _SILU
    | {"attention_bias": (False,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    "gemma3": {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attention_bias": (False,),
        "attn_logit_softcapping": (),
        "use_bidirectional_attention": (False,),
    },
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


def read_architecture(
    folder: Path, model_types: Collection[str] = tuple(_FAMILIES)
) -> Architecture:
    """Reads config.json, and refuses a model whose type is not in `model_types`."""
    path = folder / "config.json"
    raw = read_json_object(path)
    if raw.get("model_type") is None:
        raise CannotRun(f"{path} has no model_type, so it can't be converted. {INSTEAD}")
    if str(raw["model_type"]) not in model_types:
        raise CannotRun(
            f"The '{raw['model_type']}' architecture can't be converted; only "
            f"{', '.join(_FAMILIES[name].title for name in model_types)} can. {INSTEAD}"
        )
    family = _FAMILIES[raw["model_type"]]
    assumed = {
        "num_key_value_heads": family.kv_heads,
        "head_dim": family.head_size,
        "max_position_embeddings": family.context,
        "sliding_window": family.window,
        "tie_word_embeddings": family.tied,
    }
    config = shaped(assumed | raw, Config, path)
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    kv_heads = config.num_key_value_heads or config.num_attention_heads
    _check_options(family, config, raw, head_size, kv_heads)
    if family.gguf_name == "gemma3":
        rope, gemma = _gemma(config, raw, head_size, path)
        context = config.max_position_embeddings
        return Architecture(family, config, rope, kv_heads, head_size, context, (), gemma=gemma)

    given = config.rope_scaling or config.rope_parameters or {}
    kinds = ["default", "linear", "yarn", *(["llama3"] if family.gguf_name == "llama" else [])]
    rope = _rope(given, kinds, raw.get("rope_theta", 10000.0), config, raw, path)
    experts = _experts(raw, path) if family.gguf_name == "qwen3moe" else None
    context, notes = config.max_position_embeddings, []
    if rope.rope_type == "yarn":
        context = max(context, int(rope.factor * (rope.original_max_position_embeddings or 0)))
    slides = family.title == "Mistral" or (family.window is not None and config.use_sliding_window)
    if slides and config.sliding_window and 0 < config.sliding_window < context:
        # llama.cpp has no window for these architectures. Within the window none is needed.
        context = config.sliding_window
        notes.append(f"the context is limited to the model's sliding window of {context} tokens")
    return Architecture(family, config, rope, kv_heads, head_size, context, tuple(notes), experts)


def _experts(raw: dict[str, Any], path: Path) -> Experts:
    # transformers 5 saves the count under another name.
    renamed = {"num_experts": raw["num_local_experts"]} if "num_local_experts" in raw else {}
    experts = shaped(raw | renamed, Experts, path)
    # llama.cpp always scales the chosen experts' weights to a sum of one.
    if not raw.get("norm_topk_prob"):
        _refuse("norm_topk_prob", False)
    if experts.num_experts > _MOST_EXPERTS:
        _refuse("num_experts", experts.num_experts)
    if experts.num_experts_per_tok > experts.num_experts:
        _refuse("num_experts_per_tok", experts.num_experts_per_tok)
    return experts


def _gemma(config: Config, raw: dict[str, Any], head_size: int, path: Path) -> tuple[Rope, Gemma]:
    """Reads Gemma's options. The returned `Rope` is that of the full-attention layers."""
    own, layers = shaped(raw, _GemmaConfig, path), config.num_hidden_layers
    pattern = own.sliding_window_pattern
    if own.layer_types is not None:
        pattern = [*own.layer_types, "full_attention"].index("full_attention") + 1
        if len(own.layer_types) != layers or any(
            kind != ("sliding_attention" if number % pattern else "full_attention")
            for number, kind in enumerate(own.layer_types, start=1)
        ):
            _refuse("layer_types", own.layer_types)
    if pattern > 1 and own.sliding_window is None:
        _refuse("sliding_window", None)

    ropes = config.rope_parameters or {}
    for key, table in ropes.items():
        if key not in ("full_attention", "sliding_attention") or not isinstance(table, dict | None):
            _refuse(f"rope_parameters.{key}", table)
    full = (ropes.get("full_attention") or {}) | (config.rope_scaling or {})
    rope = _rope(full, ["default", "linear"], raw.get("rope_theta", 1e6), config, raw, path)
    sliding, theta = ropes.get("sliding_attention") or {}, raw.get("rope_local_base_freq", 1e4)
    window_rope = _rope(sliding, ["default"], theta, config, raw, path)

    # GGUF has no key for query_pre_attn_scalar. llama.cpp takes the head's size instead, except in
    # the 27B model, which it knows by its number of layers.
    assumed = config.hidden_size // config.num_attention_heads if layers == 62 else head_size
    return rope, Gemma(
        window=own.sliding_window if pattern > 1 else None,
        window_pattern=pattern,
        window_rope_theta=window_rope.rope_theta,
        query_scale=(assumed / own.query_pre_attn_scalar) ** 0.5,
        logit_softcap=own.final_logit_softcapping,
    )


def _rope(
    given: dict[str, Any],
    kinds: Collection[str],
    theta: object,
    config: Config,
    raw: dict[str, Any],
    path: Path,
) -> Rope:
    """`given` is the table of rope options, and `theta` applies where that has none."""
    given = {key: value for key, value in given.items() if value is not None}
    assumed = {
        "rope_type": given.get("type", "default"),
        "rope_theta": theta,
        "original_max_position_embeddings": config.max_position_embeddings,
    }
    # transformers lets this one, at the top level, override the table's.
    if original := raw.get("original_max_position_embeddings"):
        given["original_max_position_embeddings"] = original
    rope = shaped(assumed | given, Rope, path)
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
    for key, allowed in (_FIXED | _FIXED_BY_FAMILY[family.gguf_name]).items():
        if raw.get(key) is not None and raw[key] not in allowed:
            _refuse(key, raw[key])
    # The first Llama conversions spelt it LLaMA.
    classes = [name.lower() for name in config.architectures or ()]
    expected = "".join(filter(str.isalnum, f"{family.title}ForCausalLM"))
    if classes and expected.lower() not in classes:
        _refuse("architectures", config.architectures)
    if isinstance(raw.get("auto_map"), dict) and "AutoModelForCausalLM" in raw["auto_map"]:
        _refuse("auto_map", raw["auto_map"])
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
