"""A converted model computes what transformers computes."""

import copy
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from tests.support.tiny_transformers import (
    TOKENS,
    edit_json,
    llamacpp_logits,
    reference_tokenizer,
    relative_error,
    save_model,
    transformers_logits,
)
from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert import writer
from tokenrig.models.prepare import prepare

F16_ROUNDING = 0.01
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "one kv head": {"num_key_value_heads": 1},
    "a kv head each": {"num_key_value_heads": 4},
    "large epsilon": {"rms_norm_eps": 0.05},
    "theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    "linear": {"rope_parameters": LINEAR},
    "yarn": {"rope_parameters": YARN},
}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
MOE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 3}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


def conversion_error(folder, weights="f16", tokens=TOKENS):
    converted = llamacpp_logits(prepare(str(folder), weights).gguf, tokens)
    return relative_error(converted, transformers_logits(folder, tokens))


def tensor_types(folder, weights):
    tensors = gguf.GGUFReader(prepare(str(folder), weights).gguf).tensors
    return {tensor.name: tensor.tensor_type.name.lower() for tensor in tensors}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family, variant):
    options = {key: dict(v) if isinstance(v, dict) else v for key, v in VARIANTS[variant].items()}
    assert conversion_error(save_model(tmp_path / "m", family, **options)) < F16_ROUNDING


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"head_dim": 32}),
        ("mistral", {"head_dim": 8}),
        ("qwen3", {"head_dim": 16}),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("llama", {"rope_parameters": dict(LLAMA3)}),
        ("mistral", {"rope_parameters": dict(LLAMA3)}),
        ("llama", {"dtype": "bfloat16"}),
        ("qwen2", {"dtype": "float16"}),
    ],
    ids=str,
)
def test_logits_match_with_a_familys_own_options(tmp_path, family, options):
    assert conversion_error(save_model(tmp_path / "m", family, **options)) < F16_ROUNDING


@pytest.mark.parametrize(
    "older",
    [
        {"rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 16},
        {"rope_scaling": LLAMA3},
    ],
    ids=str,
)
def test_logits_match_with_rope_written_the_older_way(llama, older):
    edit_json(llama / "config.json", without=["rope_parameters"], rope_theta=700, **older)
    assert conversion_error(llama) < F16_ROUNDING


@pytest.mark.parametrize("family", FAMILIES)
def test_options_left_out_have_transformers_defaults(tmp_path, family):
    folder = save_model(tmp_path / "m", family)
    optional = ["head_dim", "rope_parameters", "rms_norm_eps", "tie_word_embeddings", "hidden_act"]
    edit_json(folder / "config.json", without=optional)
    assert conversion_error(folder) < F16_ROUNDING


@pytest.mark.parametrize(
    "options",
    [{}, {"head_dim": 32}, {"num_experts_per_tok": 4}, {"rope_parameters": dict(YARN)}],
    ids=str,
)
def test_logits_match_with_experts(tmp_path, options):
    assert conversion_error(save_model(tmp_path / "m", "qwen3_moe", **MOE | options)) < F16_ROUNDING


def test_fused_experts_convert_to_the_same_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_SLAB_VALUES", 1)
    folder = save_model(tmp_path / "m", "qwen3_moe", **MOE | {"moe_intermediate_size": 40})
    weights = folder / "model.safetensors"
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in load_file(weights)
    separate = Path(prepare(str(folder)).gguf).read_bytes()

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    fused = {name: values.numpy().copy() for name, values in model.state_dict().items()}
    assert "model.layers.0.mlp.experts.gate_up_proj" in fused
    save_file(fused, weights)
    assert Path(prepare(str(folder)).gguf).read_bytes() == separate


def test_experts_are_quantized_a_slab_at_a_time_and_their_router_is_not(tmp_path):
    many = {"num_experts": 128, "moe_intermediate_size": 512, "num_hidden_layers": 1}
    folder = save_model(tmp_path / "m", "qwen3_moe", dtype="bfloat16", **MOE | many)
    tracemalloc.start()
    try:
        prepare(str(folder), "q8_0")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 128 * 512 * 64
    types = tensor_types(folder, "q8_0")
    assert types["blk.0.ffn_up_exps.weight"] == "q8_0"
    assert types["blk.0.ffn_gate_inp.weight"] == "f32"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tie_word_embeddings": False},
        {"query_pre_attn_scalar": 100},
        {"final_logit_softcapping": 2.0},
        {"layer_types": ["full_attention"] * 3},
        {"layer_types": ["sliding_attention"] * 3},
        {
            "rope_parameters": {
                "full_attention": LINEAR | {"rope_theta": 700.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            }
        },
    ],
    ids=str,
)
def test_gemmas_logits_match(tmp_path, options):
    folder = save_model(tmp_path / "m", "gemma3_text", **copy.deepcopy(GEMMA | options))
    assert conversion_error(folder) < F16_ROUNDING


def test_gemmas_logits_match_with_its_config_written_the_older_way(tmp_path):
    folder = save_model(tmp_path / "m", "gemma3_text", **GEMMA)
    older = {"rope_theta": 700, "rope_local_base_freq": 30, "rope_scaling": LINEAR}
    newer = ["rope_parameters", "layer_types", "tie_word_embeddings", "_sliding_window_pattern"]
    edit_json(folder / "config.json", without=newer, sliding_window_pattern=3, **older)
    assert conversion_error(folder) < F16_ROUNDING


def test_gemmas_logits_match_with_the_27b_models_count_of_layers(tmp_path):
    deep = {"num_hidden_layers": 62, "layer_types": None, "query_pre_attn_scalar": 16}
    folder = save_model(tmp_path / "m", "gemma3_text", **GEMMA | deep)
    # Smaller norms, or rounding would grow from layer to layer until it hid a wrong scale.
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: values - 1 for name, values in tensors.items() if "norm" in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert conversion_error(folder, tokens=TOKENS[:12]) < F16_ROUNDING


def test_q8_0_has_the_bytes_that_the_gguf_package_gives(llama):
    tensors = load_file(llama / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[0] = 0
    # With a peak of 127 the scale is one, so these are the hardest values to round.
    head[1, :7] = [127, 0.5, -0.5, 1.5, 2.5, -126.5, 0.49999997]
    save_file(tensors, llama / "model.safetensors")
    stored = {t.name: t.data for t in gguf.GGUFReader(prepare(str(llama), "q8_0").gguf).tensors}
    expected = gguf.quantize(head, gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(stored["output.weight"], expected)


def test_shards_are_joined(tmp_path):
    folder = save_model(tmp_path / "m", shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert conversion_error(folder) < F16_ROUNDING


def test_tensors_larger_than_a_slab_are_permuted_whole(llama, monkeypatch):
    monkeypatch.setattr(writer, "_SLAB_VALUES", 20 * 64)
    assert conversion_error(llama) < F16_ROUNDING


def test_a_stored_head_wins_over_tying(llama):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    assert conversion_error(llama) < F16_ROUNDING


@pytest.mark.parametrize(
    ("weights", "tables", "rounding"),
    [("f16", "f16", 0.01), ("bf16", "bf16", 0.06), ("q8_0", "q8_0", 0.2), ("q4_0", "q8_0", 0.2)],
)
def test_each_type_of_weights_is_stored_and_stays_close(llama, weights, tables, rounding):
    # Rounded beforehand, or four bits of noise would hide any mistake.
    kind = gguf.GGMLQuantizationType[weights.upper()]
    tensors = load_file(llama / "model.safetensors")
    for name in (name for name in tensors if "_proj" in name):
        tensors[name] = gguf.dequantize(gguf.quantize(tensors[name], kind), kind)
    save_file(tensors, llama / "model.safetensors", {"format": "pt"})
    types = tensor_types(llama, weights)
    assert types["blk.0.attn_q.weight"] == weights
    assert types["token_embd.weight"] == types["output.weight"] == tables
    assert types["output_norm.weight"] == "f32"
    assert conversion_error(llama, weights) < rounding


def test_rows_that_are_not_whole_blocks_stay_f16(tmp_path):
    folder = save_model(tmp_path / "m", intermediate_size=40)
    assert tensor_types(folder, "q8_0")["blk.0.ffn_down.weight"] == "f16"
    assert conversion_error(folder, "q8_0") < 0.2


@pytest.mark.parametrize(
    ("family", "options"),
    [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_the_context_ends_where_a_sliding_window_would_matter(tmp_path, family, options):
    folder = save_model(tmp_path / "m", family, sliding_window=20, **options)
    files = prepare(str(folder), "f16")
    fields = gguf.GGUFReader(files.gguf).fields
    assert [f.contents() for key, f in fields.items() if key.endswith(".context_length")] == [20]
    assert any("sliding window of 20" in note for note in files.notes)
    assert conversion_error(folder, tokens=TOKENS[:20]) < F16_ROUNDING
    assert conversion_error(folder, tokens=TOKENS[:21]) > F16_ROUNDING


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN.*Fetch"), (np.inf, "infinity.*Fetch"), (1e5, "overflows f16.*--weights bf16")],
)
def test_values_that_cannot_be_stored_are_refused(llama, value, message):
    tensors = load_file(llama / "model.safetensors")
    tensors["lm_head.weight"][5, 5] = value
    save_file(tensors, llama / "model.safetensors")
    with pytest.raises(InvalidInput, match=f"lm_head.weight.*{message}"):
        prepare(str(llama), "f16")


def test_the_real_model_predicts_what_transformers_predicts(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokens = reference_tokenizer(smol.original).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    ours, theirs = llamacpp_logits(smol.gguf, tokens), transformers_logits(smol.original, tokens)
    assert (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean() > 0.85
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.99

    exact = Path(prepare(smol.original, "f16").gguf)
    error = relative_error(llamacpp_logits(exact, tokens), theirs)
    exact.unlink()
    assert error < F16_ROUNDING
