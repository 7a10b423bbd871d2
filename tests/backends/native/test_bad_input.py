"""Whatever is wrong with a file or a batch is found in Python, before any kernel runs."""

import contextlib
import os
import random
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.backends.native.models import VOCABULARY, all_logits, native, same_bits, write_model
from tests.inference.rig import Rig
from tokenrig.backends.backend import Slice
from tokenrig.backends.native.prepare import prepare_native
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.models.conversions import discard


def prepared(path, **options):
    return prepare_native(ModelSettings(str(path), "native", **options))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shapes": {"blk.1.attn_k": (64, 64)}}, r"blk.1.attn_k.weight has the shape \(64, 64\)"),
        ({"shapes": {"blk.0.ffn_up": (128, 64)}}, "blk.0.ffn_up.weight has the shape"),
        ({"shapes": {"output": (VOCABULARY - 1, 64)}}, "output.weight has the shape"),
        ({"shapes": {"output_norm": (2, 64)}}, "output_norm.weight has the shape"),
        ({"shapes": {"token_embd": (9, 64), "output": None}}, "token"),
        ({"settings": {"embedding_length": 96}}, "token_embd.weight has the shape"),
        ({"settings": {"attention.head_count_kv": 4}}, "6 heads can't share 4"),
        ({"settings": {"attention.head_count": 0}}, "head_count = 0"),
        ({"settings": {"block_count": 2**30}}, "block_count"),
        ({"settings": {"block_count": "two"}}, "block_count = 'two'"),
        ({"settings": {"rope.freq_base": 0.0}}, "rotary base"),
        ({"settings": {"attention.layer_norm_rms_epsilon": float("nan")}}, "epsilon = nan"),
        ({"architecture": "qwen3moe", "settings": {"expert_used_count": 4}}, "expert_used_count"),
        (
            {"architecture": "gemma3", "settings": {"attention.sliding_window_pattern": [1]}},
            "lists 1",
        ),
    ],
    ids=str,
)
def test_an_inconsistent_file_is_damaged(tmp_path, changes, words):
    with pytest.raises(InvalidInput, match=f"m.gguf.*{words}") as raised:
        prepared(write_model(tmp_path / "m.gguf", **changes))
    assert not isinstance(raised.value, CannotRun)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "mamba"}, "the 'mamba' architecture"),
        ({"architecture": "__init__"}, "architecture"),
        ({"types": ["TQ2_0"], "width": 256, "heads": 16}, "TQ2_0 weights"),
        ({"head": 24, "heads": 4}, "heads of 24"),
        ({"width": 80, "types": ["F16"]}, "80 inputs"),
        ({"settings": {"expert_count": 8}}, "expert_count = 8"),
        ({"settings": {"context_length": None}}, "no setting llama.context_length"),
        ({"settings": {"pooling_type": 3}}, "embeddings"),
        ({"settings": {"rope.dimension_count": 8}}, "rope.dimension_count = 8"),
        ({"settings": {"rope.scaling.type": "longrope"}}, "longrope"),
        ({"settings": {"attention.scale": 0.5}}, "the setting 'llama.attention.scale'"),
        ({"settings": {"attention.head_count_kv": [1, 2]}}, "for each layer"),
        ({"shapes": {"blk.0.attn_sinks": (6,)}}, "the tensor 'blk.0.attn_sinks.weight'"),
        ({"shapes": {"blk.1.attn_q": None}}, "no tensor blk.1.attn_q.weight"),
    ],
    ids=str,
)
def test_what_the_engine_would_compute_wrongly_is_left_to_another(tmp_path, changes, words):
    with pytest.raises(CannotRun, match=words):
        prepared(write_model(tmp_path / "m.gguf", **changes))


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3moe"])
def test_a_spoiled_header_is_refused_or_runs(tiny_models, tmp_path, architecture):
    whole, chance = Path(tiny_models[architecture]).read_bytes(), random.Random(0)
    header = gguf.GGUFReader(tiny_models[architecture]).data_offset
    # Most of a header is names, and a change to any other byte is the more telling.
    places = [at for at in range(header) if whole[at] and not 45 < whole[at] < 123]
    ran = 0
    for number in range(80):
        spoiled, path = bytearray(whole), tmp_path / f"{number}.gguf"
        spoiled[chance.choice(places)] = chance.choice([0, 1, 2, 3, 8, 16, 32, 64, 255])
        path.write_bytes(spoiled)
        with contextlib.suppress(InvalidInput), native(path) as backend:
            ran += len(backend.forward([Slice(0, 0, [0, backend.vocabulary_size - 1], True)]))
        discard(str(path), [])
        path.unlink()
    assert 0 < ran < 60


@pytest.mark.parametrize(
    "batch",
    [
        [Slice(0, 0, [VOCABULARY], True)],
        [Slice(0, 0, [-1], True)],
        [Slice(0, 1, [1], True)],
        [Slice(99, 0, [1], True)],
        [Slice(0, 0, [], True)],
        [Slice(0, 0, [1], True, 1)],
        [Slice(0, 0, [1] * 301, False)],
        [Slice(0, 0, [1] * 300, True, 299)],
        [Slice(0, 0, [1] * 300, False), Slice(1, 0, [1] * 300, False)],
        [Slice(0, 0, [1], True), Slice(0, 0, [1], True)],
        [],
    ],
)
def test_a_batch_that_does_not_fit_is_refused(tiny_models, batch):
    with (
        native(tiny_models["llama"], context=300) as backend,
        pytest.raises(ValueError, match="fit"),
    ):
        backend.forward(batch)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen3moe"])
def test_nan_fails_its_own_request_and_no_other(tmp_path, architecture):
    path = write_model(tmp_path / "m.gguf", architecture)
    table = gguf.GGUFReader(path, "r+").get_tensor(0)
    table.data[7].view(np.uint8)[:] = 0xFF
    table.data.flush()
    with native(path) as backend:
        clean = all_logits(backend, [20, 21, 22], seq_id=1)
        assert np.isnan(all_logits(backend, [20, 7, *range(20, 60)])[-1]).all()
        backend.truncate(0, 0)
        assert same_bits(backend.forward([Slice(0, 0, [20, 21, 22], True)])[0], clean[-1])
    with native(path) as backend:
        rig = Rig(backend, 1024, slots=4, batch_tokens=64)
        good, bad = rig.ask([20, 21], logit_bias={7: -100}), rig.ask([20, 7, 21])
        rig.finish()
    assert good.done
    assert bad.failure.code == "invalid_logits"


def test_a_cache_that_cannot_be_written_leaves_the_file_to_another_engine(
    tiny_models, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path / "file"))
    with pytest.raises(CannotRun, match=r"Cannot write.*TOKENRIG_CACHE"):
        prepared(tiny_models["llama"])


@pytest.mark.parametrize("damage", ["zeroed unseen", "one byte", "cut", "tokenizer gone"])
def test_a_damaged_packed_copy_is_made_again(tmp_path, damage):
    path = write_model(tmp_path / "m.gguf", "qwen3moe")
    packed = Path(prepared(path).packed)
    made = {file: file.read_bytes() for file in packed.iterdir()}
    weights = packed / "weights.bin"
    whole, status = made[weights], weights.stat()
    if damage == "zeroed unseen":
        weights.write_bytes(bytes(len(whole)))
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif damage == "one byte":
        weights.write_bytes(whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
        os.utime(weights, ns=(0, 0))
    elif damage == "cut":
        weights.write_bytes(whole[:-1])
    else:
        (packed / "tokenizer.json").unlink()
    assert Path(prepared(path).packed) == packed
    assert {file: file.read_bytes() for file in packed.iterdir()} == made


def test_a_packed_copy_that_was_only_touched_is_kept(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    weights = Path(prepared(path).packed, "weights.bin")
    os.utime(weights, ns=(0, 0))
    prepared(path)
    assert weights.stat().st_mtime_ns == 0


def test_removing_a_model_removes_its_packed_weights(tmp_path):
    path = write_model(tmp_path / "m.gguf")
    packed = Path(prepared(path).packed)
    assert discard(path, []) > Path(path).stat().st_size // 2
    assert not packed.exists()
    assert Path(path).exists()
