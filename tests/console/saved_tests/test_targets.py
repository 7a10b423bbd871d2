import json
import socket

import pytest

from tests.support.console import MARKUP
from tests.support.saved_tests import add_target, add_test
from tests.support.scripted_server import DONE, ScriptedServer, answer, delta, refuse, stream, whole
from tests.support.server import Server
from tests.support.users import bearer
from tokenrig.console.targets.connection_test import plan_connection_test
from tokenrig.console.targets.form import TargetForm, read_form
from tokenrig.console.targets.target import Target, TargetWithSecrets

KEY, HEADER, SIGNATURE = "sk-target-0123456789", "org-secret-4567", "signature-8901"


def with_secrets(team):
    url = f"{team.endpoint.url}/v1?api-version=1&sig={SIGNATURE}"
    return add_target(team.admin, url, "m", key=KEY, headers=f"X-Org: {HEADER}")


def try_it(team, target):
    return team.ann.api("POST", f"/targets/{target}/try")


def test_a_try_sends_one_small_request_with_the_secrets(team, endpoint):
    trial = try_it(team, with_secrets(team))
    (request,) = endpoint.requests
    assert request.path == f"/v1/chat/completions?api-version=1&sig={SIGNATURE}"
    assert (request.headers["authorization"], request.headers["x-org"]) == (f"Bearer {KEY}", HEADER)
    assert (request.body["model"], request.body["max_tokens"]) == ("m", 32)
    assert (trial["ok"], trial["reply"]) == (True, "a b c")
    assert 0 < trial["ttft_ms"] <= trial["latency_ms"]


def test_secrets_are_neither_shown_nor_stored_in_clear(team, endpoint):
    target = with_secrets(team)
    test = add_test(team.admin, target)
    endpoint.script = lambda _: refuse(401, f"Bad {KEY} {HEADER} {SIGNATURE}")
    refused = try_it(team, target)
    assert (refused["cause"], refused["detail"][:7]) == ("http_401", "Bad ***")
    assert "valid key" in refused["remedy"]
    endpoint.script = lambda _: stream(delta(KEY[:9]), delta(KEY[9:], "stop"), DONE)
    pages = ["/console/targets", f"/console/targets/{target}", f"/console/tests/{test}"]
    pages += ["/api/targets", f"/api/tests/{test}/command"]
    seen = [json.dumps([refused, try_it(team, target)]), *map(team.admin.page, pages)]
    seen += [path.read_text("latin-1") for path in team.home.glob("tokenrig.db*")]
    assert not [secret for secret in (KEY, HEADER, SIGNATURE) if secret in "".join(seen)]


def test_an_edit_keeps_the_secrets_that_it_does_not_replace_or_remove(team, endpoint):
    target = with_secrets(team)
    draft = {"url": team.admin.api("GET", f"/targets/{target}")["url"], "model": "n"}
    for change in ({}, {"key": "another-key"}, {"remove": ["key", "headers", "query"]}):
        assert team.admin.api("PUT", f"/targets/{target}", draft | change)["dropped"] == []
        try_it(team, target)
    sent = [
        (r.headers["authorization"], r.headers["x-org"], SIGNATURE in r.path)
        for r in endpoint.requests
    ]
    kept = [(f"Bearer {KEY}", HEADER, True), ("Bearer another-key", HEADER, True)]
    assert sent == [*kept, (None, None, False)]


def test_another_origin_gets_none_of_the_secrets(team):
    target = with_secrets(team)
    with ScriptedServer() as other:
        draft = {"url": other.url, "model": "m"}
        assert team.admin.api("POST", "/targets/try", draft | {"id": target})["ok"]
        changed = team.admin.api("PUT", f"/targets/{target}", draft)
        try_it(team, target)
    assert (changed["dropped"], changed["has_key"]) == (["key", "headers", "query"], False)
    sent = [(r.headers["authorization"], r.headers["x-org"], r.path) for r in other.requests]
    assert sent == 2 * [(None, None, "/v1/chat/completions")]


def test_the_servers_own_keys_are_not_put_into_a_request(monkeypatch):
    """The request is only built: bench would read this variable for this host unasked."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    access = TargetWithSecrets(Target(id="t", name="t", url="https://api.openai.com/v1", model="m"))
    assert KEY.encode() not in plan_connection_test(access).target.post_head


def test_a_served_model_bypasses_the_proxy(monkeypatch):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("http_proxy", "http://proxy.invalid")
    for served in (True, False):
        target = Target(id="t", name="t", url="http://127.0.0.1:8100", model="m", served=served)
        assert (
            plan_connection_test(TargetWithSecrets(target)).target.route.proxy is None
        ) == served


def test_azure_gets_its_own_header_and_names_the_model(team, endpoint):
    path = "/openai/deployments/team/chat/completions?api-version=2024-10-21"
    draft = {"url": endpoint.url + path, "key": KEY, "reasoning_model": True}
    target = team.admin.api("POST", "/targets", draft)
    assert (target["url"], target["name"]) == (endpoint.url + path, "team")
    try_it(team, target["id"])
    (request,) = endpoint.requests
    assert (request.path, request.headers["api-key"]) == (path, KEY)
    assert request.body["max_completion_tokens"] == 32


def test_a_try_finds_the_spelling_that_a_run_would(team, endpoint):
    endpoint.script = lambda r: refuse(400) if "stream_options" in r.body else answer()
    assert try_it(team, team.target)["reply"] == "a b c"


def test_a_bare_azure_host_is_saved_with_its_api():
    access = read_form(TargetForm(url="x.openai.azure.com", model="team"))
    assert access.target.url == "https://x.openai.azure.com/openai/v1"


def test_a_redirect_is_reported_and_not_followed(team, endpoint):
    endpoint.script = lambda _: whole(307, b"", Location=f"{endpoint.url}/elsewhere")
    assert try_it(team, team.target)["cause"] == "http_307"
    assert len(endpoint.requests) == 1


def test_a_closed_port_gives_the_cause_and_a_remedy(team):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        draft = {"url": f"127.0.0.1:{ours.getsockname()[1]}", "model": "m"}
        trial = team.admin.api("POST", "/targets/try", draft)
    assert (trial["ok"], trial["cause"]) == (False, "connect")
    assert "the server is running" in trial["remedy"]


def test_served_models_are_targets_whose_ids_hold_no_port(team, endpoint):
    served = {
        t["id"]: t["endpoint"] for t in team.ann.api("GET", "/targets")["data"] if t["served"]
    }
    assert served == {"served:org~chat": "chat", "served:bge-small": "embeddings"}
    assert try_it(team, "served:org~chat")["reply"] == "a b c"
    test = add_test(team.ann, "served:org~chat", requests=1)
    result = team.ann.ended(team.ann.api("POST", f"/tests/{test}/runs")["id"])
    assert result["status"] == "completed", result["error"]
    assert result["levels"][0]["requests"]["ok"] == 1
    embedding = add_test(team.ann, "served:bge-small")
    line = team.ann.api("GET", f"/tests/{embedding}/command")["line"]
    assert "--endpoint embeddings" in line
    assert line.endswith("--api-key-env TOKENRIG_API_KEY")
    assert team.admin.ask("DELETE", "/api/targets/served:bge-small").status == 409


@pytest.mark.parametrize(
    ("change", "field", "said"),
    [
        ({"url": f"http://me:{KEY}@127.0.0.1"}, "url", "user name or password"),
        ({"url": "ftp://127.0.0.1"}, "url", "http://"),
        ({"model": " "}, "model", "Name the model"),
        ({"key": "sk-é"}, "key", "The key holds"),
        ({"headers": KEY}, "headers", "no colon"),
        ({"headers": "A: 1\na: 2"}, "headers", "twice"),
        ({"headers": "Authorization: x", "key": KEY}, "headers", "The headers and the key"),
        ({"ca_file": "ca.pem"}, "ca_file", "https://"),
    ],
)
def test_a_refusal_names_its_field(team, change, field, said):
    draft = {"url": team.endpoint.url, "model": "m"} | change
    error = team.admin.ask("POST", "/api/targets", draft).error
    assert error["param"] == field
    assert said in error["message"]
    assert KEY not in error["message"]


def test_only_admins_change_targets_or_try_unsaved_ones(team, endpoint):
    draft, one = {"url": endpoint.url, "model": "m"}, f"/api/targets/{team.target}"
    calls = [("POST", "/api/targets"), ("POST", "/api/targets/try"), ("PUT", one), ("DELETE", one)]
    assert {team.ann.ask(*call, draft).status for call in calls} == {403}
    assert endpoint.requests == []


def test_deleting_a_target_says_what_becomes_of_its_tests(team):
    target = add_target(team.admin, team.endpoint.url, MARKUP)
    test = add_test(team.ann, target)
    page = team.admin.page("/console/targets")
    assert "1 test uses it" in page
    assert "<img src=x" not in page
    assert team.admin.api("DELETE", f"/targets/{target}")["tests_left_without"] == 1
    assert "choose another" in team.ann.page(f"/console/tests/{test}")
    assert "Its target is gone" in team.ann.page(f"/console/tests/{test}/edit")
    assert team.ann.ask("POST", f"/api/tests/{test}/runs").error["param"] == "target"


def test_a_test_of_a_served_model_runs_on_another_port_with_another_key(team, endpoint):
    test = add_test(team.admin, "served:org~chat", requests=1)
    config = f'[models."org/chat"]\nengine = "openai"\nbase_url = "{endpoint.url}/v1"\nsource = "m"'
    with Server(config=config, TOKENRIG_HOME=str(team.home), TOKENRIG_ADMIN_KEY=KEY) as second:
        admin = bearer(second, KEY)
        queued = admin.api("POST", f"/tests/{test}/runs")
        assert queued["settings"]["url"] == f"{second.url}/v1/chat/completions"
        assert admin.ended(queued["id"])["status"] == "completed"
