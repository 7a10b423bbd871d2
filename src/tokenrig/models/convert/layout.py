"""Which stored tensor becomes which GGUF tensor. Every one must be there, and none left over."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert.architecture import Architecture
from tokenrig.models.convert.safetensors import StoredTensor


@dataclass(frozen=True)
class Placement:
    source: str
    target: str
    shape: tuple[int, ...]
    # transformers rotates each head's two halves; llama.cpp's Llama rotates neighbouring pairs.
    interleave: bool = False


def lay_out(architecture: Architecture, stored: Mapping[str, StoredTensor]) -> list[Placement]:
    placements = []
    remedy = "Fetch the model again, or use a GGUF version of it."
    for placement in _placements(architecture, "lm_head.weight" in stored):
        placements.append(placement)
        if placement.source not in stored:
            raise InvalidInput(f"The weights lack {placement.source}. {remedy}")
        if (shape := stored[placement.source].shape) != placement.shape:
            raise InvalidInput(
                f"{placement.source} has the shape {shape}, but config.json implies "
                f"{placement.shape}. {remedy}"
            )
    used = {placement.source for placement in placements}
    # Older checkpoints store rotary frequencies, which follow from the configuration.
    if extra := [name for name in stored if name not in used and not name.endswith(".inv_freq")]:
        raise InvalidInput(
            f"The weights hold {extra[0]}, which is no part of a {architecture.family.title} "
            f"model with this config.json. {remedy}"
        )
    return placements


def _placements(architecture: Architecture, has_head: bool) -> Iterator[Placement]:
    config = architecture.config
    table = (config.vocab_size, config.hidden_size)
    yield Placement("model.embed_tokens.weight", "token_embd.weight", table)
    for layer in range(config.num_hidden_layers):
        for source, target, shape, biased in _layer(architecture):
            interleave = architecture.family.gguf_name == "llama" and target in ("attn_q", "attn_k")
            source, target = f"model.layers.{layer}.{source}", f"blk.{layer}.{target}"
            yield Placement(f"{source}.weight", f"{target}.weight", shape, interleave)
            if biased:
                yield Placement(f"{source}.bias", f"{target}.bias", shape[:1], interleave)
    yield Placement("model.norm.weight", "output_norm.weight", (config.hidden_size,))
    if has_head or not config.tie_word_embeddings:
        yield Placement("lm_head.weight", "output.weight", table)


def _layer(architecture: Architecture) -> Iterator[tuple[str, str, tuple[int, ...], bool]]:
    config, title = architecture.config, architecture.family.title
    hidden, wide = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * architecture.head_size
    keys = architecture.kv_heads * architecture.head_size
    attention_bias = title == "Llama" and config.attention_bias
    input_bias = attention_bias or title == "Qwen2"
    mlp_bias = title == "Llama" and config.mlp_bias

    yield "input_layernorm", "attn_norm", (hidden,), False
    yield "self_attn.q_proj", "attn_q", (queries, hidden), input_bias
    yield "self_attn.k_proj", "attn_k", (keys, hidden), input_bias
    yield "self_attn.v_proj", "attn_v", (keys, hidden), input_bias
    if title == "Qwen3":
        yield "self_attn.q_norm", "attn_q_norm", (architecture.head_size,), False
        yield "self_attn.k_norm", "attn_k_norm", (architecture.head_size,), False
    yield "self_attn.o_proj", "attn_output", (hidden, queries), attention_bias
    yield "post_attention_layernorm", "ffn_norm", (hidden,), False
    yield "mlp.gate_proj", "ffn_gate", (wide, hidden), mlp_bias
    yield "mlp.up_proj", "ffn_up", (wide, hidden), mlp_bias
    yield "mlp.down_proj", "ffn_down", (hidden, wide), mlp_bias
