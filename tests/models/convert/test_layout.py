import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.tiny_transformers import edit_json, save_model
from tokenrig.core.errors import InvalidInput
from tokenrig.models.prepare import prepare


def change_tensors(folder, *, add=None, remove=None):
    tensors = load_file(folder / "model.safetensors")
    if add:
        tensors[add] = np.ones(8, np.float32)
    tensors.pop(remove, None)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2**30}, "lack model.layers.2"),
        ({"num_hidden_layers": 1}, "hold model.layers.1"),
        ({"attention_bias": True}, "lack .*q_proj.bias"),
        ({"intermediate_size": 128}, r"shape \(96, 64\), but config.json implies \(128, 64\)"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(llama, changes, message):
    edit_json(llama / "config.json", **changes)
    with pytest.raises(InvalidInput, match=f"{message}.*GGUF version"):
        prepare(str(llama))


def test_an_untied_model_needs_its_head(llama):
    change_tensors(llama, remove="lm_head.weight")
    with pytest.raises(InvalidInput, match=r"lack lm_head\.weight"):
        prepare(str(llama))


def test_a_missing_expert_is_named(tmp_path):
    experts = {"num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True}
    folder = save_model(tmp_path / "m", "qwen3_moe", **experts)
    change_tensors(folder, remove="model.layers.1.mlp.experts.5.up_proj.weight")
    with pytest.raises(InvalidInput, match=r"lack model\.layers\.1\.mlp\.experts\.5\.up_proj"):
        prepare(str(folder))


def test_stored_rotary_frequencies_are_left_out(llama):
    before = np.fromfile(prepare(str(llama)).gguf, np.uint8)
    change_tensors(llama, add="model.layers.0.self_attn.rotary_emb.inv_freq")
    assert np.array_equal(np.fromfile(prepare(str(llama)).gguf, np.uint8), before)
