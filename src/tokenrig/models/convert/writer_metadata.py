"""The key-value part of a converted file."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from tokenrig.core.textfile import read_json_object
from tokenrig.models.convert.architecture import Architecture
from tokenrig.models.tokenizer_config import read_description


def add_hyperparameters(writer: gguf.GGUFWriter, architecture: Architecture) -> None:
    config, rope = architecture.config, architecture.rope
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(architecture.context)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head_size)
    writer.add_value_length(architecture.head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(architecture.head_size)
    writer.add_rope_freq_base(rope.rope_theta)
    if rope.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.rope_type))
        writer.add_rope_scaling_factor(rope.factor)
    if rope.rope_type == "yarn" and rope.original_max_position_embeddings:
        writer.add_rope_scaling_orig_ctx_len(rope.original_max_position_embeddings)
    if experts := architecture.experts:
        writer.add_expert_count(experts.num_experts)
        writer.add_expert_used_count(experts.num_experts_per_tok)
        writer.add_expert_feed_forward_length(experts.moe_intermediate_size)
    if gemma := architecture.gemma:
        if gemma.window is not None:
            writer.add_sliding_window(gemma.window)
            writer.add_sliding_window_pattern(gemma.window_pattern)
            writer.add_rope_freq_base_swa(gemma.window_rope_theta)
        if gemma.logit_softcap is not None:
            writer.add_final_logit_softcapping(gemma.logit_softcap)


def rope_divisors(architecture: Architecture) -> NDArray[np.float32] | None:
    """Llama 3's scaling: slow rotations are slowed by `factor`, fast ones not, others in part."""
    rope, size = architecture.rope, architecture.head_size
    if rope.rope_type != "llama3":
        return None
    frequencies = rope.rope_theta ** (-np.arange(0, size, 2) / size)
    turns = frequencies * (rope.original_max_position_embeddings or 0) / (2 * np.pi)
    speed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / speed, dtype=np.float32)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """For other programs: tokenrig itself goes on using tokenizer.json.

    Where llama.cpp is not known to split text the same way, the file gets no vocabulary, so that
    nothing tokenizes with it wrongly.
    """
    tokenizer = read_json_object(folder / "tokenizer.json")
    splitter = _splitter(tokenizer)
    if splitter is None:
        writer.add_tokenizer_model("none")
        return
    entries = {i: (text, gguf.TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens") or ():
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    table = [entries.get(i, (f"[unused {i}]", gguf.TokenType.UNUSED)) for i in range(size)]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([text for text, _ in table])
    writer.add_token_types([kind for _, kind in table])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])

    description = read_description(folder)
    ids = {text: i for i, (text, _) in enumerate(table)}
    start, end = (description.named_tokens.get(name, "") for name in ("bos_token", "eos_token"))
    if start in ids:
        writer.add_bos_token_id(ids[start])
        writer.add_add_bos_token(json.dumps(start) in json.dumps(tokenizer.get("post_processor")))
    if end in ids:
        writer.add_eos_token_id(ids[end])
    if description.chat_template:
        writer.add_chat_template(description.chat_template)


def _splitter(tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for this pre-tokenizer."""
    pre = tokenizer.get("pre_tokenizer") or {}
    steps = pre.get("pretokenizers", [pre])
    kinds = [step.get("type") for step in steps]
    model = tokenizer["model"]
    if model.get("type") != "BPE" or not model.get("merges") or not steps:
        return None
    if steps[-1].get("add_prefix_space"):
        return None
    splits_words = steps[-1].get("use_regex", True)
    if kinds == ["ByteLevel"] and splits_words:
        return "gpt-2"
    if kinds == ["Digits", "ByteLevel"] and splits_words and steps[0].get("individual_digits"):
        return "smollm"
    if kinds == ["Split", "ByteLevel"] and not splits_words:
        pattern = steps[0]["pattern"].get("Regex", "")
        if r"?\p{L}+|\p{N}{1,3}|" in pattern:
            return "llama-bpe"
        if r"?\p{L}+|\p{N}|" in pattern:
            return "qwen2"
    return None
