import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.console import MARKUP
from tests.support.saved_tests import PNG, add_upload
from tests.support.scripted_server import DONE, ScriptedServer, delta, stream
from tests.support.users import sign_tab_in
from tokenrig.console.webhooks.message import about
from tokenrig.loadtest.result import Result

expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser, team):
    tab = Tab(browser, width=390)
    sign_tab_in(tab, team.boss)
    yield tab.page
    assert tab.page.evaluate("[window.pwned, document.documentElement.scrollWidth]") == [None, 390]
    assert [error for error in tab.errors if "status of 400" not in error] == []
    tab.close()


def a_file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def saved(team, page):
    expect(page.get_by_role("button", name="Duplicate")).to_be_visible()
    return team.admin.api("GET", page.url.partition("/console")[2])


def test_a_test_is_made_by_keyboard_and_a_refusal_loses_nothing(team, page):
    page.goto(f"{team.server.url}/console/tests/new?target={team.target}")
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    page.keyboard.insert_text(MARKUP)
    for _ in ("target", "description", "kind of load", "users"):
        page.keyboard.press("Tab")
    page.keyboard.type("many\n")
    users = page.get_by_label("Users", exact=True)
    expect(page.locator(".field", has=users)).to_contain_text("is not a list of whole numbers")
    expect(users).to_be_focused()
    users.fill("1,2")
    expect(page.locator("#command")).to_contain_text("--concurrency 1,2")
    page.keyboard.press("Enter")
    test = saved(team, page)
    assert test["name"] == MARKUP
    assert test["options"] == {"concurrency": "1,2", "requests_per_user": 5}
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    line = team.admin.api("GET", f"/tests/{test['id']}/command")["line"]
    assert page.evaluate("navigator.clipboard.readText()") == line


def test_a_dataset_is_checked_uploaded_and_run(team, page, endpoint):
    page.goto(f"{team.server.url}/console/tests/new?target={team.target}")
    page.get_by_label("Name", exact=True).fill("From a file")
    page.get_by_label("What to send").select_option("dataset")
    picker = page.get_by_label("Dataset", exact=True)
    picker.set_input_files(a_file("bad.jsonl", b'{"prompt": "a"}\n{"prompt": 3}\n'))
    expect(page.locator("#problem")).to_contain_text("bad.jsonl, line 2")
    page.get_by_label("Columns to send").fill("ask")
    picker.set_input_files(a_file("good.txt", b"ask,hint\none,no\ntwo,no\n"))
    page.get_by_role("button", name="Save and run").click()
    page.wait_for_url("**/console/runs/*", wait_until="commit")
    result = team.admin.ended(page.url.rpartition("/")[2])
    assert (result["status"], result["settings"]["dataset"]) == ("completed", "good.txt")
    assert {r.body["messages"][0]["content"] for r in endpoint.requests} == {"one", "two"}
    page.goto(f"{team.server.url}/console/tests")


def test_messages_take_images(team, page):
    page.goto(f"{team.server.url}/console/tests/new?target={team.target}")
    page.get_by_label("Name", exact=True).fill("With an image")
    page.get_by_label("What to send").select_option("messages")
    expect(page.get_by_text("Every request is the same")).to_be_visible()
    page.get_by_label("Role").select_option("system")
    page.get_by_label("Text").fill(MARKUP)
    page.get_by_role("button", name="Add a message").click()
    page.keyboard.type("What is this?")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add an image").click()
    chooser.value.set_files(a_file("dot.png", PNG))
    expect(page.get_by_alt_text("An image")).to_have_js_property("naturalWidth", 1)
    page.get_by_role("button", name="Save", exact=True).click()
    system, user = saved(team, page)["messages"]
    assert (system["role"], system["text"]) == ("system", MARKUP)
    assert (user["role"], user["text"], len(user["images"])) == ("user", "What is this?", 1)


def test_an_edit_that_changes_nothing_keeps_every_field(team, page):
    image = {"upload": add_upload(team.admin, "dot.png", PNG, "image")}
    trace = add_upload(team.admin, "log.csv", b"timestamp\n0\n1\n", "trace")
    hook = {"name": "Ours", "kind": "json", "url": team.endpoint.url}
    by_rate = {
        "rate": "0.5,2",
        "arrival": "gamma",
        "burstiness": 0.3,
        "ramp": "1s",
        "duration": "9s",
        "warmup": 0,
        "max_total_tokens": 9000,
        "input_tokens": "20-30",
        "prefix_tokens": 8,
        "turns": 2,
        "think_time": "1s-2s",
        "max_tokens": 9,
        "temperature": 0,
        "seed": 0,
        "no_stream": True,
        "ignore_eos": True,
        "no_usage": True,
        "thinking": "on",
        "timeout": "1m",
        "idle_timeout": "9s",
        "endpoint": "chat",
        "processes": 1,
        "extra": {"stop": [MARKUP]},
        "slo": ["ttft_p95<1s", "errors<2%"],
        "tokenizer": "gpt2",
    }
    by_trace = {"trace_speed": 2.5, "encoding": "cp1252", "prompt": "\nHi", "requests": 1}
    for fields in (
        {"options": by_rate, "webhooks": [team.admin.api("POST", "/webhooks", hook)["id"]]},
        {"options": by_trace, "trace": trace, "description": MARKUP},
        {"messages": [{"role": "user", "text": MARKUP, "images": [image]}]},
    ):
        before = team.admin.api("POST", "/tests", {"name": "n", "target": team.target} | fields)
        page.goto(f"{team.server.url}/console/tests/{before['id']}/edit")
        page.get_by_role("button", name="Save", exact=True).click()
        assert saved(team, page) | {"updated_at": 0} == before | {"updated_at": 0}


def test_a_target_is_tried_before_it_is_saved_and_a_dropped_key_is_told(team, page, endpoint):
    endpoint.script = lambda _: stream(delta(MARKUP, "stop"), DONE)
    page.goto(f"{team.server.url}/console/targets/new")
    for label, text in {"URL": endpoint.url, "Model": "typed", "Key": "a-typed-key"}.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Try it").click()
    expect(page.locator(".trial")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Save").click()
    card = page.get_by_role("region", name="typed")
    card.get_by_role("button", name="Try it").click()
    expect(card).to_contain_text("It answered in")
    assert [r.headers["authorization"] for r in endpoint.requests] == 2 * ["Bearer a-typed-key"]
    card.get_by_role("link", name="Edit").click()
    with ScriptedServer() as other:
        page.get_by_label("URL", exact=True).fill(other.url)
        page.get_by_role("button", name="Save").click()
        expect(page.get_by_text("so its key had to go")).to_be_visible()


def test_a_search_is_started_from_the_form_and_its_answer_heads_the_page(team, page, endpoint):
    page.goto(f"{team.server.url}/console/tests/new?target={team.target}")
    page.get_by_label("Name", exact=True).fill("How many")
    page.get_by_label("Kind of load").select_option("capacity")
    page.get_by_label("Most load to try").fill("2")
    page.get_by_label("Each level ends").select_option("duration")
    page.get_by_label("Duration", exact=True).fill("0.1s")
    expect(page.locator("#command")).to_contain_text("A search needs something to meet")
    page.get_by_label("SLOs", exact=True).fill("ttft_p95<30s")
    expect(page.locator("#command")).to_contain_text("tokenrig capacity")
    expect(page.locator("#command")).to_contain_text("--max 2")
    page.get_by_role("button", name="Save and run").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator("#capacity h2")).to_have_text("Capacity: at least 2 users")
    expect(page.locator("#summary tbody th")).to_contain_text(["1 user", "2 users", "again"])
    result = Result.from_json(team.admin.page(f"/api/runs/{page.url.rpartition('/')[2]}"))
    assert "Capacity: at least 2 users" in about("end", result, None).text
