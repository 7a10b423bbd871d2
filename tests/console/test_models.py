import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.caches import new_cache
from tests.support.console import MARKUP, Visitor
from tests.support.fake_hub import FakeHub
from tests.support.scripted_server import DONE, STREAM_HEAD, ScriptedServer, delta, framed, usage
from tests.support.server import Server, answer_on, wait_until
from tests.support.tiny_gguf import write_tiny_gguf

PATIENCE = {"timeout": 60_000}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "tiny.gguf"
    write_tiny_gguf(path, "plain")
    hub = FakeHub()
    hub.repositories = {
        "o/tiny": {"tiny.gguf": path.read_bytes()},
        "o/large": {"large.gguf": b"GGUF" + bytes(24 * 2**20)},
    }
    hub.stalled.add("large.gguf")
    yield hub
    hub.stop()


@pytest.fixture(scope="module")
def remote():
    with ScriptedServer() as running:
        yield running


@pytest.fixture(scope="module")
def served(hub, remote, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    config = f"""
        [models.hosted]
        engine = "openai"
        base_url = "{remote.url}/v1"
        source = "m"
        [models.broken]
        source = "{folder}/<b>missing.gguf"
    """
    places = {"TOKENRIG_HOME": str(folder / "home"), "TOKENRIG_CACHE": new_cache(folder / "cache")}
    with Server(config=config, **places, **hub.variables(folder / "hf")) as running:
        yield running


@pytest.fixture
def page(browser, served):
    tab = Tab(browser)
    tab.page.goto(f"{served.url}/console/models")
    yield tab.page
    assert [error for error in tab.errors if "status of 400" not in error] == []
    tab.close()


def listed(server, name):
    return {model["id"]: model for model in Visitor(server).api("GET", "/models")["models"]}[name]


def counter(server, name):
    found = re.search(
        rf'tokenrig_{name}{{model="hosted"}} (\S+)', server.ask("/metrics").body.decode()
    )
    return float(found[1]) if found else 0


def card(page, name):
    return page.locator(f'.model[data-model="{name}"]')


def pull(page, name, under=""):
    page.get_by_label("Hugging Face name").fill(name)
    page.get_by_label("Serve it as").fill(under)
    page.get_by_role("button", name="Pull", exact=True).click()


def test_tokens_count_while_a_reply_streams_and_are_made_up_to_its_usage(served, remote, page):
    release = threading.Event()

    def script(request):
        yield STREAM_HEAD
        while not release.wait(0.02):
            sent.append(None)
            yield framed(delta(" two tokens"))
        yield framed(delta(None, "stop") + usage(7, 2 * len(sent)) + DONE) + framed(b"")

    sent, remote.script = [], script
    body = {"model": "hosted", "messages": [{"role": "user", "content": "a"}], "stream": True}
    connection = served.send("/v1/chat/completions", body)
    try:
        pace = card(page, "hosted").locator("[data-figure=pace]")
        expect(pace).to_have_text(re.compile(r"^[1-9]"), **PATIENCE)
        model = listed(served, "hosted")
        assert (model["in_flight"], model["running"], model["memory_bytes"]) == (1, None, None)
        assert 0 < counter(served, "live_output_tokens_total") <= len(sent)
        assert counter(served, "output_tokens_total") == 0
    finally:
        release.set()
    assert answer_on(connection).events[-1] == "[DONE]"
    wait_until(lambda: counter(served, "output_tokens_total"))
    assert counter(served, "live_output_tokens_total") == 2 * len(sent)
    assert "/activity" not in served.log


def test_a_model_is_pulled_loaded_and_unloaded_without_losing_the_focus(served, page):
    pull(page, "o/tiny", "my/tiny")
    page.get_by_role("button", name="Load my/tiny", exact=True).click(**PATIENCE)
    expect(card(page, "my/tiny").locator(".badge")).to_have_text("loaded", **PATIENCE)
    expect(card(page, "my/tiny")).to_contain_text(re.compile(r"native.*slots.*MiB", re.S))
    model = listed(served, "my/tiny")
    assert (model["running"], model["waiting"], model["remote"]) == (0, 0, False)
    assert model["memory_bytes"] > 0 < model["max_model_len"]
    unload = page.get_by_role("button", name="Unload my/tiny")
    expect(unload).to_be_focused()
    expect(unload).not_to_have_attribute("aria-busy", "true")
    page.keyboard.press("Enter")
    expect(card(page, "my/tiny").locator(".badge")).to_have_text("unloaded", **PATIENCE)


def test_a_pull_shows_its_progress_and_is_cancelled(page):
    pull(page, "o/large")
    expect(card(page, "o/large")).to_contain_text(
        re.compile(r"Downloading: \d+ MiB of 24 MiB"), **PATIENCE
    )
    page.get_by_role("button", name="Cancel o/large").click()
    expect(card(page, "o/large")).to_have_count(0, **PATIENCE)


def test_failures_say_why_and_stay_text(page):
    pull(page, "o/absent")
    expect(card(page, "o/absent")).to_contain_text(
        re.compile("The pull failed.*o/absent"), **PATIENCE
    )
    page.get_by_role("button", name="Dismiss o/absent").click()
    expect(card(page, "o/absent")).to_have_count(0, **PATIENCE)
    page.get_by_role("button", name="Load broken").click()
    expect(card(page, "broken")).to_contain_text(re.compile("load failed.*<b>missing"), **PATIENCE)
    pull(page, "o/tiny", "hosted")
    expect(page.locator("#problem")).to_contain_text("The name 'hosted' is in use")
    expect(page.get_by_label("Serve it as")).to_be_focused()
    expect(page.get_by_label("Hugging Face name")).to_have_value("o/tiny")


@pytest.mark.parametrize("verb", ["load", "unload", "cancel-pull"])
def test_an_unknown_model_is_refused_by_name(served, verb):
    answer = Visitor(served).ask("POST", f"/api/models/{verb}", {"model": MARKUP})
    assert (answer.status in (400, 404), answer.error["code"]) == (True, "model_not_found")


def test_dismissing_a_pull_never_deletes_a_served_model(served):
    assert Visitor(served).ask("POST", "/api/models/cancel-pull", {"model": "hosted"}).status == 404
    assert listed(served, "hosted")["origin"] == "configured"
