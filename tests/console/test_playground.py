import contextlib
import json
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.console import MARKUP, Visitor
from tests.support.scripted_server import (
    CLOSE,
    DONE,
    STREAM_HEAD,
    ScriptedServer,
    answer,
    delta,
    framed,
    refuse,
    stream,
    usage,
)
from tests.support.server import Server, wait_until
from tests.support.smol import SMOL
from tests.support.users import add_user, sign_tab_in

PATIENCE = {"timeout": 120_000}


@pytest.fixture(scope="module")
def remote():
    with ScriptedServer() as running:
        yield running


@pytest.fixture(scope="module")
def served(remote, smol, tmp_path_factory):
    config = f"""
        [models.hosted]
        engine = "openai"
        base_url = "{remote.url}/v1"
        source = "m"
        [models.smol]
        source = "{SMOL}"
        context = 512
        cache_tokens = 512
    """
    with Server(config=config, TOKENRIG_HOME=str(tmp_path_factory.mktemp("home"))) as running:
        yield running


@pytest.fixture
def page(browser, served, remote):
    remote.requests.clear()
    remote.script = answer
    tab = Tab(browser)
    tab.page.goto(f"{served.url}/console/playground?model=hosted")
    yield tab.page
    assert tab.page.evaluate("window.pwned") is None
    assert [error for error in tab.errors if "status of 400" not in error] == []
    tab.close()


def say(page, text):
    page.locator("#message").fill(text)
    page.locator("#message").press("Enter")


def ended(page, finish):
    measures = page.locator(".measures").last
    expect(measures).to_contain_text(f"Finish: {finish}", **PATIENCE)
    return measures.text_content()


def test_the_real_model_loads_and_answers(page, served):
    page.get_by_label("Model", exact=True).select_option("smol")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")
    say(page, "What is the capital of France?")
    measures = ended(page, "")
    assert re.match(
        r"TTFT [\d,.]+ ms, with the load[\d.]+ tokens/s\d+ tokens in\d tokens out", measures
    )
    expect(page.locator(".text")).to_contain_text("Paris")
    counted = re.search(
        r'live_output_tokens_total{model="smol"} (\d+)', served.ask("/metrics").body.decode()
    )
    assert f"in{counted[1]} tokens out" in measures


def test_reasoning_and_a_call_stream_and_the_call_is_answered(page, remote):
    steps = threading.Semaphore(0)
    call = {"index": 0, "id": "c1", "function": {"name": "get_weather", "arguments": '{"city":'}}

    def script(request):
        yield STREAM_HEAD + framed(delta(reasoning_content=MARKUP))
        steps.acquire(timeout=60)
        yield framed(delta(MARKUP) + delta(tool_calls=[call]))
        steps.acquire(timeout=60)
        rest = [{"index": 0, "function": {"arguments": json.dumps(MARKUP) + "}"}}]
        yield framed(delta(None, "tool_calls", tool_calls=rest) + usage(9, 12) + DONE) + framed(b"")

    remote.script = script
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Thinking").select_option("on")
    page.locator("#options summary").click()
    page.get_by_role("button", name="Add an example").click()
    page.get_by_label("Tool choice").select_option("required")
    say(page, MARKUP)
    expect(page.locator(".reasoning[open] p")).to_have_text(MARKUP)
    steps.release()
    expect(page.locator(".call pre")).to_have_text('{"city":')
    expect(page.locator(".reasoning p")).to_be_hidden()
    steps.release()
    assert "9 tokens in12 tokens out" in ended(page, "tool_calls")
    expect(page.locator(".said, .text")).to_have_text([MARKUP, MARKUP])
    remote.script = answer
    expect(page.get_by_label("Result of get_weather")).to_be_focused()
    page.keyboard.type("sunny")
    page.get_by_role("button", name="Send the results").click()
    ended(page, "length")
    first, second = (request.body for request in remote.requests)
    assert first["tools"][0]["function"]["name"] == "get_weather"
    assert first["tool_choice"] == "required"
    assert first["chat_template_kwargs"] == {"enable_thinking": True}
    system, user, called, result = second["messages"]
    assert (system["content"], user["content"]) == ("Be brief.", MARKUP)
    assert json.loads(called["tool_calls"][0]["function"]["arguments"]) == {"city": MARKUP}
    assert result == {"role": "tool", "tool_call_id": "c1", "content": "sunny"}


def test_stop_ends_the_request_at_the_remote_and_keeps_what_came(page, remote, served):
    left = threading.Event()

    def endless(request):
        try:
            yield STREAM_HEAD
            while True:
                yield from (framed(delta("la ")), 0.02)
        finally:
            left.set()

    remote.script = endless
    say(page, "Sing")
    expect(page.locator(".text")).to_contain_text("la la")
    page.get_by_role("button", name="Stop").click()
    assert "chunks/s" in ended(page, "stopped by you")
    assert left.wait(60)
    wait_until(lambda: "status=499" in served.log)
    remote.script = answer
    say(page, "Again")
    ended(page, "length")
    assert remote.requests[-1].body["messages"][1]["content"].startswith("la la")


def test_errors_lose_nothing_that_was_typed(page, remote):
    page.locator("#options summary").click()
    page.get_by_label("Tools, as JSON").fill("[{")
    say(page, "Hello")
    expect(page.locator("#options #problem")).to_contain_text("This is not JSON")
    page.get_by_label("Tools, as JSON").fill("")
    remote.script = lambda request: refuse(400, MARKUP)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#composer #problem")).to_contain_text(MARKUP)
    expect(page.locator("#message")).to_have_value("Hello")
    expect(page.locator("#log")).to_be_empty()
    remote.script = lambda request: stream(delta("Half"), 0.05, CLOSE)
    page.get_by_role("button", name="Send").click()
    ended(page, "failed")
    expect(page.locator(".said, .text")).to_have_text(["Hello", "Half"])
    expect(page.locator(".reply .notice")).to_contain_text("hosted")


def test_only_a_plain_enter_sends(page, remote):
    message = page.locator("#message")
    message.fill("one")
    message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    message.press("Shift+Enter")
    message.press_sequentially("two")
    message.press("Enter")
    ended(page, "length")
    assert [r.body["messages"][0]["content"] for r in remote.requests] == ["one\ntwo"]
    page.get_by_role("button", name="New chat").click()
    say(page, "three")
    ended(page, "length")
    assert len(remote.requests[-1].body["messages"]) == 1


def test_events_are_the_same_wherever_the_reads_split(page):
    read = """async (text) => {
      const bytes = new TextEncoder().encode(text), found = new Set();
      for (let size = 1; size <= bytes.length; size++) {
        const body = new ReadableStream({ start(out) {
          for (let at = 0; at < bytes.length; at += size) out.enqueue(bytes.slice(at, at + size));
          out.close();
        } });
        const events = [];
        for await (const data of serverEvents(body)) events.push(data);
        found.add(events.join("|"));
      }
      return [...found];
    }"""
    text = ": ping\n\ndata: 日本🙂\n\ndata:a\r\ndata:  b\r\n\r\nevent: x\rdata: c\r\rdata: cut"
    assert page.evaluate(read, text) == ["日本🙂|a\n b|c"]


@pytest.mark.parametrize(
    ("first", "tokens", "reasoning", "pace"),
    [("content", 11, 0, 20), ("content", 11, 5, 10), ("reasoning_content", 11, 5, 20)],
)
def test_the_pace_is_that_of_streamed_tokens_after_the_first(page, first, tokens, reasoning, pace):
    def chunk(**fields):
        return {"choices": [{"delta": fields}]}

    counts = {
        "completion_tokens": tokens,
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    chunks = [
        (chunk(role="assistant", content=""), 1010),
        (chunk(**{first: "a"}), 1200),
        (chunk(content="b"), 1700),
        ({"choices": [], "usage": counts}, 1900),
    ]
    measure = """(chunks) => {
      const watch = new Stopwatch(1000);
      for (const [chunk, now] of chunks) watch.saw(chunk, now);
      return watch.figures();
    }"""
    figures = page.evaluate(measure, [list(each) for each in chunks])
    assert (figures["ttft"], figures["pace"], figures["unit"]) == (200, pace, "tokens")


def test_a_signed_in_user_chats_and_looks_but_changes_no_model(browser, remote):
    remote.script = answer
    config = f'[models.hosted]\nengine = "openai"\nbase_url = "{remote.url}/v1"\nsource = "m"'
    with Server(config=config) as closed, contextlib.closing(Tab(browser)) as tab:
        user = add_user(add_user(Visitor(closed), "ada", admin=True), "bo")
        sign_tab_in(tab, user)
        page = tab.page
        page.goto(f"{closed.url}/console/models")
        expect(page.locator("main button")).to_have_count(0)
        assert user.ask("POST", "/api/models/load", {"model": "hosted"}).status == 403
        page.get_by_role("link", name="Chat with hosted").click()
        page.wait_for_load_state()
        say(page, "Hello")
        ended(page, "length")
        assert tab.errors == []
