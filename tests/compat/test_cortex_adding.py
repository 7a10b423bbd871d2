"""Pulls from a fake hub, by real servers."""

import json
import signal

import psutil
import pytest

from tests.support.caches import new_cache
from tests.support.cortex import Admin
from tests.support.fake_hub import FakeHub
from tests.support.server import Server, wait_until
from tests.support.tiny_gguf import write_tiny_gguf
from tests.support.tiny_transformers import edit_json, save_model

LARGE = b"GGUF" + bytes(24 * 2**20)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_tiny_gguf(folder / "tiny.gguf", "plain")
    save_model(folder / "llama")
    return folder


@pytest.fixture(scope="module")
def hub(files):
    hub = FakeHub()
    llama = {path.name: path.read_bytes() for path in (files / "llama").iterdir()}
    config = json.loads(llama["config.json"]) | {"model_type": "gemma"}
    hub.repositories = {
        "o/llama": llama,
        "o/gemma": llama | {"config.json": json.dumps(config).encode()},
        "o/m-GGUF": {"m-Q4_K_M.gguf": (files / "tiny.gguf").read_bytes()},
        "o/large": {"large.gguf": LARGE},
    }
    hub.stalled.add("large.gguf")
    yield hub
    hub.stop()


def start(hub, folder, *arguments, config=None):
    places = {"TOKENRIG_HOME": str(folder / "home"), "TOKENRIG_CACHE": new_cache(folder / "cache")}
    return Server(*arguments, config=config, **places, **hub.variables(folder / "hf"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def admin(hub, folder, files):
    config = f'[models.first]\nsource = "{files}/tiny.gguf"\naliases = ["other"]'
    with start(hub, folder, "--log-format", "json", config=config) as server:
        yield Admin(server)


def half_made(folder):
    return [p for p in folder.rglob("*") if p.suffix in (".incomplete", ".partial", ".unfinished")]


def pull_halfway(admin, folder):
    task = admin.post("pull", model="o/large").json()["task"]
    wait_until(lambda: admin.entry("o/large")["pull"]["done"])
    wait_until(lambda: any(path.stat().st_size >= 10 * 2**20 for path in half_made(folder)))
    return task


def test_a_pulled_model_needs_no_network_and_deleting_frees_what_was_made(admin, hub, folder):
    assert admin.complete("o/llama").status == 404
    assert not any("o/llama" in path for path in hub.requests)
    task = admin.pulled("o/llama")
    assert (task["status"], task["stage"], task["done"]) == (
        "completed",
        "converting",
        task["total"],
    )
    hub.requests.clear()
    assert admin.complete("o/llama").status == 200
    assert admin.pulled("o/llama", id="twin")["status"] == "completed"
    assert hub.requests == []

    (converted,) = folder.glob("cache/converted/*.gguf")
    assert admin.delete("twin").status == 200
    assert converted.exists()
    assert "Hugging Face cache" in admin.delete("o/llama").json()["message"]
    assert (admin.workers(), admin.complete("o/llama").status) == (set(), 404)
    # The kernels are the machine's, not the model's.
    left = [file for file in folder.glob("cache/*/*") if file.parent.name != "kernels"]
    assert {file.suffix for file in left} <= {".lock"}
    assert list(folder.glob("hf/**/model.safetensors"))


def test_after_an_update_requests_get_the_new_revision(admin, hub):
    def update():
        assert admin.post("update", model="o/new").status == 200
        wait_until(lambda: admin.entry("o/new")["pull"]["status"] == "completed")
        assert admin.complete("o/new").status == 200
        return admin.entry("o/new")["max_model_len"]

    files = hub.repositories["o/new"] = dict(hub.repositories["o/llama"])
    admin.pulled("o/new")
    assert admin.complete("o/new").status == 200
    workers = admin.workers()
    assert (update(), admin.workers()) == (256, workers)
    config = json.loads(files["config.json"]) | {"max_position_embeddings": 128}
    files["config.json"] = json.dumps(config).encode()
    hub.downloads.clear()
    assert (update(), hub.downloads) == (128, ["config.json"])
    assert admin.post("update", model="first").error["code"] == "not_downloaded"
    assert admin.delete("o/new").status == 200


def test_a_pull_stores_an_engine_only_if_one_is_named(admin):
    for engine in (None, "native", "llamacpp"):
        assert admin.pulled("o/m-GGUF", id="named", engine=engine)["status"] == "completed"
        assert admin.entry("named")["engine"] == (engine or "auto")
        assert admin.complete("named").status == 200
        assert admin.entry("named")["engine"] == (engine or "native")
        assert admin.delete("named").status == 200


def test_a_model_that_cannot_be_converted_is_readied_for_transformers(admin, hub, folder):
    assert admin.pulled("o/gemma")["status"] == "completed"
    assert list(folder.glob("hf/**/models--o--gemma/**/model.safetensors"))
    assert admin.entry("o/gemma")["engine"] == "auto"
    again = admin.post("pull", model="o/gemma", engine="llama-cpp").json()
    assert "keeps its engine: auto" in again["warning"]
    assert admin.delete("o/gemma").status == 200


def test_a_conversion_at_a_load_is_logged_in_the_logs_format(admin, files):
    assert admin.post("start", model="folder", model_path=str(files / "llama")).status == 200
    wait_until(lambda: "llama: 100%" in admin.server.log)
    lines = admin.server.log.splitlines()
    converting = [json.loads(line)["message"] for line in lines if "Converting" in line]
    assert converting[-1] == f"Converting {files}/llama: 100%"
    assert admin.delete("folder").status == 200


def test_a_pull_shows_its_progress_is_not_served_and_can_be_cancelled(admin, hub, folder):
    task = pull_halfway(admin, folder)
    entry = admin.entry("o/large")
    assert (entry["state"], entry["pull"]["stage"]) == ("pulling", "downloading")
    assert 0 < entry["pull"]["done"] < entry["pull"]["total"] == len(LARGE)
    assert "still being pulled" in admin.complete("o/large").error["message"]
    assert admin.post("start", model="o/large").status == 400
    assert admin.post("pull", model="o/large").json()["task"] == entry["pull"]
    assert admin.post("pull", model="o/llama", id="o/large").error["code"] == "name_in_use"

    cancel = ("DELETE", "/v1/models/pull", {"taskId": task["id"]})
    assert [admin.ask(*cancel).status for _ in range(2)] == [200, 404]
    assert admin.entry("o/large") is None
    assert half_made(folder)

    pull_halfway(admin, folder)
    assert admin.delete("o/large").status == 200
    assert (admin.entry("o/large"), half_made(folder)) == (None, [])


def test_a_failed_pull_says_why_until_it_is_deleted(admin, folder):
    task = admin.pulled("o/typo")
    assert (task["status"], admin.entry("o/typo")["state"]) == ("failed", "failed")
    assert "Check the spelling" in task["error"]["message"]
    assert admin.complete("o/typo").status == 404
    assert [admin.delete("o/typo").status for _ in range(2)] == [200, 404]


def test_an_imported_file_is_never_deleted_and_the_first_model_stays_the_default(admin, files):
    gguf = files / "tiny.gguf"
    assert admin.post("import", model="my/file:1", modelPath=str(gguf)).status == 200
    assert admin.post("import", model="my/file:1", modelPath=str(gguf)).status == 400
    assert admin.complete(None).json()["model"] == "first"
    assert "untouched" in admin.delete("my/file:1").json()["message"]
    assert gguf.exists()
    assert "configuration" in admin.delete("other").error["message"]
    admin.post("stop", model="first")


@pytest.mark.parametrize(
    ("name", "path", "words"),
    [
        ("other", "tiny.gguf", "in use"),
        ("pull", "tiny.gguf", "another route"),
        ("a", "absent.gguf", "no file or folder"),
        ("a", "llama/config.json", "not a GGUF file"),
        ("a", "llama:Q4_K_M", "GGUF"),
    ],
)
def test_a_wrong_import_is_refused(admin, files, name, path, words):
    answer = admin.post("import", model=name, modelPath=str(files / path))
    assert answer.status == 400
    assert words in answer.error["message"]
    assert admin.names() == ["first"]


def test_added_models_are_shared_and_outlast_a_kill_whose_download_is_resumed(hub, files, tmp_path):
    with start(hub, tmp_path) as first:
        admin = Admin(first)
        link = "https://huggingface.co/o/m-GGUF/blob/main/m-Q4_K_M.gguf"
        assert admin.pulled(link, id="pulled")["status"] == "completed"
        for name in ("mine", "taken"):
            admin.post("import", model=name, modelPath=str(files / "llama"))
        pull_halfway(admin, tmp_path)
        children = psutil.Process(first.process.pid).children()
        first.process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, children)))
    assert half_made(tmp_path)

    config = '[models.c]\nsource = "absent.gguf"\naliases = ["taken"]'
    with start(hub, tmp_path, "--context", 64, config=config) as second:
        admin = Admin(second)
        assert admin.names() == ["c", "pulled", "mine"]
        assert admin.entry("taken")["id"] == "c"
        assert admin.complete("pulled").status == 200
        assert admin.entry("pulled")["max_model_len"] == 64
        with start(hub, tmp_path) as third:
            assert Admin(third).delete("pulled").status == 200
            hub.ranges.clear()
            pull_halfway(Admin(third), tmp_path)
            wait_until(lambda: hub.ranges == [10 * 2**20])
        assert admin.names() == ["c", "mine"]
        wait_until(lambda: not admin.workers())

        stored = tmp_path / "home" / "models.json"
        edit_json(stored, format=2)
        newer = stored.read_bytes()
        refused = admin.delete("mine")
        assert (refused.status, admin.names(), stored.read_bytes()) == (500, ["c", "mine"], newer)
        assert "newer tokenrig" in refused.error["message"]


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def test_an_added_model_keeps_its_tool_format(admin, files, folder):
    gguf = str(files / "tiny.gguf")
    assert admin.post("import", model="i", modelPath=gguf, tool_format="xml").status == 400
    assert admin.post("import", model="i", modelPath=gguf, tool_format="rubra").status == 200
    assert admin.pulled(gguf, id="p", tool_format="glm")["status"] == "completed"
    assert admin.post("pull", model="p", tool_format="kimi").error["param"] == "tool_format"
    stored = json.loads((folder / "home" / "models.json").read_text())["models"]
    assert [stored[name]["tool_format"] for name in "ip"] == ["rubra", "glm"]
    assert [admin.delete(name).status for name in "ip"] == [200, 200]
