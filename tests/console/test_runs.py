import contextlib
import csv
import io
import json
import re
from http.client import IncompleteRead

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import Tab
from tests.support.console import MARKUP, Visitor
from tests.support.saved_tests import add_target, add_test
from tests.support.scripted_server import DONE, ScriptedServer, delta, refuse, stream, usage
from tests.support.server import Server, run_tokenrig, wait_until
from tests.support.simulator import Simulator
from tests.support.stored_runs import failure, record, store_run
from tokenrig.store.records import Transcript

PICTURE = "data:image/png;base64," + "A" * 400_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def _same_store(home, folder, monkeypatch):
    monkeypatch.setenv("TOKENRIG_HOME", folder)


@pytest.fixture(scope="module")
def admin(folder):
    with Server(TOKENRIG_HOME=folder) as running:
        yield Visitor(running)
        assert "Traceback" not in running.log


@pytest.fixture(scope="module")
def sweep(folder):
    """Two levels of 60 requests. Each tenth fails, and TTFT falls as the numbers rise."""
    records = [
        failure(n, 100 * level + n / 5, "http_500" if n == 9 else "http_429", level=level)
        if n % 10 == 9
        else record(n, 100 * level + n / 5, 500 - n - level / 2, texts=(" a",) * 120, level=level)
        for level in range(2)
        for n in range(60)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENRIG_HOME", folder)
        return store_run(records, 'Sweep/"é"\r\n100%', concurrency=(1, 4), slo=("ttft_p95<1s",))


@pytest.fixture
def tab(browser):
    with contextlib.closing(Tab(browser)) as opened:
        yield opened
        assert opened.errors == []
        assert opened.page.evaluate("window.pwned") is None


def long_run():
    return store_run([record(n, n, texts=(" word",) * 1000) for n in range(150)], "long")


def export_tasks(admin):
    found = []
    for child in psutil.Process(admin.server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * ("export_worker:run" in " ".join(child.cmdline()))
    return found


def all_drawn(page, count):
    expect(page.locator(".plot")).to_have_count(count)
    expect(page.locator(".plot:has(.scatterlayer .trace, .bars)")).to_have_count(
        count, timeout=60e3
    )


def test_the_list_is_searched_filtered_and_paged(admin, sweep):
    ids = [store_run([record(0, 0)], f"Needle {n}").id for n in range(3)]

    def listed(query):
        return [run["id"] for run in admin.api("GET", f"/runs?{query}")["runs"]]

    assert listed("search=needle&size=2") + listed("search=needle&size=2&page=2") == ids[::-1]
    assert listed("search=needle&status=failed") == listed(f"page={10**30}") == []
    assert listed("search=concurrency") == []
    (found,) = admin.api("GET", "/runs?search=%25")["runs"]
    assert (found["id"], found["load"], found["from_command_line"]) == (
        sweep.id,
        "1, 4 users",
        True,
    )
    assert found["requests"] == {"ok": 108, "failed": 12, "cancelled": 0}
    assert "No run matches" in admin.page("/?search=nothing+like+it")


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_of_requests_hold_each_once_and_those_without_the_figure_last(admin, sweep, order):
    path = f"/runs/{sweep.id}/requests?sort=ttft_ms&order={order}&page="
    rows = [row for page in "1234" for row in admin.api("GET", path + page)["requests"]]
    assert len({(row["level"], row["number"]) for row in rows}) == len(rows) == 120
    times = [row["ttft_ms"] for row in rows]
    assert times == sorted(filter(None, times), reverse=order == "desc") + [None] * 12


@pytest.mark.parametrize(
    ("query", "total"),
    [("outcome=failed", 12), ("outcome=http_500", 2), ("outcome=ok&level=1", 54), ("level=7", 0)],
)
def test_requests_are_filtered(admin, sweep, query, total):
    found = admin.api("GET", f"/runs/{sweep.id}/requests?{query}")
    assert (found["paging"]["total"], len(found["requests"])) == (total, min(total, 50))


@pytest.mark.parametrize(
    ("rest", "status", "said"),
    [
        ("requests?sort=transcript", 400, "'sort'"),
        ("requests?page=0", 400, "'page'"),
        ("requests?outcome=%00", 400, "'outcome'"),
        (f"request?number={2**64}", 400, "'number'"),
        ("request?number=60", 404, "no such request"),
        ("details?level=2", 404, "count from 0"),
        ("export?what=report&format=csv", 400, "Choose html"),
    ],
)
def test_a_wrong_query_is_explained(admin, sweep, rest, status, said):
    answer = admin.ask("GET", f"/api/runs/{sweep.id}/{rest}")
    assert answer.status == status
    assert said in answer.error["message"]


def test_a_request_has_its_chunks_by_pages_and_its_neighbours(admin, sweep):
    found = admin.api("GET", f"/runs/{sweep.id}/request?level=1&number=0&page=2")
    assert [chunk["index"] for chunk in found["chunks"]] == list(range(100, 120))
    assert (found["previous"], found["next"], found["request"]["ttft_ms"]) == (None, 1, 499.5)
    assert found["charts"][0]["series"][0]["y"][-1] == 240


def test_a_picture_is_shown_as_one_and_never_as_text(admin):
    urls = (PICTURE, "https://elsewhere.example/a.png")
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = json.dumps({"messages": [{"role": "user", "content": content}]}).encode()
    run = store_run([record(0, 0, transcript=Transcript(body))])
    page = admin.page(f"/console/runs/{run.id}/request")
    assert re.findall(r'<img src="([^/"][^"]*)"', page) == [PICTURE]
    assert page.count("A" * 300_000) == 1
    assert "(300.0 kB)" in page


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff{", b"[1]", b'{"messages":[1,{"content":[null,{"image_url":3}]}],"input":[4,5]}'],
)
def test_any_body_can_be_shown(admin, body):
    run = store_run([record(0, 0, texts=("a",), transcript=Transcript(body))])
    assert "Raw body" in admin.page(f"/console/runs/{run.id}/request")


def test_exports_are_those_of_the_command_line(admin, sweep):
    def download(what, kind):
        answer = admin.ask("GET", f"/api/runs/{sweep.id}/export?what={what}&format={kind}")
        name = f"Sweep-100-{sweep.id}-{what}.{kind}"
        assert answer.headers["content-disposition"] == f'attachment; filename="{name}"'
        return answer.body

    assert json.loads(download("result", "json")) == sweep.to_dict()
    rows = run_tokenrig("runs", "export", sweep.id, "--format", "jsonl").stdout
    assert download("requests", "jsonl").decode() == rows
    chunks = list(csv.DictReader(io.StringIO(download("chunks", "csv").decode("utf-8-sig"))))
    assert len(chunks) == 108 * 120
    assert b"tokenrig load test" in download("report", "html")


def test_parquet_is_streamed_whole(admin, sweep):
    parquet = pytest.importorskip("pyarrow.parquet")
    answer = admin.ask("GET", f"/api/runs/{sweep.id}/export?what=requests&format=parquet")
    assert parquet.read_table(io.BytesIO(answer.body)).num_rows == 120


def test_parquet_without_pyarrow_says_what_to_install(folder, sweep, tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError")
    with Server(TOKENRIG_HOME=folder, PYTHONPATH=str(tmp_path)) as server:
        answer = server.ask(f"/api/runs/{sweep.id}/export?what=chunks&format=parquet")
    assert answer.status == 400
    assert "pip install" in answer.error["message"]


def test_an_export_that_fails_midway_does_not_pass_for_whole(admin):
    path = f"/api/runs/{long_run().id}/export?what=chunks&format=jsonl"
    with contextlib.closing(admin.server.send(path)) as sent, sent.getresponse() as response:
        (worker,) = export_tasks(admin)
        worker.kill()
        with pytest.raises(IncompleteRead):
            response.read()
    wait_until(lambda: "A download was broken off" in admin.server.log)
    assert "never retrieved" not in admin.server.log


def test_an_export_ends_when_its_client_leaves(admin):
    path = f"/api/runs/{long_run().id}/export?what=chunks&format=jsonl"
    with contextlib.closing(admin.server.send(path)) as sent, sent.getresponse() as response:
        assert response.read(1) == b"{"
        (worker,) = export_tasks(admin)
        assert worker.nice() >= 15
    wait_until(lambda: not export_tasks(admin))


def test_a_long_run_without_digests_answers_at_once_and_fills_in(admin, tab):
    run = long_run()
    page = admin.page(f"/console/runs/{run.id}")
    assert "being prepared" in page
    assert "Every statistic" in page
    tab.page.goto(f"{admin.server.url}/console/runs/{run.id}")
    expect(tab.page.locator("#pending")).to_have_count(0, timeout=120e3)
    all_drawn(tab.page, 8)


def test_from_the_list_to_a_request_by_its_cause_a_sort_and_a_page(admin, sweep, tab):
    page = tab.page
    page.goto(f"{admin.server.url}/?search=sweep")
    page.get_by_role("link", name="Sweep").click()
    page.locator(".tabs").get_by_role("link", name="1 user").click()
    expect(page.locator("#levels")).to_contain_text("Distributions at 1 user")
    all_drawn(page, 12)
    page.get_by_role("link", name="List these requests").first.click()
    expect(page.locator(".pager")).to_contain_text("1–10 of 10 requests")
    page.get_by_label("Outcome").select_option("ok")
    page.get_by_role("button", name="Filter").click()
    page.get_by_role("link", name="TTFT, ms").click()
    page.get_by_role("link", name="Last", exact=True).click()
    expect(page.locator(".pager")).to_contain_text("101–108 of 108 requests")
    page.locator("#requests tbody a").last.click()
    expect(page.locator("h1")).to_contain_text("Request 58")
    all_drawn(page, 2)
    line = page.locator("#arrival .js-line")
    light = line.get_attribute("style")
    page.locator("#theme").click()
    expect(line).not_to_have_attribute("style", light)
    page.get_by_role("link", name="Next request").click()
    expect(page.locator("#reply")).to_contain_text("slow down")


def test_ticked_runs_are_compared_oldest_first(admin, tab):
    old, new = (store_run([record(0, 0)], "Twin").id for _ in range(2))
    tab.page.goto(f"{admin.server.url}/console/runs?search=twin")
    expect(tab.page.get_by_role("button", name="Compare")).to_be_disabled()
    for box in tab.page.get_by_role("checkbox").all():
        box.check()
    tab.page.get_by_role("button", name="Compare").click()
    tab.page.wait_for_url(f"**/console/compare?run={old}&run={new}")


def test_a_run_is_watched_from_the_queue_to_its_end(admin, tab):
    page = tab.page
    with Simulator("--ttft", "20ms", "--gap", "5ms") as simulator:
        target = add_target(admin, simulator.url)
        test = add_test(admin, target, concurrency=[2], duration="5m", max_tokens=8)
        first, second = (admin.api("POST", f"/tests/{test}/runs")["id"] for _ in range(2))
        page.goto(f"{admin.server.url}/console/runs/{second}")
        expect(page.locator("#progress")).to_contain_text("would disturb", timeout=60e3)
        admin.api("POST", f"/runs/{first}/stop")
        expect(page.locator("#progress")).to_contain_text("Measuring at 2 users", timeout=60e3)
        page.evaluate("window.samePage = true")
        page.wait_for_function(
            "() => document.getElementById('live-tokens').data?.[0].y[0] > 0", timeout=60e3
        )
        assert page.evaluate("window.samePage")
        assert "Measuring at 2 users" in admin.page("/")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#status")).to_have_text("stopped", timeout=60e3)
    all_drawn(page, 9)
    expect(page.get_by_role("button", name="Run again")).to_be_visible()


def test_what_an_endpoint_says_stays_text_on_a_phone(admin, tab):
    def script(request):
        if request.number % 2:
            return refuse(400, MARKUP, x_note=MARKUP)
        return stream(delta(reasoning_content=MARKUP), delta(MARKUP, "stop"), usage(3, 2), DONE)

    with ScriptedServer(script) as endpoint:
        target = add_target(admin, endpoint.url, MARKUP)
        test = add_test(admin, target, MARKUP, concurrency=[1], requests=4, prompt=MARKUP)
        run = admin.ended(admin.api("POST", f"/tests/{test}/runs")["id"])["id"]
    tab.page.set_viewport_size({"width": 390, "height": 800})
    for rest in ("", f"/{run}", f"/{run}/requests", f"/{run}/request", f"/{run}/request?number=1"):
        tab.page.goto(f"{admin.server.url}/console/runs{rest}")
        expect(tab.page.locator("main")).to_contain_text(MARKUP)
        assert tab.page.locator("main img").count() == 0
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_watched_page_keeps_its_place_and_focus_when_it_loads_again(admin, tab):
    page = tab.page
    with Simulator("--ttft", "20ms", "--gap", "5ms", "--rpm", "1") as simulator:
        test = add_test(admin, add_target(admin, simulator.url), duration="5m", max_tokens=8)
        run = admin.api("POST", f"/tests/{test}/runs")["id"]
        page.goto(f"{admin.server.url}/console/runs/{run}")
        expect(page.locator("#failing")).to_contain_text("gets a 429 waits", timeout=60e3)
        page.get_by_role("link", name="its test").focus()
        page.evaluate("scrollTo(0, 300)")
        admin.api("POST", f"/runs/{run}/stop")
        expect(page.locator("#status")).to_have_text("stopped", timeout=60e3)
    expect(page.get_by_role("link", name="its test")).to_be_focused()
    assert page.evaluate("scrollY") == 300


def test_a_run_speaks_of_messages_and_is_run_again_as_it_was(admin, tab):
    page = tab.page
    with Simulator("--ttft", "1ms", "--gap", "1ms") as simulator:
        body = {
            "name": "Same",
            "target": add_target(admin, simulator.url),
            "messages": [{"role": "user", "text": "Hello"}],
            "options": {"requests": 2, "max_tokens": 2},
        }
        test = admin.api("POST", "/tests", body)["id"]
        run = admin.ended(admin.api("POST", f"/tests/{test}/runs")["id"])["id"]
        admin.api("PUT", f"/tests/{test}", {**body, "options": {"requests": 3}})
        page.goto(f"{admin.server.url}/console/runs/{run}")
        expect(page.locator("#warnings")).to_contain_text("Every request had the same messages")
        expect(page.locator("#warnings")).not_to_contain_text("rows")
        page.get_by_role("button", name="Run again").click()
        page.wait_for_url(lambda url: run not in url)
        assert admin.ended(page.url.rpartition("/")[2])["settings"]["requests"] == 2


def test_warnings_name_fields_and_not_flags(admin):
    with Simulator("--ttft", "1ms", "--gap", "1ms") as simulator:
        target = add_target(admin, simulator.url)
        test = add_test(admin, target, prompt="Hello", requests=2, max_tokens=2)
        result = admin.ended(admin.api("POST", f"/tests/{test}/runs")["id"])
    assert "--input-tokens" in " ".join(result["warnings"])
    assert "“Input tokens” makes prompts" in admin.page(f"/console/runs/{result['id']}")


def test_every_section_is_in_reach_on_a_phone_and_settings_have_units(admin, sweep, tab):
    page = tab.page
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{admin.server.url}/console/runs/{sweep.id}")
    for link in page.locator(".top nav a").all():
        expect(link).to_be_in_viewport(ratio=1)
    jumps = page.locator(".jumps a").all()
    assert len(jumps) == 8
    for link in jumps:
        link.click()
        expect(page.locator(link.get_attribute("href"))).to_be_in_viewport()
    expect(page.locator("#settings dl div", has_text="Longest silence")).to_contain_text("120 s")
