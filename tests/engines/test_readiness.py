"""A pull says that a model is ready only if it would load."""

import asyncio
import json
import os

import gguf
import numpy as np
import pytest
import safetensors.torch
import transformers

from tests.support.fake_hub import FakeHub
from tests.support.tiny_gguf import write_tiny_gguf
from tests.support.tiny_transformers import SHAPE, edit_json, save_model, save_network
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun
from tokenrig.engines.prepare import prepare_in_child
from tokenrig.engines.prepare_process import attempt, check_description
from tokenrig.engines.registry import first_to_succeed

WHISPER = {
    "model_type": "whisper",
    "architectures": ["WhisperForConditionalGeneration"],
    "is_encoder_decoder": True,
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model")


def refusal(source, engine, purpose="pull", **options):
    failure = attempt(ModelSettings(str(source), engine, **options), None, purpose).failure
    return failure and failure.message


@pytest.mark.parametrize(
    ("engine", "config", "said"),
    [
        ("auto", WHISPER, "an encoder and a decoder"),
        ("vllm", WHISPER, "an encoder and a decoder"),
        ("transformers", {"model_type": "unheard-of"}, "doesn't know the model type"),
    ],
)
def test_a_refusal_comes_before_the_weights(folder, tmp_path, monkeypatch, engine, config, said):
    edit_json(folder / "config.json", **config)
    hub = FakeHub()
    hub.repositories["o/m"] = {path.name: path.read_bytes() for path in folder.iterdir()}
    for name, value in hub.variables(tmp_path / "hf").items():
        monkeypatch.setenv(name, value)
    try:
        with pytest.raises(CannotRun, match=said):
            asyncio.run(first_to_succeed("m", ModelSettings("o/m", engine), prepare_in_child))
    finally:
        hub.stop()
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("kind", "head", "said"),
    [
        ("t5", "T5ForConditionalGeneration", "an encoder and a decoder"),
        ("llama", "LlamaForSequenceClassification", "classifier"),
        ("vit", "ViTForImageClassification", "reads no text"),
        ("wav2vec2", "Wav2Vec2ForCTC", "reads no text"),
        ("clip", "CLIPModel", "reads more than text"),
        ("blip", "BlipForConditionalGeneration", "on text alone"),
    ],
)
def test_the_description_alone_shows_other_kinds_of_model(folder, kind, head, said):
    (folder / "model.safetensors").unlink()
    (folder / "preprocessor_config.json").write_text("{}")
    (folder / "config.json").write_text(json.dumps({"model_type": kind, "architectures": [head]}))
    with pytest.raises(CannotRun, match=said):
        check_description(ModelSettings("m", "transformers"), folder)


def test_a_model_with_no_head_and_no_tokens_reads_no_text(tmp_path):
    transformers.Dinov2Config(architectures=["Dinov2Model"]).save_pretrained(tmp_path)
    with pytest.raises(CannotRun, match="reads no text"):
        check_description(ModelSettings("m", "vllm"), tmp_path)


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_safetensors_that_are_missing_or_cut_are_found(tmp_path, task):
    if task == "generate":
        folder = save_model(tmp_path / "m", "gpt2")
    else:
        folder = save_network(
            tmp_path / "m", transformers.BertModel(transformers.BertConfig(**SHAPE))
        )
    assert refusal(folder, "transformers") is None
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    del weights[lost := next(name for name in sorted(weights) if ".0." in name)]
    safetensors.torch.save_file(weights, path)
    assert lost in refusal(folder, "transformers")
    os.truncate(path, path.stat().st_size - 1)
    assert "cut short" in refusal(folder, "vllm")


def test_a_pull_never_runs_a_models_own_code(folder, tmp_path):
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    assert "trust_remote_code" in refusal(folder, "transformers")
    assert refusal(folder, "transformers", trust_remote_code=True) is None
    assert not (tmp_path / "ran").exists()


def write_gguf(path, architecture, metadata=None, tensor="blk.0.attn_q.weight"):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    if tensor:
        writer.add_tensor(tensor, np.zeros((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_llama_cpp_is_asked_about_a_gguf_file(tmp_path):
    write_tiny_gguf(whole := tmp_path / "tiny.gguf", "plain")
    assert refusal(whole, "llamacpp") is None
    assert "unknown model architecture" in refusal(write_gguf(tmp_path / "a", "new"), "llamacpp")
    (tmp_path / "b").write_bytes(whole.read_bytes().replace(b"blk.0.attn_q.", b"blk.0.attn_x."))
    assert "blk.0.attn_q.weight" in refusal(tmp_path / "b", "llamacpp")
    os.truncate(whole, whole.stat().st_size - 100)
    assert "cut short" in refusal(whole, "llamacpp")


@pytest.mark.parametrize(
    ("contents", "said"),
    [
        (("eagle3",), "a draft model"),
        (("dflash",), "a draft model"),
        (("qwen35", {"qwen35.nextn_predict_layers": 1}, "blk.32.attn_q.weight"), "a draft model"),
        (("llama", {"general.type": "adapter"}), "a LoRA adapter"),
        (("clip",), "a projector"),
        (("llama", {"general.type": "imatrix"}), "an importance matrix"),
        (("llama", {}, None), "only a vocabulary"),
    ],
)
@pytest.mark.parametrize("engine", ["native", "llama-server"])
def test_what_only_goes_with_a_model_is_refused_under_any_name(tmp_path, engine, contents, said):
    assert said in refusal(write_gguf(tmp_path / "m.gguf", *contents), engine, "load")


def test_a_model_that_includes_its_draft_head_is_a_model(tmp_path):
    path = write_gguf(tmp_path / "m-MTP.gguf", "qwen35", {"qwen35.nextn_predict_layers": 1})
    assert refusal(path, "llama-server") is None
