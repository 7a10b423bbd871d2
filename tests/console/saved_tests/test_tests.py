import base64
import re
import shlex
import subprocess

import pytest

from tests.support.console import MARKUP
from tests.support.saved_tests import PNG, add_target, add_test, add_upload
from tests.support.server import TOKENRIG, environment
from tokenrig.console.saved_tests import document as definition
from tokenrig.loadtest.options import Options
from tokenrig.loadtest.result import Result

HELLO = {"role": "user", "text": "Hello"}


def run(visitor, test):
    result = visitor.ended(visitor.api("POST", f"/tests/{test}/runs")["id"])
    assert result["status"] == "completed", result["error"]
    return result


def in_a_shell(line, folder, **variables):
    script = f'tokenrig() {{ {shlex.join(TOKENRIG)} "$@"; }}; {line} --json result.json'
    done = subprocess.run(
        ["sh", "-c", script], cwd=folder, env=environment(**variables), capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return Result.from_json((folder / "result.json").read_text())


def settings_of(visitor, result):
    return Result.from_json(visitor.page(f"/api/runs/{result['id']}")).settings


def test_every_option_of_bench_is_on_the_form_or_deliberately_set_elsewhere(team):
    offered = re.findall(r'name="options\.(\w+)"', team.ann.page("/console/tests/new"))
    assert sorted(offered) == sorted(definition.TestOptions.__struct_fields__)
    assert sorted([*offered, *definition.SET_ELSEWHERE]) == sorted(Options.__struct_fields__)


@pytest.mark.parametrize("option", definition.SET_ELSEWHERE)
def test_options_that_reach_the_server_or_other_hosts_are_refused(team, option):
    body = {"name": "n", "target": team.target, "options": {option: "x"}}
    refusal = team.ann.ask("POST", "/api/tests", body)
    assert refusal.status == 400
    assert option in refusal.error["message"]


@pytest.mark.parametrize(
    ("change", "field", "said"),
    [
        ({"name": " "}, "name", "a name"),
        ({"target": "gone"}, "target", "no such target"),
        ({"webhooks": ["gone"]}, "webhooks", "no such webhook"),
        ({"dataset": "prompts.jsonl"}, "dataset", "no such upload"),
        ({"options": {"concurrency": "a"}}, "options.concurrency", "“Users” 'a' is not"),
        ({"options": {"concurrency": 2, "rate": 3}}, "options.concurrency", "“Requests a second”"),
        ({"options": {"turns": 1.5}}, "options.turns", "options.turns"),
        ({"options": {"slo": ["ttft<1s"]}}, "options.slo", "ttft_p95"),
        ({"options": {"rate": 1, "think_time": 1}}, "options.rate", "“Turns”"),
        ({"options": {"processes": 256_000}}, "options.processes", "cores"),
        ({"options": {"rate": list(range(1, 102))}}, "options.rate", "over 100"),
        ({"options": {"prompt": "a" * 2**20}}, "options.prompt", "over 1 MiB"),
        ({"options": {"extra": {"a": "a" * 2**20}}}, "options.extra", "over 1 MiB"),
        ({"options": {"tokenizer": "gpt2"}}, "options.tokenizer", "only an admin"),
        ({"options": {"extra": {"api_key": "x"}}}, "options.extra", "not encrypted"),
        ({"messages": [{"role": "user"}]}, "messages", "Message 1 is empty"),
        ({"messages": [HELLO, {"role": "assistant", "text": "Hi"}]}, "messages", "last message"),
        ({"messages": [HELLO], "options": {"prompt": "p"}}, "options.prompt", "“Messages”"),
        ({"messages": [HELLO], "options": {"turns": 2}}, "options.turns", "“Messages” holds no"),
    ],
)
def test_a_refusal_comes_at_saving_and_names_its_field(team, change, field, said):
    error = team.ann.ask("POST", "/api/tests", {"name": "n", "target": team.target} | change).error
    assert error["param"] == field
    assert said in error["message"]
    assert "--" not in error["message"]


def test_a_user_may_keep_the_tokenizer_that_an_admin_chose(team):
    test = add_test(team.ann, team.target)
    body = {"name": "n", "target": team.target, "options": {"tokenizer": "cl100k_base"}}
    team.admin.api("PUT", f"/tests/{test}", body)
    assert team.ann.api("PUT", f"/tests/{test}", body | {"name": "kept"})["name"] == "kept"
    other = body | {"options": {"tokenizer": "gpt2"}}
    assert team.ann.ask("PUT", f"/api/tests/{test}", other).status == 403


def test_a_test_is_its_owners_to_see_copy_and_delete(team):
    test = add_test(team.bob, team.target, "Bob's", concurrency=3)
    copy = team.bob.api("POST", f"/tests/{test}/copies")
    assert (copy["name"], copy["options"]) == ("Bob's (copy)", {"concurrency": 3})
    assert team.ann.ask("POST", f"/api/tests/{test}/copies").status == 404
    assert test not in team.ann.page("/api/tests") + team.ann.page("/console/tests")
    team.bob.api("DELETE", f"/tests/{test}")
    assert [each["id"] for each in team.bob.api("GET", "/tests")["data"]] == [copy["id"]]


def test_the_command_does_what_the_console_does(team, endpoint, tmp_path):
    url = f"{endpoint.url}/v1?api-version=1&sig=signed"
    target = add_target(team.admin, url, "m", key="the-key", headers="X-Org: an org")
    options = {
        "concurrency": [1, 2],
        "requests": 2,
        "prompt": f'--it\'s "$HOME" `id` \\ é\n{MARKUP}',
        "temperature": 0,
        "ignore_eos": True,
        "thinking": "off",
        "timeout": 90.5,
        "extra": {"stop": ["'", "$x"]},
        "slo": ["latency_p95<10m", "errors<1%"],
        "seed": 0,
    }
    test = add_test(team.ann, target, "Ann's & co", **options)
    result = run(team.ann, test)
    sent = sorted(str((r.path, r.headers.items(), r.body)) for r in endpoint.requests)
    endpoint.requests.clear()
    command = team.ann.api("GET", f"/tests/{test}/command")
    values = {
        "TARGET_API_KEY": "the-key",
        "TARGET_HEADER_1": "an org",
        "TARGET_QUERY": "sig=signed",
    }
    assert command["variables"].keys() == values.keys()
    by_hand = in_a_shell(command["line"], tmp_path, **values)
    assert (by_hand.settings, by_hand.name) == (settings_of(team.ann, result), "Ann's & co")
    assert sorted(str((r.path, r.headers.items(), r.body)) for r in endpoint.requests) == sent
    for page in ("/console/tests", f"/console/tests/{test}"):
        assert f"/console/runs/{result['id']}" in team.ann.page(page)
    team.ann.api("DELETE", f"/tests/{test}")
    assert team.ann.api("GET", f"/runs/{result['id']}")["status"] == "completed"


def test_messages_with_an_image_are_a_dataset_that_the_command_can_read(team, endpoint, tmp_path):
    image = {"upload": add_upload(team.ann, "dot.png", PNG, "image")}
    messages = [{"role": "system", "text": "Be brief."}, HELLO | {"images": [image]}]
    body = {"name": "n", "target": team.target, "options": {"requests": 1, "seed": 1}}
    test = team.ann.api("POST", "/tests", body | {"messages": messages})["id"]
    result = run(team.ann, test)
    (tmp_path / "messages.jsonl").write_text(team.ann.page(f"/api/tests/{test}/messages"))
    by_hand = in_a_shell(team.ann.api("GET", f"/tests/{test}/command")["line"], tmp_path)
    assert by_hand.settings == settings_of(team.ann, result)
    url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    parts = [{"type": "text", "text": "Hello"}, {"type": "image_url", "image_url": {"url": url}}]
    expected = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert [request.body["messages"] for request in endpoint.requests] == [expected, expected]


def test_a_result_names_a_trace_as_it_was_uploaded(team, endpoint):
    rows = b"timestamp,prompt,note\n0,first,x\n0.01,second,y\n"
    trace = add_upload(team.ann, "Monday's log.csv", rows, "trace")
    test = team.ann.api("POST", "/tests", {"name": "n", "target": team.target, "trace": trace})
    result = run(team.ann, test["id"])
    assert result["settings"]["trace"] == "Monday's log.csv"
    assert any(warning.startswith("Monday's log.csv: ") for warning in result["warnings"])
    assert {r.body["messages"][0]["content"] for r in endpoint.requests} == {"first", "second"}
    assert [r.headers["authorization"] for r in endpoint.requests] == [None, None]
