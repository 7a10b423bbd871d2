"""Each architecture computes what transformers computes."""

import numpy as np
import pytest

from tests.backends.native.models import all_logits, native
from tests.models.convert.test_writer import GEMMA, LINEAR, LLAMA3, MOE, YARN
from tests.support.smol import SMOL
from tests.support.tiny_transformers import (
    VOCABULARY_SIZE,
    llamacpp_logits,
    reference_tokenizer,
    relative_error,
    save_model,
    transformers_logits,
)

# More than a span of attention.
TOKENS = np.random.default_rng(0).integers(VOCABULARY_SIZE, size=200).tolist()
GEMMA_ROPE = {
    "full_attention": LINEAR | {"rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "rms_norm_eps": 0.05}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
        ("llama", {"num_key_value_heads": 4, "head_dim": 256}),
        ("llama", {"rope_parameters": dict(LLAMA3)}),
        ("llama", {"rope_parameters": dict(LINEAR)}),
        ("mistral", {"head_dim": 128, "rope_parameters": {"rope_theta": 500.0}}),
        ("qwen2", {}),
        ("qwen2", {"rope_parameters": dict(YARN)}),
        ("qwen3", {}),
        ("qwen3_moe", MOE),
        ("qwen3_moe", MOE | {"num_experts_per_tok": 4}),
        ("gemma3_text", GEMMA),
        ("gemma3_text", GEMMA | {"sliding_window": 50, "rope_parameters": GEMMA_ROPE}),
        ("gemma3_text", GEMMA | {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 20}),
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, family, options):
    folder = save_model(tmp_path / "m", family, **options)
    with native(folder, weights="f16", threads=2) as backend:
        logits = all_logits(backend, TOKENS)
    assert relative_error(logits, transformers_logits(folder, TOKENS)) < 0.01


def test_the_real_model_is_as_close_to_f32_as_on_llamacpp(smol):
    text = "The tide came in slowly. By noon the boats, 14 of them, lay level with the quay.\n"
    text += "def mean(values):\n    return sum(values) / len(values)\n"
    text += "Les enfants ont passé la journée au bord du lac, puis ils sont rentrés à pied."
    tokens = reference_tokenizer(smol.original).encode(text)

    def logprobs(logits):
        return logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)

    truth = logprobs(transformers_logits(smol.original, tokens))

    def divergence(logits):
        return (np.exp(truth) * (truth - logprobs(logits))).sum(axis=1).mean()

    with native(SMOL) as backend:
        ours = divergence(all_logits(backend, tokens))
    # So short a text leaves a lot to chance. benchmarks/divergence.py has the real comparison.
    assert ours < min(0.01, 1.5 * divergence(llamacpp_logits(smol.gguf, tokens)))
