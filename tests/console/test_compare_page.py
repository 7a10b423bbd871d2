import json
import random
import threading

import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab, chromium
from tests.support.console import MARKUP, Visitor
from tests.support.saved_tests import add_target, add_test
from tests.support.scripted_server import ScriptedServer, answer
from tests.support.server import Server, run_tokenrig, wait_until
from tests.support.stored_runs import record, store_run


def run_of(name, ttft_ms, loads=(1, 4), **settings):
    chance = random.Random(name)
    records = [
        record(n, 100 * level + n / 5, chance.gauss(ttft_ms, 5), chance.gauss(10, 0.5), level=level)
        for level in range(len(loads))
        for n in range(200)
    ]
    return store_run(records, name, concurrency=loads, **settings).id


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="module")
def runs(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENRIG_HOME", folder)
        return {
            "usual": run_of("usual", 100),
            "slow": run_of(MARKUP, 200, model=MARKUP),
            "quick": run_of("quick", 50, (4, 8)),
            "apart": run_of("apart", 100, (2, 3)),
        }


@pytest.fixture(scope="module")
def admin(folder, runs):
    with Server(TOKENRIG_HOME=folder) as running:
        yield Visitor(running)


def path(runs, *names):
    return "/compare?" + "&".join(f"run={runs.get(name, name)}" for name in names)


def ttft_verdicts(comparison):
    return [
        (pair["label"], change["verdict"])
        for pair in comparison["levels"]
        for change in pair["changes"]
        if (change["figure"], change["statistic"]) == ("ttft_ms", "p50")
    ]


def test_each_run_is_judged_against_the_first_as_on_the_command_line(admin, runs, folder):
    overlay = admin.api("GET", path(runs, "usual", "slow", "quick"))
    slow, quick = overlay["comparisons"]
    assert ttft_verdicts(slow) == [("1 user", "worse"), ("4 users", "worse")]
    assert ttft_verdicts(quick) == [("4 users", "better")]
    assert "Not compared, since only C has that load: 8 users." in quick["notes"]
    command = ("runs", "compare", runs["usual"], runs["slow"], "--json", "-")
    assert slow == json.loads(run_tokenrig(*command, TOKENRIG_HOME=folder).stdout)


def test_charts_hold_the_runs_that_have_the_level(admin, runs):
    def names(chart):
        return [series["name"] for series in chart["series"]]

    three = path(runs, "usual", "slow", "quick")
    last, first = admin.api("GET", three), admin.api("GET", f"{three}&level=0")
    assert names(last["distributions"][0]) == names(last["timelines"][0]) == ["A", "B", "C"]
    assert names(first["distributions"][0]) == ["A", "B"]
    assert [series["x"] for series in last["trends"][0]["series"]] == [[1, 4], [1, 4], [4, 8]]
    commonest = [
        max(zip(s["y"], s["x"], strict=True))[1] for s in last["distributions"][0]["series"]
    ]
    assert commonest == pytest.approx([100, 200, 50], abs=10)


@pytest.mark.parametrize(
    ("names", "more", "status", "words"),
    [
        (["usual", "usual"], "", 400, "two different runs"),
        (list("abcdef"), "", 400, "At most 5"),
        (["usual", "gone"], "", 404, "no such run"),
        (["usual", "quick"], "&level=0", 400, "Those are 1."),
    ],
)
def test_what_cannot_be_compared_is_refused(admin, runs, names, more, status, words):
    refusal = admin.ask("GET", f"/api{path(runs, *names)}{more}")
    assert refusal.status == status
    assert words in refusal.error["message"]


def test_runs_with_no_level_in_common_still_have_their_trends(admin, runs):
    page = admin.page(f"/console{path(runs, 'usual', 'apart')}")
    assert "No level in common" in page
    assert "Throughput against load" in page


def test_runs_are_chosen_compared_and_the_baseline_is_switched(admin, runs):
    with chromium() as browser:
        tab = Tab(browser, width=390)
        page = tab.page
        page.goto(f"{admin.server.url}/console{path(runs, 'usual')}")
        page.locator(f'[value="{runs["slow"]}"]').check()
        page.get_by_role("button", name="Compare").click()
        ttft = page.get_by_role("row").filter(has_text="TTFT p50")
        expect(ttft.locator(".badge")).to_have_text("worse")
        expect(page.locator("#settings mark")).to_have_text(MARKUP)
        expect(page.locator(".plot:not(:has(svg))")).to_have_count(0, timeout=60_000)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.get_by_role("link", name="Make baseline").click()
        expect(ttft.locator(".badge")).to_have_text("better")
        page.get_by_role("link", name="1 user").click()
        expect(page.get_by_role("heading", name="Distributions at 1 user")).to_be_visible()
        assert (page.evaluate("window.pwned"), tab.errors) == (None, [])


def test_a_large_run_without_a_digest_is_prepared_in_the_background(
    admin, runs, folder, monkeypatch
):
    monkeypatch.setenv("TOKENRIG_HOME", folder)
    large = store_run([record(n, n / 5, 300) for n in range(3000)]).id
    both = path(runs, "usual", large)
    assert "Preparing the comparison" in admin.page(f"/console{both}")
    wait_until(lambda: admin.ask("GET", f"/api{both}").status != 503)
    assert ttft_verdicts(admin.api("GET", both)["comparisons"][0]) == [("1 user", "worse")]


def test_a_run_that_is_under_way_is_compared_when_it_ends(admin, runs):
    release = threading.Event()

    def held(request):
        release.wait(60)
        return answer()

    with ScriptedServer(held) as endpoint, chromium() as browser:
        test = add_test(admin, add_target(admin, endpoint.url, "m"), requests=1, concurrency="1")
        run = admin.api("POST", f"/tests/{test}/runs")["id"]
        page = Tab(browser).page
        page.goto(f"{admin.server.url}/console{path(runs, 'usual', run)}")
        expect(page.get_by_role("heading", name="No results yet")).to_be_visible()
        release.set()
        ttft = page.get_by_role("row").filter(has_text="TTFT p50")
        expect(ttft).to_contain_text("too few requests", timeout=60_000)
        admin.ended(run)


def test_a_server_with_no_runs_and_no_models_says_what_to_do():
    with Server() as empty:
        assert "Run a test" in Visitor(empty).page("/console/compare")
        assert "No models yet" in Visitor(empty).page("/console/models")
        playground = Visitor(empty).page("/console/playground?model=gone")
        assert "There is no model “gone”" in playground
        assert "Go to the models" in playground
