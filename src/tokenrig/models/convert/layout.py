"""Maps safetensors tensors to GGUF tensors, and checks that none is missing or left over."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass

from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert.architecture import Architecture, Experts
from tokenrig.models.convert.safetensors import StoredTensor


@dataclass(frozen=True)
class Source:
    """A stored tensor, or some of its rows."""

    name: str
    shape: tuple[int, ...]
    # In a stack of matrices, row numbers continue from one matrix to the next. None means all rows.
    rows: range | None = None


@dataclass(frozen=True)
class Placement:
    # The GGUF tensor is the concatenation of these.
    sources: tuple[Source, ...]
    target: str
    shape: tuple[int, ...]
    # transformers rotates each head's two halves; llama.cpp's Llama rotates neighbouring pairs.
    interleave: bool = False
    # The GGUF tensor holds (stored + shift) * scale.
    shift: float = 0.0
    scale: float = 1.0


def lay_out(architecture: Architecture, stored: Mapping[str, StoredTensor]) -> list[Placement]:
    placements, used = [], set()
    remedy = "Fetch the model again, or use a GGUF version of it."
    for placement in _placements(architecture, stored):
        placements.append(placement)
        for source in placement.sources:
            used.add(source.name)
            if source.name not in stored:
                raise InvalidInput(f"The weights lack {source.name}. {remedy}")
            if (shape := stored[source.name].shape) != source.shape:
                raise InvalidInput(
                    f"{source.name} has the shape {shape}, but config.json implies "
                    f"{source.shape}. {remedy}"
                )
    # Older checkpoints store rotary frequencies, which follow from the configuration.
    if extra := [name for name in stored if name not in used and not name.endswith(".inv_freq")]:
        raise InvalidInput(
            f"The weights hold {extra[0]}, which is no part of a {architecture.family.title} "
            f"model with this config.json. {remedy}"
        )
    return placements


def _placements(architecture: Architecture, stored: Container[str]) -> Iterator[Placement]:
    config, gemma = architecture.config, architecture.gemma

    def place(source: str, target: str, shape: tuple[int, ...]) -> Placement:
        is_rotated = ".attn_q." in target or ".attn_k." in target
        return Placement(
            (Source(source, shape),),
            target,
            shape,
            interleave=architecture.family.gguf_name == "llama" and is_rotated,
            # Gemma stores each norm's weights minus one.
            shift=1.0 if gemma and target.endswith("_norm.weight") else 0.0,
            scale=gemma.query_scale if gemma and ".attn_q_norm." in target else 1.0,
        )

    table = (config.vocab_size, config.hidden_size)
    yield place("model.embed_tokens.weight", "token_embd.weight", table)
    for layer in range(config.num_hidden_layers):
        for source, target, shape, biased in _layer(architecture):
            source, target = f"model.layers.{layer}.{source}", f"blk.{layer}.{target}"
            yield place(f"{source}.weight", f"{target}.weight", shape)
            if biased:
                yield place(f"{source}.bias", f"{target}.bias", shape[:1])
        if architecture.experts is not None:
            yield from _stacked_experts(architecture.experts, config.hidden_size, layer, stored)
    yield place("model.norm.weight", "output_norm.weight", (config.hidden_size,))
    if "lm_head.weight" in stored or not config.tie_word_embeddings:
        yield place("lm_head.weight", "output.weight", table)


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
    if title in ("Qwen3", "Qwen3-MoE", "Gemma 3"):
        yield "self_attn.q_norm", "attn_q_norm", (architecture.head_size,), False
        yield "self_attn.k_norm", "attn_k_norm", (architecture.head_size,), False
    yield "self_attn.o_proj", "attn_output", (hidden, queries), attention_bias
    if architecture.gemma is not None:
        yield "post_attention_layernorm", "post_attention_norm", (hidden,), False
        yield "pre_feedforward_layernorm", "ffn_norm", (hidden,), False
        yield "post_feedforward_layernorm", "post_ffw_norm", (hidden,), False
    else:
        yield "post_attention_layernorm", "ffn_norm", (hidden,), False
    if architecture.experts is not None:
        yield "mlp.gate", "ffn_gate_inp", (architecture.experts.num_experts, hidden), False
        return
    yield "mlp.gate_proj", "ffn_gate", (wide, hidden), mlp_bias
    yield "mlp.up_proj", "ffn_up", (wide, hidden), mlp_bias
    yield "mlp.down_proj", "ffn_down", (hidden, wide), mlp_bias


def _stacked_experts(
    experts: Experts, hidden: int, layer: int, stored: Container[str]
) -> Iterator[Placement]:
    """Checkpoints hold three matrices for each expert, or two fused tensors for all of them."""
    count, wide = experts.num_experts, experts.moe_intermediate_size
    prefix = f"model.layers.{layer}.mlp.experts"
    fused = f"{prefix}.gate_up_proj"
    for part, shape in (("gate", (wide, hidden)), ("up", (wide, hidden)), ("down", (hidden, wide))):
        if fused not in stored:
            sources = [Source(f"{prefix}.{i}.{part}_proj.weight", shape) for i in range(count)]
        elif part == "down":
            sources = [Source(f"{prefix}.down_proj", (count, *shape))]
        else:
            # Each expert has its gate's rows, and then those of its up projection.
            starts = range(0 if part == "gate" else wide, 2 * wide * count, 2 * wide)
            stack = (count, 2 * wide, hidden)
            sources = [Source(fused, stack, range(start, start + wide)) for start in starts]
        yield Placement(tuple(sources), f"blk.{layer}.ffn_{part}_exps.weight", (count, *shape))
