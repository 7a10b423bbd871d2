"""Writes a GGUF file: hyperparameters, vocabulary, and tensors in chunks of rows (slabs)."""

import dataclasses
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import Progress as Bar

from tokenrig.config.settings import Weights
from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_json_object
from tokenrig.models.convert.architecture import Architecture
from tokenrig.models.convert.layout import Placement, lay_out
from tokenrig.models.convert.safetensors import StoredTensor, read_index
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.progress import Progress, Report
from tokenrig.models.tokenizer_config import read_description

# Small enough that a slab stays in the CPU's cache between numpy's passes over it.
_SLAB_VALUES = 2**17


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
    """Returns the divisors for Llama 3's RoPE scaling.

    Low frequencies are divided by `factor`, high ones are unchanged, and those in between are
    interpolated.
    """
    rope, size = architecture.rope, architecture.head_size
    if rope.rope_type != "llama3":
        return None
    frequencies = rope.rope_theta ** (-np.arange(0, size, 2) / size)
    turns = frequencies * (rope.original_max_position_embeddings or 0) / (2 * np.pi)
    speed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
    return np.asarray(1 / speed, dtype=np.float32)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Writes the vocabulary, for other programs. tokenrig itself goes on using tokenizer.json.

    If llama.cpp is not known to split text in the same way, the file gets no vocabulary, so that no
    program tokenizes with it wrongly.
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


def convert(
    folder: Path,
    shards: Sequence[str],
    architecture: Architecture,
    weights: Weights,
    target: Path,
    *,
    label: str,
    report: Report = None,
) -> None:
    if report is not None:
        report(Progress("converting"))
    stored = {name: t for shard in shards for name, t in read_index(folder / shard).items()}
    placements = lay_out(architecture, stored)
    # Finds a broken tokenizer now, not after minutes of converting.
    HuggingFaceVocabulary(folder)

    writer = gguf.GGUFWriter(target, architecture.family.gguf_name)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{weights.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, architecture)
    add_vocabulary(writer, folder, architecture.config.vocab_size)
    divisors = rope_divisors(architecture)
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    for placement in placements:
        kind = _kind(placement, weights)
        shape = gguf.quant_shape_to_byte_shape(placement.shape, kind)
        writer.add_tensor_info(placement.target, shape, np.dtype(np.uint8), math.prod(shape), kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The gguf package would need each tensor whole, and a stack of experts can take gigabytes.
    with target.open("ab") as file:
        writer.write_padding(file, file.tell())
        if divisors is not None:
            writer.write_padding(file, file.write(divisors.tobytes()))
        for placement in _shown(placements, f"Converting {label} to {weights}", report):
            kind = _kind(placement, weights)
            for name, rows in _slabs(placement, stored, architecture.head_size):
                file.write(_encoded(name, rows, kind).tobytes())
            writer.write_padding(file, file.tell())


def _kind(placement: Placement, weights: Weights) -> Kind:
    # Rounding a router's weights would change which experts it picks.
    if len(placement.shape) == 1 or ".ffn_gate_inp." in placement.target:
        return Kind.F32
    kind = Kind[weights.upper()]
    if placement.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
        return Kind.F16
    # The embedding and output matrices lose the most quality at four bits.
    if kind == Kind.Q4_0 and not placement.target.startswith("blk."):
        return Kind.Q8_0
    return kind


def _slabs(
    placement: Placement, stored: Mapping[str, StoredTensor], head: int
) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """The GGUF tensor's rows in order, each slab with the name of the tensor that it came from."""
    for source in placement.sources:
        tensor = stored[source.name]
        if len(tensor.shape) == 3:
            count, height, width = tensor.shape
            tensor = dataclasses.replace(tensor, shape=(count * height, width))
        wanted = source.rows or range(tensor.shape[0])
        step = max(1, _SLAB_VALUES // math.prod(tensor.shape[1:]) // head) * head
        for start in wanted[::step]:
            rows = tensor.rows(start, min(wanted.stop, start + step))
            if placement.interleave:
                halves = rows.reshape(-1, 2, head // 2, *rows.shape[1:])
                rows = halves.swapaxes(1, 2).reshape(rows.shape)
            if (placement.shift, placement.scale) != (0, 1):
                rows = (rows + np.float32(placement.shift)) * np.float32(placement.scale)
            yield source.name, rows


def _encoded(name: str, rows: NDArray[np.float32], kind: Kind) -> NDArray[Any]:
    peak = max(rows.max(), -rows.min())
    if not np.isfinite(peak):
        raise InvalidInput(f"{name} holds NaN or infinity. Fetch the model again.")
    if kind == Kind.F16 and peak > np.finfo(np.float16).max:
        raise InvalidInput(f"{name} overflows f16. Use --weights bf16.")
    return _quantize_q8_0(rows) if kind == Kind.Q8_0 else gguf.quantize(rows, kind)


def _quantize_q8_0(rows: NDArray[np.float32]) -> NDArray[Any]:
    """A faster `gguf.quantize` for q8_0, with the same output. A model's first run waits for it."""
    blocks = rows.reshape(-1, 32)
    # numpy is slow to reduce short rows, so neighbours are compared until one of 32 is left.
    peaks = np.abs(blocks).ravel()
    for _ in range(5):
        peaks = np.maximum(peaks[::2], peaks[1::2])
    scales = peaks / np.float32(127)
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    scaled = blocks * inverses[:, None]
    # Adding the largest float below 0.5 and then truncating rounds halves away from zero.
    scaled += np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), scaled)
    encoded = np.empty(len(blocks), [("scale", "<f2"), ("values", "i1", 32)])
    encoded["scale"], encoded["values"] = scales, scaled.astype(np.int8)
    return encoded


def _shown(placements: list[Placement], title: str, report: Report) -> Iterator[Placement]:
    """Yields the placements, with progress sent to `report` or else shown on standard error."""
    sizes = [math.prod(placement.shape) for placement in placements]
    total, done, quarters = sum(sizes), 0, -1
    if report is not None:
        for placement, size in zip(placements, sizes, strict=True):
            report(Progress("converting", done, total))
            yield placement
            done += size
        report(Progress("converting", total, total))
        return
    with Bar(console=Console(stderr=True), disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(title.replace("[", r"\["), total=total)
        for placement, size in zip(placements, sizes, strict=True):
            yield placement
            done += size
            bar.update(task, completed=done)
            if bar.disable and 4 * done // total > quarters:
                quarters = 4 * done // total
                print(f"{title}: {done / total:.0%}", file=sys.stderr, flush=True)
