import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert.architecture import Config, Experts, Rope, read_architecture

CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MOE = {"model_type": "qwen3_moe", "norm_topk_prob": True}
GEMMA = {"model_type": "gemma3_text"}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0}


def read(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return read_architecture(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "'gpt2' architecture.*Llama, Mistral, Qwen2, Qwen3"),
        ({"model_type": "gemma3"}, "'gemma3' architecture"),
        (MOE | {"norm_topk_prob": False}, "norm_topk_prob"),
        (MOE | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (MOE | {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        (MOE | {"attention_bias": True}, "attention_bias"),
        (MOE | {"num_local_experts": 2**30}, "num_experts"),
        (MOE | {"num_experts": 4}, "num_experts_per_tok = 8"),
        (GEMMA | {"hidden_activation": "silu"}, "hidden_activation"),
        (GEMMA | {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        (GEMMA | {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (GEMMA | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        (GEMMA | {"layer_types": ["full_attention"]}, "layer_types"),
        (GEMMA | {"sliding_window": None}, "sliding_window = null"),
        (GEMMA | {"rope_scaling": YARN}, "yarn"),
        (GEMMA | {"rope_parameters": YARN}, "rope_parameters.rope_type"),
        (GEMMA | {"rope_parameters": {"sliding_attention": LINEAR}}, "linear"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"hidden_act": "gelu"}, 'hidden_act = "gelu"'),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"quantization": {"bits": 4}}, "quantization"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"full_attention": YARN}}, "full_attention"),
        ({"rope_scaling": YARN | {"factor": None}}, "factor = null"),
        ({"rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_scaling": YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ({"rope_scaling": YARN | {"truncate": False}}, "truncate"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 5}}, "high_freq"),
        ({"model_type": "qwen2", "rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3"),
        ({"model_type": "qwen2", "head_dim": 32}, "head_dim"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_size": 2}, "head_dim = 0"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_compute_differently_is_refused_with_the_alternative(tmp_path, changes, named):
    with pytest.raises(InvalidInput, match=f"{named}.*Use a GGUF version"):
        read(tmp_path, **changes)


@pytest.mark.parametrize(
    "changes",
    [{"hidden_size": "64"}, {"vocab_size": None}, {"rope_theta": 0}, {"rope_theta": 1e300}],
    ids=str,
)
def test_a_wrong_value_is_named(tmp_path, changes):
    with pytest.raises(InvalidInput, match=f"config.json: {next(iter(changes))}: expected"):
        read(tmp_path, **changes)


def test_harmless_options_are_accepted(tmp_path):
    harmless = {"architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2, "quantization": None}
    assert read(tmp_path, **harmless) == read(tmp_path, architectures=["LLaMAForCausalLM"])


@pytest.mark.parametrize(
    ("changes", "context"),
    [
        ({}, 2048),
        ({"sliding_window": 100}, 2048),
        ({"rope_scaling": YARN}, 8192),
        ({"model_type": "mistral"}, 4096),
        ({"model_type": "mistral", "sliding_window": None}, 131072),
        ({"model_type": "qwen2", "sliding_window": 100}, 32768),
        ({"model_type": "qwen3", "sliding_window": 100, "use_sliding_window": True}, 100),
        (MOE | {"sliding_window": 100, "use_sliding_window": True}, 100),
        (GEMMA | {"sliding_window": 100}, 131072),
    ],
    ids=str,
)
def test_the_context_follows_scaling_and_windows_in_use(tmp_path, changes, context):
    assert read(tmp_path, **changes).context == context


SCALARS = (
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.sampled_from(["yarn", ""])
)
ROPES = st.dictionaries(st.sampled_from([*Rope.__struct_fields__, "type"]), SCALARS, max_size=3)
OTHER_KEYS = ["model_type", "rope_theta", "auto_map", "layer_types", "query_pre_attn_scalar"]
KEYS = st.sampled_from([*Config.__struct_fields__, *Experts.__struct_fields__, *OTHER_KEYS])


@pytest.mark.parametrize("family", [{}, MOE, GEMMA], ids=["llama", "qwen3_moe", "gemma3"])
@given(changes=st.dictionaries(KEYS, SCALARS | ROPES | st.lists(SCALARS, max_size=2), max_size=2))
def test_any_config_is_usable_or_refused(tmp_path, family, changes):
    try:
        architecture = read(tmp_path, **family | changes)
    except InvalidInput:
        return
    assert min(architecture.head_size, architecture.context, architecture.rope.rope_theta) > 0
