import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenrig
from tests.support.tiny_transformers import edit_json, save_model, transformers_logits
from tokenrig.config.machine import cache_folder
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.core.requests import Sampling
from tokenrig.engines.openvino.pipeline import Pipeline
from tokenrig.models.conversions import discard
from tokenrig.models.leftovers import sweep
from tokenrig.models.openvino.prepare import prepare_graph, read_export
from tokenrig.models.openvino.shape import read_shape

PROMPT = list(range(10, 110))
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path / "cache"))


def prepared(folder, weights=None):
    return Path(prepare_graph(str(folder), weights, lambda _: None).graph)


def worst_error(graph, original):
    """Between the logprobs of a sampled reply, and transformers' for the same tokens."""
    pipeline = Pipeline(graph, ModelSettings("tiny", weights="f32", cache_type="f32"), 1, 256)
    handle = pipeline.add(PROMPT, Sampling(), limit=24, scored=True)
    while pipeline.busy:
        pipeline.step()
    tokens, logprobs = zip(*handle.read(), strict=True)
    rows = transformers_logits(original, [*PROMPT, *tokens])[len(PROMPT) - 1 : -1]
    expected = rows[np.arange(24), tokens] - np.log(np.exp(rows).sum(axis=1))
    return np.abs(expected - logprobs).max()


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "shard_size": "50KB"}),
        ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "head_dim": 32}),
        ("qwen2", {"rope_parameters": SCALED | {"rope_type": "yarn"}, "num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 32, "dtype": "bfloat16"}),
    ],
)
def test_each_architecture_computes_what_transformers_does(tmp_path, model_type, options):
    folder = save_model(tmp_path / "model", model_type, **options)
    assert worst_error(prepared(folder, "f32"), folder) < 1e-3


def test_narrower_weights_are_smaller_and_stay_close(tmp_path):
    folder, sizes = save_model(tmp_path / "model"), []
    for weights, bound in (("f16", 0.01), ("bf16", 0.08), ("q8_0", 0.2), ("q4_0", 1.2)):
        graph = prepared(folder, weights)
        assert worst_error(graph, folder) < bound
        sizes.append((graph / "openvino_model.bin").stat().st_size)
    assert sizes[1] > sizes[2] > sizes[3]


def test_a_conversion_is_kept_until_its_source_changes_or_is_removed(tmp_path):
    folder = save_model(tmp_path / "model")
    first = prepared(folder)
    assert prepared(folder) == first
    edit_json(folder / "config.json", rms_norm_eps=1e-4)
    assert prepared(folder) != first
    shutil.copytree(first, first.with_suffix(".partial"))
    sweep()
    assert discard(str(folder), []) > 0
    assert {path.suffix for path in (cache_folder() / "converted").iterdir()} <= {".lock"}


@pytest.mark.parametrize(
    ("file", "damage"),
    [("openvino_model.bin", "zeroed"), ("openvino_model.xml", "cut"), ("shape.json", "deleted")],
)
def test_a_damaged_conversion_is_made_again(llama, file, damage):
    graph = prepared(llama, "f32")
    whole = (graph / file).read_bytes()
    if damage == "deleted":
        (graph / file).unlink()
    else:
        (graph / file).write_bytes(bytes(len(whole)) if damage == "zeroed" else whole[:-9])
    assert worst_error(prepared(llama, "f32"), llama) < 1e-3
    assert read_shape(graph).context == 256


@pytest.mark.parametrize("model_type", ["phi3", "qwen3_moe", "gemma3_text"])
def test_another_architecture_gets_the_line_that_exports_it(tmp_path, model_type):
    folder = save_model(tmp_path / "model")
    edit_json(folder / "config.json", model_type=model_type)
    message = f"'{model_type}' architecture.*optimum-cli export openvino --model {folder} "
    with pytest.raises(CannotRun, match=message):
        prepared(folder)


@pytest.fixture
def export(tmp_path):
    original, export = save_model(tmp_path / "model"), tmp_path / "export"
    shutil.copytree(original, export, ignore=shutil.ignore_patterns("*.safetensors"))
    return shutil.copytree(prepared(original, "f32"), export, dirs_exist_ok=True)


def test_auto_runs_an_export_and_refuses_what_the_engine_lacks(export, tmp_path):
    assert worst_error(prepared(export), tmp_path / "model") < 1e-3
    with tokenrig.Client() as client:
        reply = client.chat(str(export), "hello", max_tokens=3, ignore_eos=True)
        assert reply.usage.output_tokens == 3
        with pytest.raises(InvalidInput, match="openvino engine can't bias"):
            client.chat(str(export), "hello", logit_bias={5: 1})


def test_an_export_that_is_damaged_or_given_weights_is_refused(export):
    with pytest.raises(InvalidInput, match="format already"):
        prepared(export, "q4_0")
    for name in ("openvino_model.bin", "openvino_model.xml"):
        os.truncate(export / name, 100)
        with pytest.raises(InvalidInput, match="Export it again"):
            prepared(export)
    assert not list(cache_folder().glob("converted/*.partial"))


LONG = {"long_factor": [4.0], "short_factor": [1.0]}
FIRST = {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"n_positions": 256}, 256),
        ({"max_seq_len": 256}, 256),
        ({"seq_length": 256, "rope_scaling": None}, 256),
        ({"max_position_embeddings": 256, "rope_parameters": LLAMA3}, 256),
        ({"max_position_embeddings": 256, "rope_parameters": LONG}, 256),
        ({"max_position_embeddings": 256, "rope_parameters": LONG | FIRST}, 64),
        ({"max_position_embeddings": 256, "rope_scaling": LONG | {"type": "su"}} | FIRST, 64),
    ],
)
def test_an_exports_context_ends_where_requests_would_change_each_other(tmp_path, config, context):
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = read_export(tmp_path)
    assert (found.context, bool(found.notes)) == (context, context == 64)


def test_an_exports_limit_reaches_the_worker_and_the_user(export):
    assert read_shape(prepared(export)).context > 64
    edit_json(export / "config.json", rope_parameters=LONG | FIRST)
    files = prepare_graph(str(export), None)
    assert read_shape(Path(files.graph)).context == 64
    assert "limited to 64 tokens" in files.notes[-1]
    edit_json(export / "config.json", without=["max_position_embeddings"])
    with pytest.raises(InvalidInput, match="lacks max_position_embeddings"):
        prepared(export)


def test_telemetry_is_never_loaded(tmp_path):
    code = (
        "import os, sys, tokenrig.engines.openvino.worker, tokenrig.models.openvino.writer\n"
        "print([name for name, module in sys.modules.items() if module and "
        "name.startswith(('openvino_telemetry', 'openvino.tools.ovc'))])"
    )
    # Opted out here too, so that nothing is sent if this test ever fails.
    environment = os.environ | {"HOME": str(tmp_path), "OPENVINO_TELEMETRY_OPTOUT": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"[]\n"
    assert not (tmp_path / "intel").exists()
