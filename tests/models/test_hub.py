"""Repositories, fetched by the real client in a process that is pointed at a fake hub."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.fake_hub import FakeHub
from tests.support.tiny_gguf import write_tiny_gguf
from tests.support.tiny_transformers import edit_json, llamacpp_logits, split_gguf
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, ModelNotFound, Unavailable
from tokenrig.engines.prepare import prepare_in_child, run_in_child
from tokenrig.models.prepare import prepare
from tokenrig.models.progress import Progress


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = FakeHub()
    hub.repositories["o/m-GGUF"] = {
        f"m-{kind}.gguf": f"GGUF {kind}".encode() for kind in ("Q4_K_M", "Q8_0", "F16")
    }
    for name, value in hub.variables(tmp_path / "hf").items():
        monkeypatch.setenv(name, value)
    yield hub
    hub.stop()


def fetch(source):
    return asyncio.run(prepare_in_child(ModelSettings(source)))


def contents(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("selector", "kind"), [("", "Q4_K_M"), (":Q8_0", "Q8_0"), (":m-F16.gguf", "F16")]
)
def test_only_the_chosen_gguf_file_is_downloaded(hub, selector, kind):
    files = fetch(f"o/m-GGUF{selector}")
    assert Path(files.gguf).read_text() == f"GGUF {kind}"
    assert files.original is None
    assert hub.downloads == [f"m-{kind}.gguf"]


@pytest.mark.parametrize("hub_lists_sizes", [True, False])
def test_a_download_reports_its_bytes(hub, hub_lists_sizes):
    hub.lists_sizes, reports = hub_lists_sizes, []
    asyncio.run(prepare_in_child(ModelSettings("o/m-GGUF:F16"), reports.append))
    assert reports[-1] == Progress("downloading", 8, 8)


def test_a_split_model_in_a_subfolder_is_fetched_whole_and_loads(hub, llama, tmp_path):
    whole = prepare(str(llama)).gguf
    split_gguf(whole, tmp_path / "split" / "m-Q6_K.gguf")
    hub.repositories["o/m-GGUF"] |= contents(tmp_path / "split", "Q6_K/")
    assert np.array_equal(llamacpp_logits(fetch("o/m-GGUF:Q6_K").gguf), llamacpp_logits(whole))


def test_a_safetensors_repository_is_converted_and_later_starts_ask_nothing(hub, llama):
    hub.repositories["o/m"] = contents(llama) | {"pytorch_model.bin": b"x", "model.py": b"x"}
    files = fetch("o/m")
    assert sorted(hub.downloads) == sorted(contents(llama))
    assert Path(files.gguf).read_bytes() == Path(prepare(str(llama)).gguf).read_bytes()

    hub.requests.clear()
    assert fetch("o/m") == files
    assert hub.requests == []


def test_a_download_that_was_deleted_is_fetched_again(hub, tmp_path):
    fetch("o/m-GGUF")
    shutil.rmtree(tmp_path / "hf")
    assert Path(fetch("o/m-GGUF").gguf).is_file()


def test_offline_the_hubs_own_cache_serves_what_it_has(hub, cache):
    files = fetch("o/m-GGUF:Q8_0")
    shutil.rmtree(cache)
    hub.stop()
    assert fetch("o/m-GGUF:Q8_0") == files
    with pytest.raises(Unavailable, match=r"Cannot download o/m-GGUF.*Check the network"):
        fetch("o/m-GGUF:F16")


def test_an_interrupted_download_is_not_taken_for_a_finished_one(hub, llama):
    hub.repositories["o/m"] = contents(llama) | {"model.safetensors": None}
    with pytest.raises(ModelNotFound):
        fetch("o/m")
    hub.repositories["o/m"] = contents(llama)
    assert Path(fetch("o/m").gguf).is_file()


def test_another_architecture_is_refused_before_its_weights_are_downloaded(hub, llama):
    edit_json(llama / "config.json", model_type="gemma")
    hub.repositories["o/m"] = contents(llama)
    with pytest.raises(InvalidInput, match="'gemma' architecture"):
        fetch("o/m")
    assert "model.safetensors" not in hub.downloads


def test_once_it_is_here_for_transformers_the_same_refusal_needs_no_network(hub, llama):
    edit_json(llama / "config.json", model_type="gemma")
    hub.repositories["o/m"] = contents(llama)
    asyncio.run(prepare_in_child(ModelSettings("o/m", "transformers")))
    hub.requests.clear()
    with pytest.raises(InvalidInput, match="'gemma' architecture"):
        fetch("o/m")
    assert hub.requests == []


def test_a_small_file_that_is_cut_is_fetched_again_and_one_that_is_edited_stays(hub, llama):
    hub.repositories["o/m"] = contents(llama)
    folder = Path(fetch("o/m").original)
    (folder / "tokenizer.json").write_text('{"version": ')
    edit_json(folder / "generation_config.json", temperature=0.5)
    edited = (folder / "generation_config.json").read_bytes()
    fetch("o/m")
    assert contents(folder) == contents(llama) | {"generation_config.json": edited}


def test_an_update_that_fails_leaves_the_revision_that_worked(hub, tmp_path):
    def update():
        return asyncio.run(run_in_child(ModelSettings("o/m", "llama-server"), None, "update"))

    whole = Path(write_tiny_gguf(tmp_path / "tiny.gguf", "plain")).read_bytes()
    hub.repositories["o/m"] = {"m.gguf": whole}
    before = fetch("o/m")
    hub.repositories["o/m"] = {"m.gguf": whole[:-100]}
    with pytest.raises(InvalidInput, match="cut short"):
        update()
    hub.stop()
    with pytest.raises(Unavailable, match="Check the network"):
        update()
    assert fetch("o/m") == before
    # `hf cache prune` goes by these.
    refs = {path.read_text() for path in tmp_path.glob("hf/hub/*/refs/*")}
    assert refs == {Path(before.gguf).parent.name}


def test_an_unknown_name_suggests_the_spelling(hub):
    with pytest.raises(ModelNotFound, match=r"'o/typo'.*Check the spelling"):
        fetch("o/typo")


def test_a_gated_repository_says_how_to_get_in(hub):
    hub.gated.add("o/m-GGUF")
    with pytest.raises(ModelNotFound, match=r"is gated.*HF_TOKEN"):
        fetch("o/m-GGUF")
