import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.caches import new_cache
from tests.support.tiny_transformers import edit_json
from tokenrig.config.settings import ModelSettings
from tokenrig.engines.prepare_process import attempt
from tokenrig.models import conversions_in_use, leftovers
from tokenrig.models.cache import entry, making
from tokenrig.models.prepare import prepare
from tokenrig.models.prune import Needed, prune


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_CACHE", new_cache(tmp_path / "cache"))
    return tmp_path / "cache"


def prepared(source, engine="native", weights=None):
    """Its conversions, as a process leaves them that has ended."""
    files = attempt(ModelSettings(str(source), engine, weights=weights), None).files
    let_go()
    return set(conversions_in_use.conversions_in(files))


def let_go():
    for kind in (".gguf", ".packed", ".openvino"):
        conversions_in_use.hold(kind, [])


def needed(source, weights=None):
    return Needed(str(source), weights, ["native", "llamacpp", "transformers"])


def removed(*models, dry_run=False):
    return {item.path for item in prune(models, dry_run=dry_run) if item.obstacle is None}


def contents(folder):
    return {path for path in folder.rglob("*") if path.suffix != ".lock"}


def test_only_what_a_model_last_used_is_kept(llama, cache, tmp_path):
    only_served = shutil.copy(prepare(str(llama)).gguf, tmp_path / "served.gguf")
    old = prepared(llama) | prepared(only_served)
    edit_json(llama / "config.json", rms_norm_eps=0.1)
    current = prepared(llama)
    old |= prepared(llama, weights="f16") | prepared(llama, "openvino")
    assert sorted(path.suffix for path in old) == [".gguf"] * 2 + [".openvino"] + [".packed"] * 3

    before = contents(cache)
    foreseen = list(prune([needed(llama)], dry_run=True))
    assert ({item.path for item in foreseen}, contents(cache)) == (old, before)
    sizes = {path: path.stat().st_size for path in before if path.is_file()}
    assert list(prune([needed(llama)], dry_run=False)) == foreseen
    freed = (size for path, size in sizes.items() if path in old or path.parent in old)
    assert sum(item.size for item in foreseen) == sum(freed)
    left = {path.stem for path in (cache / "converted").iterdir() if path.suffix != ".lock"}
    assert left == {path.stem for path in current}
    assert only_served.exists()


def test_the_packed_copy_of_a_conversion_that_was_made_again_goes(llama):
    first = prepared(llama)
    next(path for path in first if path.suffix == ".gguf").write_bytes(b"damaged")
    (orphan,) = first - prepared(llama)
    assert (orphan.suffix, removed(needed(llama))) == (".packed", {orphan})


def test_a_model_with_no_record_of_use_keeps_all_of_its_conversions(llama, cache):
    made = prepared(llama)
    shutil.rmtree(cache / "uses")
    assert (removed(needed(llama)), removed()) == (set(), made)


def test_what_is_someones_own_stays(llama, cache, tmp_path):
    named, served = (Path(prepare(str(llama), weights).gguf) for weights in ("f16", "bf16"))
    (link := tmp_path / "link.gguf").symlink_to(named)
    prepared(served, "llamacpp")
    (cache / "converted" / "mine.gguf").write_text("mine")
    (cache / "converted" / "mine.source").write_text("mine")
    entry("converted", "copied", 1, ".gguf").write_text("mine")
    (linked := entry("converted", "linked", 1, ".packed")).symlink_to(llama)
    linked.with_suffix(".source").write_text("gone")
    before = contents(tmp_path)
    assert (removed(needed(link)), contents(tmp_path)) == (set(), before)


def test_work_in_progress_stays_and_what_was_abandoned_goes(llama, tmp_path):
    blobs = tmp_path / "hub" / "models--o--m" / "blobs"
    blobs.mkdir(parents=True)
    ours, theirs = leftovers.partial_of(blobs / "a"), blobs / "b.1234.incomplete"
    for path in (ours, theirs):
        path.write_text("half")
    leftovers.note_download(ours, "o/m")
    converted = Path(prepare(str(llama)).gguf)
    with (
        making(entry("converted", "running", 1, ".gguf")) as scratch,
        FileLock(tmp_path / "hub" / ".locks" / "models--o--m" / "a.lock"),
    ):
        scratch.write_text("half")
        kept = {item.path: item.obstacle for item in prune([], dry_run=False)}
        assert kept == dict.fromkeys((converted, scratch, ours), "a running process uses it")
    let_go()
    assert (removed(), list(blobs.iterdir())) == ({converted, ours}, [theirs])
