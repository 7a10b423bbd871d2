"""Small models for the native engine, and how the tests load them."""

import contextlib
import functools

import gguf
import numpy as np

from tokenrig.backends.backend import Slice
from tokenrig.backends.native.abi import Library
from tokenrig.backends.native.prepare import prepare_native
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.config.settings import ModelSettings
from tokenrig.engines.native.worker import load_backend
from tokenrig.inference.messages import Load

Type = gguf.GGMLQuantizationType
VOCABULARY = 75
# Where a block of each type has its f16 scales, and a size for them that gives weights near 0.05.
_SCALES = {
    "Q8_0": (0, 1, 1e-3),
    "Q4_0": (0, 1, 1e-2),
    "Q4_1": (0, 2, 1e-2),
    "Q5_0": (0, 1, 6e-3),
    "Q5_1": (0, 2, 4e-3),
    "Q4_K": (0, 2, 2e-4),
    "Q5_K": (0, 2, 1e-4),
    "Q6_K": (208, 1, 4e-5),
}
# Heads of 80 fill neither the widest tile nor a strip.
SHAPES = {
    "llama": {"width": 64, "heads": 6, "kv_heads": 2, "head": 16, "types": ["Q8_0"]},
    "gemma3": {
        "width": 96,
        "heads": 2,
        "kv_heads": 1,
        "head": 80,
        "types": ["Q5_0", "F16", "Q4_1"],
    },
    "qwen3moe": {"width": 256, "heads": 4, "kv_heads": 4, "head": 64, "types": ["Q4_K", "Q6_K"]},
}


def random_matrix(type, shape, chance):
    """As GGUF stores it. The gguf package can't write the K types, but any bytes are valid."""
    if type not in _SCALES:
        return gguf.quantize(chance.normal(0, 0.05, shape).astype(np.float32), Type[type])
    values, size = gguf.GGML_QUANT_SIZES[Type[type]]
    blocks = chance.integers(256, size=(*shape[:-1], shape[-1] // values, size), dtype=np.uint8)
    start, count, spread = _SCALES[type]
    scales = chance.normal(0, spread, (*blocks.shape[:-1], count)).astype(np.float16)
    blocks[..., start : start + 2 * count] = scales.view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def write_model(path, architecture="llama", *, settings=None, shapes=None, **changes):
    """Two layers of random weights. In `settings` and `shapes`, None leaves an entry out."""
    width, heads, kv_heads, head, types = (
        SHAPES.get(architecture, SHAPES["llama"]) | changes
    ).values()
    metadata = {
        "block_count": 2,
        "context_length": 1024,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, heads * head)}
    layer |= {"attn_q": (heads * head, width)}
    layer |= {f"attn_{part}": (kv_heads * head, width) for part in "kv"}
    mlp = {"ffn_gate": (256, width), "ffn_up": (256, width), "ffn_down": (width, 256)}
    if architecture in ("gemma3", "qwen3moe"):
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    if architecture == "gemma3":
        layer |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
        metadata |= {"attention.sliding_window": 70, "attention.sliding_window_pattern": 2}
    if architecture == "qwen3moe":
        mlp = {f"{name}_exps": (3, *shape) for name, shape in mlp.items()}
        mlp["ffn_gate_inp"] = (3, width)
        metadata |= {"expert_count": 3, "expert_used_count": 2}
        # As Qwen3-Coder's files have it.
        metadata["expert_shared_feed_forward_length"] = 0
    tensors = {"token_embd": (VOCABULARY, width), "output": (VOCABULARY, width)}
    tensors |= {f"blk.{n}.{name}": shape for n in (0, 1) for name, shape in (layer | mlp).items()}
    tensors["output_norm"] = (width,)

    writer, chance = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    for key, value in (metadata | (settings or {})).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*map(chr, range(33, 32 + VOCABULARY)), "ab"])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges(["a b"])
    for number, (name, shape) in enumerate((tensors | (shapes or {})).items()):
        if shape is not None and len(shape) == 1:
            writer.add_tensor(f"{name}.weight", chance.uniform(0.8, 1.2, shape).astype(np.float32))
        elif shape is not None:
            type = types[number % len(types)]
            writer.add_tensor(
                f"{name}.weight", random_matrix(type, shape, chance), raw_dtype=Type[type]
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@functools.cache
def _prepared(source, weights):
    return prepare_native(ModelSettings(source, "native", weights=weights))


@contextlib.contextmanager
def native(source, *, threads=1, kernels=None, **options):
    settings = ModelSettings(str(source), "native", **{"cache_tokens": 1024} | options)
    load = Load(settings, _prepared(settings.source, settings.weights), threads, None)
    if kernels is not None:
        yield load_backend(load, MemoryBudget(), kernels)
        return
    with contextlib.closing(Library(load.files.kernels)) as library:
        yield load_backend(load, MemoryBudget(), library)


def all_logits(backend, tokens, seq_id=0):
    rows = []
    for start in range(0, len(tokens), 100):
        piece = tokens[start : start + 100]
        rows.append(np.array(backend.forward([Slice(seq_id, start, piece, True, len(piece) - 1)])))
    return np.concatenate(rows)


def same_bits(first, second):
    return np.array_equal(np.asarray(first).view(np.uint32), np.asarray(second).view(np.uint32))
