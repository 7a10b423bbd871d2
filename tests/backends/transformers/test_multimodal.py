"""Models that also see are run on text alone, and give the logits that transformers gives."""

import pytest
import transformers

from tests.backends.transformers.reference import Reference, crowd, load, rig_for
from tests.inference.rig import words
from tests.support.tiny_transformers import SHAPE, save_network, save_tokenizer
from tokenrig.core.errors import CannotRun

VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
PATCHES = VISION | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
# Qwen's positions have three dimensions, which are all alike for text.
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
MODELS = {
    "mistral3": ({"model_type": "mistral", "head_dim": 16}, PATCHES | {"model_type": "pixtral"}),
    "qwen3_vl": (
        {"head_dim": 16, **MROPE},
        QWEN_VISION | {"out_hidden_size": 64, "deepstack_visual_indexes": [0]},
    ),
    "qwen2_5_vl": (MROPE, QWEN_VISION | {"out_hidden_size": 64}),
    "idefics3": ({"model_type": "llama", "pad_token_id": 0}, PATCHES),
    "llava": ({"model_type": "llama"}, PATCHES | {"model_type": "clip_vision_model"}),
}


@pytest.mark.parametrize("kind", MODELS)
def test_text_is_batched_and_equals_generate(tmp_path, kind):
    text, vision = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, text_config=SHAPE | text, vision_config=vision)
    loader = transformers.AutoModelForImageTextToText
    generator = load(save_network(tmp_path, loader.from_config(config)), cache_tokens=256)
    rig, reference = rig_for(generator), Reference(tmp_path, loader)
    reference.check(*crowd(rig, reply=4))
    reference.check_scoring(rig, words(40, 7))
    assert (generator.info.slots, generator.info.context) == (32, 256)


@pytest.mark.parametrize("kind", ["blip", "blip-2", "instructblip", "kosmos-2"])
def test_a_model_that_needs_a_picture_is_refused_without_its_weights(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(save_tokenizer(tmp_path))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CannotRun, match=f"can't run a {kind} model on text alone"):
        load(tmp_path)
