import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from tests.support.tiny_transformers import (
    VOCABULARY_SIZE,
    byte_level_tokenizer,
    edit_json,
    save_model,
)
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.backends.transformers.model_kind import check_steps, choose_task
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.transformers.embedder import load_embedder
from tokenrig.inference.messages import Load
from tokenrig.models.files import ModelFiles

TEXTS = ["the user said hello", "a", "then 12 or 345 more, " * 2, "picture.png"]
POSITIONS = 66


def save_encoder(folder, kind="bert"):
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<unk>", bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=VOCABULARY_SIZE,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        pad_token_id=0,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """With every kind of step, and a default prompt that the pooling leaves out."""
    network = modules.Transformer(str(save_encoder(tmp_path_factory.mktemp("bert"))))
    network.max_seq_length = 48
    steps = [network, modules.Pooling(32, include_prompt=False), modules.Dense(32, 16)]
    model = SentenceTransformer(
        modules=[*steps, modules.Normalize()],
        prompts={"query": "the other: "},
        default_prompt_name="query",
        device="cpu",
        local_files_only=True,
    )
    folder = tmp_path_factory.mktemp("steps")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def start(folder, budget=None, **options):
    load = Load(ModelSettings("m", device="cpu", **options), ModelFiles(None, str(folder)), 1, None)
    with torch.enable_grad():
        return load_embedder(load, budget or MemoryBudget()).encoder


def reference(folder):
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def vectors(encoder):
    return encoder.embed(encoder.read(TEXTS))


def edit_step(folder, index, **changes):
    steps = json.loads((folder / "modules.json").read_text())
    steps[index] |= changes
    (folder / "modules.json").write_text(json.dumps(steps))


def test_steps_and_the_default_prompt_apply_as_in_the_library(folder):
    encoder, library = start(folder), reference(folder)
    assert (encoder.width, encoder.context, encoder.normalized) == (16, 48, True)
    np.testing.assert_allclose(vectors(encoder), library.encode(TEXTS), atol=1e-5)
    assert not np.allclose(vectors(encoder), library.encode(TEXTS, prompt=""), atol=1e-3)
    assert "the other: " in encoder.notes[-1]


@pytest.mark.parametrize(("kind", "context"), [("bert", POSITIONS), ("roberta", POSITIONS - 1)])
def test_a_plain_encoder_is_pooled_by_the_mean_up_to_its_last_position(tmp_path, kind, context):
    encoder = start(save_encoder(tmp_path, kind))
    assert (encoder.context, encoder.normalized) == (context, False)
    np.testing.assert_allclose(vectors(encoder), reference(tmp_path).encode(TEXTS), atol=1e-5)
    assert np.isfinite(encoder.embed([[5] * context])).all()
    with pytest.raises(InvalidInput, match="Lower --context"):
        start(tmp_path, context=context + 1)


def test_a_decoder_is_pooled_at_its_last_token_inside_its_template(tmp_path):
    save_model(tmp_path)
    encoder, library = start(tmp_path), reference(tmp_path)
    library.tokenizer.pad_token = library.tokenizer.eos_token
    wanted = [library.encode(text) for text in TEXTS]
    np.testing.assert_allclose(vectors(encoder), wanted, atol=1e-4)


@pytest.mark.parametrize(("pooling", "place"), [("cls", 0), ("last", -1)])
def test_the_pooling_setting_replaces_the_models(tmp_path, pooling, place):
    encoder = start(save_encoder(tmp_path), pooling=pooling)
    states = reference(tmp_path).encode(TEXTS, output_value="token_embeddings")
    np.testing.assert_allclose(vectors(encoder), [rows[place] for rows in states], atol=1e-5)


def test_the_library_cuts_nothing_and_the_context_can_be_raised(folder):
    encoder = start(folder, context=POSITIONS)
    assert encoder.context == POSITIONS
    assert len(encoder.read(["\1" * 200])[0]) > 200


def test_weights_set_the_precision_and_the_claim(folder):
    claims = []
    budget = MemoryBudget(ask=lambda size, on_gpu: claims.append(size))
    full, half = vectors(start(folder, budget)), vectors(start(folder, weights="bf16"))
    assert (full * half).sum(axis=1).min() > 0.99
    assert not np.allclose(full, half, atol=1e-5)
    assert claims[1] - claims[0] > (folder / "model.safetensors").stat().st_size / 2


def test_missing_weights_are_not_made_up(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    safetensors.torch.save_file({k: v.clone() for k, v in weights.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(InvalidInput, match=r"no weights for encoder\.layer\.0\.output"):
        start(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "1_Pooling/config.json", "tokenizer.json"])
def test_a_damaged_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:20])
    with pytest.raises(InvalidInput, match=r"cannot load m: .*Check its files"):
        start(folder)


def test_a_step_with_only_pickled_weights_is_refused(folder):
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(InvalidInput, match="pickled weights are never loaded"):
        start(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"type": "subprocess.Popen"}, "trust_remote_code"),
        ({"type": "sentence_transformers.base.modules.module.torch"}, "can't be served"),
        ({"type": "sentence_transformers.models.LSTM"}, "can't be served"),
        ({"path": "../elsewhere"}, "outside the model"),
        ({"path": 1}, r"modules\.json: .*path"),
    ],
)
def test_a_step_that_is_not_known_to_be_safe_is_refused(folder, changes, words):
    edit_step(folder, 1, **changes)
    with pytest.raises(InvalidInput, match=words):
        start(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("2_Dense/config.json", {"activation_function": "own.Function"}),
        ("config.json", {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}),
    ],
)
def test_other_ways_to_name_code_need_trust_too(folder, name, changes):
    edit_json(folder / name, **changes)
    with pytest.raises(InvalidInput, match="trust_remote_code = true"):
        start(folder)


def test_a_models_own_step_runs_once_it_is_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.syspath_prepend(tmp_path / "c")
    wanted = -vectors(start(folder))
    (folder / "own.py").write_text(
        "from sentence_transformers.base.modules import Normalize\n"
        "class Flip(Normalize):\n"
        "    def forward(self, features):\n"
        "        return {'sentence_embedding': -super().forward(features)['sentence_embedding']}\n"
    )
    edit_step(folder, 3, type="own.Flip")
    np.testing.assert_allclose(vectors(start(folder, trust_remote_code=True)), wanted)


_VALUES = (
    st.none() | st.integers() | st.text(max_size=5) | st.just("sentence_transformers.models.Dense")
)


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries(dict.fromkeys(("name", "path", "type"), _VALUES))) | _VALUES)
def test_no_odd_list_of_steps_gets_past_or_crashes(tmp_path_factory, steps):
    folder = tmp_path_factory.mktemp("odd")
    (folder / "config.json").write_text("{}")
    (folder / "modules.json").write_text(json.dumps(steps))
    with pytest.raises(InvalidInput):
        check_steps(folder, trusted=False)


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"model_type": "bert"}, "embed"),
        ({"model_type": "roberta", "architectures": ["RobertaForMaskedLM"]}, "embed"),
        ({"model_type": "qwen2", "architectures": ["Qwen2Model"]}, "embed"),
        ({"architectures": ["T5EncoderModel"], "is_encoder_decoder": True}, "embed"),
        ({"model_type": "llama"}, "generate"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "generate"),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, "generate"),
        ({"architectures": ["OwnModel"], "auto_map": {"AutoModelForCausalLM": "a.B"}}, "generate"),
    ],
)
def test_the_task_is_read_from_the_files_unless_it_is_set(tmp_path, config, task):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert choose_task(tmp_path, "m", None) == task
    assert choose_task(tmp_path, "m", "embed") == "embed"
    (tmp_path / "modules.json").touch()
    assert choose_task(tmp_path, "m", None) == "embed"
    assert choose_task(tmp_path, "m", "generate") == "generate"


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "reranker"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "reranker"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "dense vector"),
    ],
)
def test_a_model_that_gives_no_dense_vector_is_refused(tmp_path, name, config, words):
    (tmp_path / name).write_text(json.dumps(config))
    with pytest.raises(InvalidInput, match=words):
        choose_task(tmp_path, "m", None)
