import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cortex import Admin
from tests.support.server import Server, answer_on, wait_until
from tests.support.tiny_gguf import CONTEXT, write_tiny_gguf
from tokenrig.engines.local.gpu import uses_gpu

NAME = "owner/tiny:Q4"
# What Jan sends with each start.
JAN = {
    "engine": "llama-cpp",
    "ctx_len": 256,
    "ngl": 100,
    "n_parallel": 2,
    "cpu_threads": 1,
    "cont_batching": True,
    "caching_enabled": True,
    "flash_attn": True,
    "cache_type": "f16",
    "use_mmap": True,
    "prompt_template": "{system_message} {prompt}",
}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("models") / "tiny.gguf", "plain")


@pytest.fixture(scope="module")
def running(gguf):
    config = f"""
    [models."{NAME}"]
    source = "{gguf}"
    aliases = ["short"]
    [models.broken]
    source = "absent.gguf"
    [models.remote]
    engine = "openai"
    source = "there"
    base_url = "http://127.0.0.1:9/v1"
    """
    with Server(config=config) as server:
        yield Admin(server)


@pytest.fixture
def admin(running):
    yield running
    running.post("stop", model=NAME)


def test_a_model_starts_with_its_parameters_which_last_until_it_is_stopped(admin):
    assert admin.ask("GET", "/v1/models/status/{id}", id=NAME).status == 400
    started = admin.post("start", model="short", **JAN)
    assert started.status == 200
    assert "prompt_template" in started.json()["warning"]
    assert admin.ask("GET", "/v1/models/status/{id}", id=NAME).status == 200
    data = json.loads(admin.post("modelstatus", model=NAME).json()["model_data"])
    assert (data["context"], data["slots"]) == (256, 2)
    (listed,) = admin.ask("GET", "/inferences/server/models").json()["data"]
    assert (listed["id"], listed["engine"]) == (NAME, "llamacpp")
    assert listed["ram"] > listed["model_size"] > 0
    assert 0 <= time.time() - listed["start_time"] / 1000 < 300

    (worker,) = admin.workers()
    again = admin.post("start", model=NAME, ctx_len=128, n_parallel=2)
    assert again.status == 200
    assert "keeps the ctx_len that" in again.json()["warning"]
    assert admin.post("loadmodel", model=NAME).status == 409
    assert admin.workers() == {worker}

    worker.kill()
    admin.wait_for(NAME, "unloaded")
    assert admin.complete(NAME).status == 200
    assert admin.entry(NAME)["max_model_len"] == 256

    assert [admin.post("stop", model="short").status for _ in range(2)] == [200, 200]
    assert (admin.workers(), admin.entry(NAME)["max_model_len"]) == (set(), None)


@pytest.mark.parametrize("engine", [None, "native"])
@pytest.mark.parametrize("ngl", [0, 100])
def test_without_a_gpu_ngl_does_not_keep_a_model_from_native(admin, gguf, engine, ngl):
    if asyncio.run(uses_gpu("llamacpp")):
        pytest.skip("llama.cpp has a GPU here")
    started = admin.post("start", model="cpu", model_path=gguf, engine=engine, ngl=ngl)
    assert (started.status, admin.entry("cpu")["engine"]) == (200, "native")
    assert ("ngl has no effect" in (started.json().get("warning") or "")) == bool(ngl)
    assert admin.delete("cpu").status == 200


def test_a_file_is_loaded_under_a_new_name_once_however_many_ask(admin, gguf):
    def load(_):
        return admin.post("loadmodel", model="new", llama_model_path=gguf, ngl=32).status

    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(load, range(3))) == [200, 409, 409]
    assert len(admin.workers()) == 1
    chat = {"model": "new", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert admin.ask("POST", "/inferences/server/chat_completion", chat).status == 200
    embedding = admin.ask("POST", "/inferences/server/embedding", {"model": "new", "input": "a"})
    assert embedding.error["code"] == "wrong_task"
    entry = admin.entry("new")
    assert (entry["origin"], entry["max_model_len"]) == ("temporary", CONTEXT)
    assert [admin.post("unloadmodel", model_id="new").status for _ in range(2)] == [200, 409]
    assert admin.delete("new").status == 200
    assert "new" not in admin.names()


def test_a_failed_load_of_a_new_name_leaves_no_entry_even_if_its_client_has_left(admin):
    body = {"model": "ghost", "model_path": "absent.gguf"}
    failed = admin.post("loadmodel", **body)
    assert (failed.status, admin.entry("ghost")) == (500, None)
    assert "no file or folder" in failed.error["message"]

    connection = admin.server.send("/inferences/server/loadmodel", body)
    wait_until(lambda: admin.entry("ghost"), 20)
    connection.close()
    wait_until(lambda: admin.entry("ghost") is None)


def test_a_failed_start_is_shown_and_its_parameters_are_not_kept(admin):
    failed = admin.post("start", model="broken", ctx_len=64)
    entry = admin.entry("broken")
    assert (failed.status, entry["state"], entry["max_model_len"]) == (400, "unloaded", None)
    assert entry["load_error"] in failed.error["message"]


@pytest.mark.parametrize("ending", ["stop", "delete"])
def test_a_load_that_is_ended_meanwhile_fails_and_leaves_no_worker(admin, gguf, ending):
    starting = admin.server.send("/v1/models/start", {"model": "brief", "model_path": gguf})
    admin.wait_for("brief", "loading")
    ended = admin.post("stop", model="brief") if ending == "stop" else admin.delete("brief")
    assert (ended.status, answer_on(starting).status) == (200, 400)
    assert (admin.workers(), admin.entry("brief")) == (set(), None)


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("start", {"model": "absent"}, 400),
        ("stop", {"model": "absent"}, 400),
        ("loadmodel", {"ctx_len": 64}, 400),
        ("loadmodel", {"model": "absent"}, 500),
        ("loadmodel", {"model": "short", "model_path": "other.gguf"}, 400),
        ("loadmodel", {"model": "a\nb", "model_path": "other.gguf"}, 400),
        ("loadmodel", {"model": "a", "model_path": "~\0"}, 400),
        ("loadmodel", {"model": "a", "model_path": "a.gguf", "engine": "openai"}, 400),
        ("unloadmodel", {"model": NAME}, 409),
        ("unloadmodel", {"model_id": "absent"}, 409),
        ("unloadmodel", {}, 400),
        ("modelstatus", {"model": NAME}, 409),
        ("modelstatus", {"model": "absent"}, 409),
    ],
)
def test_refusals_have_cortexs_statuses(admin, route, body, status):
    assert admin.post(route, **body).status == status
    assert admin.ask("POST", "/inferences/server/loadmodel", b"").status == 400
    assert admin.names() == [NAME, "broken", "remote"]


@pytest.mark.parametrize(
    "parameters",
    [
        {"ctx_len": 1},
        {"ctx_len": "many"},
        {"n_parallel": 0},
        {"n_ubatch": 0, "n_batch": 64},
        {"cache_type": "q3"},
        {"cont_batching": False, "n_parallel": 2},
        {"embedding": True, "model_type": "llm"},
        {"mmproj": "eyes.gguf"},
        {"pre_prompt": "Be brief."},
        {"n_parallel": 2, "model": "remote"},
        {"command": ["true"]},
        {"args": ["--flag"]},
        {"env": {"A": "b"}},
        {"trust_remote_code": True},
        {"base_url": "http://127.0.0.1:9"},
        {"api_key_env": "KEY"},
        {"chat_template": "file.jinja"},
    ],
    ids=str,
)
def test_a_parameter_that_cannot_be_honoured_is_refused_by_name(admin, parameters):
    answer, named = admin.post("start", **{"model": NAME} | parameters), next(iter(parameters))
    assert (answer.status, answer.error["param"]) == (400, named)
    assert named in answer.error["message"]
    assert admin.entry(NAME)["state"] == "unloaded"


def test_an_unknown_field_is_reported_and_the_registered_engine_wins(admin):
    answer = admin.post("start", model="remote", engine="llama-cpp", colour="red")
    assert answer.json()["warning"] == "Unknown, and ignored: colour."
    assert admin.entry("remote")["engine"] == "openai"
    admin.post("stop", model="remote")


def test_engines_are_listed_with_what_they_can_do(admin):
    engines = {engine["id"]: engine for engine in admin.ask("GET", "/v1/engines").json()["data"]}
    assert engines["llamacpp"]["installed"]
    assert "tools" in engines["openai"]["capabilities"]
