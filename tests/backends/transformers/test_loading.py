"""What is loaded, what is refused, and what memory is asked for."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.backends.transformers.reference import Reference, load, rig_for
from tests.inference.rig import words
from tests.support.tiny_transformers import (
    byte_level_tokenizer,
    edit_json,
    save_model,
    save_tokenizer,
)
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.backends.transformers.checkpoint import Checkpoint
from tokenrig.backends.transformers.device import choose_device
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, InvalidInput, Unavailable
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary

OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tmp_path):
    return save_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "t5"}, "an encoder and a decoder. Use a causal"),
        ({"model_type": "bart"}, "an encoder and a decoder. Use a causal"),
        ({"model_type": "bert"}, "doesn't generate left to right"),
        ({"model_type": "vit"}, "can't run a vit model on text alone"),
        ({"model_type": "unheard-of"}, "doesn't know the model type 'unheard-of'"),
        ({"model_type": ["llama"]}, "doesn't know the model type"),
        ({"model_type": "llama", "hidden_size": "\x1b[2J"}, r"cannot read .*config.json: [ -~]*$"),
    ],
)
def test_what_is_no_causal_model_is_refused(folder, config, said):
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CannotRun, match=said):
        load(folder)


def test_missing_misshapen_or_cut_weights_are_refused_not_made_up(folder):
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    head = weights.pop("lm_head.weight")
    for changed in (weights, weights | {"lm_head.weight": head[:9]}):
        safetensors.torch.save_file(changed, path)
        with pytest.raises(CannotRun, match=r"no weights of the right shape for lm_head\.weight"):
            load(folder)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InvalidInput, match=r"model\.safetensors: .* Fetch it again"):
        load(folder)


def test_a_models_own_code_runs_only_if_trusted(folder, tmp_path, monkeypatch):
    modules, mark, reference = str(tmp_path / "modules"), tmp_path / "ran", Reference(folder)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_json(folder / "config.json", auto_map=classes, attn_implementation="some/kernel")
    assert load(folder).info.slots == 32
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(CannotRun, match="set trust_remote_code = true"):
        load(folder)
    assert not mark.exists()
    rig = rig_for(load(folder, trust_remote_code=True))
    reference.check(rig.answer(words(9, 1), temperature=0))
    assert mark.exists()


def test_weights_keep_their_precision_unless_told_and_are_never_quantized(tmp_path):
    folder = save_model(tmp_path, dtype="bfloat16", shard_size="100KB")
    own, wide = load(folder, device="cpu"), load(folder, device="cpu", weights="f32")
    assert (own.notes, wide.notes) == (("bfloat16 weights on cpu",), ("float32 weights on cpu",))
    assert wide.info.weight_bytes == pytest.approx(2 * own.info.weight_bytes, rel=0.02)
    with pytest.raises(InvalidInput, match="Use f32, f16 or bf16, or the native engine"):
        load(folder, weights="q8_0")


def test_memory_is_claimed_before_it_is_taken(folder, monkeypatch):
    claims = []
    generator = load(
        folder, MemoryBudget(None, lambda size, _: claims.append(size)), cache_tokens=2**20
    )
    pool = sum(layer.nbytes for layer in generator.backend.pool.layers)
    # Two layers of keys and values, in two heads of 16.
    assert pool == 2**20 * 2 * 2 * 2 * 16 * 4
    assert pool < claims[1] - claims[0] < 1.05 * pool

    def refuse(*_):
        raise Unavailable("No room.")

    monkeypatch.setattr(Checkpoint, "model", lambda *_: pytest.fail("It was loaded."))
    with pytest.raises(Unavailable, match="No room"):
        load(folder, MemoryBudget(None, refuse))


def test_sizes_follow_the_settings_and_the_model(folder):
    info = load(folder, slots=3, context=100, cache_tokens=300).info
    assert (info.slots, info.context, info.cache_tokens) == (3, 100, 300)
    assert load(folder).info.context == 256
    with pytest.raises(InvalidInput, match="more than the model's 256 tokens"):
        load(folder, context=257)


def test_end_tokens_come_from_every_file_that_names_one(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8])
    edit_json(folder / "config.json", eos_token_id=9)
    assert load(folder).vocabulary.end_ids == {2, 7, 8, 9}


def test_a_tokenizer_is_built_from_older_files(tmp_path):
    folder, tokenizer = save_model(tmp_path, "gpt2"), byte_level_tokenizer()
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CannotRun, match=r"Add a tokenizer\.json"):
        load(folder)
    tokenizer.model.save(str(folder))
    vocabulary, text = load(folder).vocabulary, "the user said héllo"
    tokens = vocabulary.encode(text, add_start=False)
    assert tokens == tokenizer.encode(text).ids
    assert b"".join(map(vocabulary.piece, tokens)).decode() == text
    assert "<|turn|>" in vocabulary.chat_template


@pytest.mark.parametrize(
    ("pieces", "decoder"),
    [(["a", "##b", "c"], decoders.WordPiece()), (["a", "b</w>", "c</w>"], decoders.BPEDecoder())],
)
def test_tokens_that_mark_word_parts_give_plain_text(tmp_path, pieces, decoder):
    tokenizer = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "a"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoder
    vocabulary = HuggingFaceVocabulary(save_tokenizer(tmp_path, tokenizer))
    assert b"".join(map(vocabulary.piece, range(3))).strip() == b"ab c"


def device_among(monkeypatch, gpus, wanted, *, usable=True):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return str(choose_device(ModelSettings("any", device=wanted)))


@pytest.mark.parametrize(
    ("gpus", "wanted", "chosen"),
    [(0, None, "cpu"), (2, None, "cuda:0"), (2, "cuda:1", "cuda:1"), (2, "cpu", "cpu")],
)
def test_a_gpu_is_used_unless_told_otherwise(monkeypatch, gpus, wanted, chosen):
    assert device_among(monkeypatch, gpus, wanted) == chosen


def test_a_gpu_whose_driver_is_too_old_is_passed_over(monkeypatch):
    assert device_among(monkeypatch, 1, None, usable=False) == "cpu"


@pytest.mark.parametrize(
    ("gpus", "wanted", "said"),
    [
        (2, "cuda:2", "sees 2 such GPU"),
        (0, "cuda", "sees no such GPU"),
        (0, "mps", "sees no such GPU"),
        (2, "cuda:", "Use auto, cpu, cuda"),
        (2, "gpu", "Use auto, cpu, cuda"),
    ],
)
def test_a_device_that_is_not_there_is_refused(monkeypatch, gpus, wanted, said):
    with pytest.raises(InvalidInput, match=said):
        device_among(monkeypatch, gpus, wanted)
