"""The admin API. What it shares with cortex.cpp's routes is tested further in tests/compat."""

from pathlib import Path
from urllib.parse import quote

import jsonschema
import pytest

from tests.support.caches import new_cache
from tests.support.fake_hub import FakeHub
from tests.support.server import Server, wait_until
from tests.support.tiny_gguf import write_tiny_gguf

NAME = "owner/tiny:Q4"


class AdminApi:
    """Checks each exchange against the server's OpenAPI document."""

    def __init__(self, server):
        self._server = server
        self._document = server.ask("/openapi.json").json()

    def post(self, action, **body):
        return self._ask("POST", f"/admin/models/{action}", body)

    def show(self, name):
        return self._ask("GET", "/admin/models/{id}", name=name)

    def delete(self, name):
        return self._ask("DELETE", "/admin/models/{id}", name=name)

    def names(self):
        return [model["id"] for model in self._ask("GET", "/admin/models").json()["models"]]

    def ended_pull(self, name):
        wait_until(lambda: self.show(name).json()["pull"]["status"] != "running")
        return self.show(name).json()["pull"]

    def _ask(self, method, path, body=None, name=""):
        answer = self._server.ask(path.format(id=quote(name)), body, method=method)
        operation = self._document["paths"][path][method.lower()]
        ok = answer.status == 200
        self._check(answer.json(), operation["responses"]["200" if ok else "default"])
        if ok and body is not None:
            self._check(body, operation["requestBody"])
        return answer

    def _check(self, value, described):
        schema = described["content"]["application/json"]["schema"]
        whole = schema | {"components": self._document["components"]}
        jsonschema.Draft202012Validator(whole).validate(value)


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return write_tiny_gguf(tmp_path_factory.mktemp("models") / "tiny.gguf", "plain")


@pytest.fixture(scope="module")
def api(gguf, tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("server"), FakeHub()
    hub.repositories["o/m"] = {"m.gguf": Path(gguf).read_bytes()}
    hub.repositories["o/large"] = {"large.gguf": b"GGUF" + bytes(24 * 2**20)}
    hub.stalled.add("large.gguf")
    config = f"""
    [models."{NAME}"]
    source = "{gguf}"
    aliases = ["short"]
    [models.broken]
    source = "absent.gguf"
    """
    places = {"TOKENRIG_HOME": str(folder / "home"), "TOKENRIG_CACHE": new_cache(folder / "cache")}
    try:
        with Server(config=config, **places, **hub.variables(folder / "hf")) as server:
            yield AdminApi(server)
    finally:
        hub.stop()


def test_the_settings_of_a_load_last_until_the_model_is_unloaded(api):
    loaded = api.post("load", model="short", context=256, slots=2).json()
    assert loaded == {"message": f"{NAME} is loaded.", "model": NAME, "ignored": []}
    entry = api.show(NAME).json()
    assert (entry["state"], entry["max_model_len"], entry["slots"]) == ("loaded", 256, 2)

    again = api.post("load", model=NAME, context=128, slots=2).json()
    assert again["ignored"] == ["context"]
    assert "keeps the context that" in again["warning"]

    assert [api.post("unload", model="short").status for _ in range(2)] == [200, 200]
    entry = api.show("short").json()
    assert (entry["state"], entry["max_model_len"]) == ("unloaded", None)


def test_a_failed_load_is_a_503_and_its_settings_are_not_kept(api):
    failed = api.post("load", model="broken", context=64)
    assert (failed.status, failed.error["code"]) == (503, "load_failed")
    assert api.show("broken").json()["max_model_len"] is None


def test_a_model_is_pulled_updated_and_deleted(api):
    assert api.post("pull", model="o/m", name="my/model").json()["task"]["id"] == "my/model"
    assert api.ended_pull("my/model")["status"] == "completed"
    assert api.post("update", model="my/model").status == 200
    update = api.ended_pull("my/model")
    assert (update["status"], update["updated"]) == ("completed", False)
    assert api.delete("my/model").status == 200
    assert api.names() == [NAME, "broken"]


def test_a_pull_is_cancelled(api):
    api.post("pull", model="o/large")
    assert api.show("o/large").json()["state"] == "pulling"
    assert [api.post("cancel", model="o/large").status for _ in range(2)] == [200, 404]
    assert api.show("o/large").status == 404


def test_a_model_may_have_the_name_of_an_action(api, gguf):
    assert api.post("import", model="load", path=gguf).status == 200
    assert api.show("load").json()["origin"] == "imported"
    assert api.delete("load").status == 200


def test_a_path_with_no_model_is_not_imported(api):
    answer = api.post("import", model="new", path="absent.gguf")
    assert (answer.status, api.show("new").status) == (400, 404)
    assert "no file or folder" in answer.error["message"]


@pytest.mark.parametrize(
    ("action", "body", "status", "param"),
    [
        ("load", {"model": "absent"}, 404, "model"),
        ("unload", {"model": "absent"}, 404, "model"),
        ("update", {"model": "absent"}, 404, "model"),
        ("load", {"model": NAME, "slots": 0}, 400, "slots"),
        ("load", {"model": NAME, "ctx_len": 64}, 400, "ctx_len"),
        ("load", {"model": NAME, "engine": "native"}, 400, "engine"),
        ("load", {"model": NAME, "command": ["true"]}, 400, "command"),
        ("pull", {"model": "o/m", "trust_remote_code": True}, 400, "trust_remote_code"),
    ],
)
def test_a_refusal_names_its_field_and_changes_nothing(api, action, body, status, param):
    answer = api.post(action, **body)
    assert (answer.status, answer.error["param"]) == (status, param)
    assert api.names() == [NAME, "broken"]
    assert api.show(NAME).json()["state"] == "unloaded"
