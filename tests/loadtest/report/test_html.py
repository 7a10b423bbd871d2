"""The page, in a real browser."""

import pytest
from msgspec.structs import replace

from tests.support.browser import Tab
from tests.support.stored_runs import failure, record, store_run
from tokenrig.loadtest.history import History
from tokenrig.loadtest.metrics.level import ClientLoad
from tokenrig.loadtest.report.html import render_report
from tokenrig.store.records import Transcript

HOSTILE = "</script></title><!--<img src=x onerror=hit=1><a href='//127.0.0.1:9'>x</a>{{7*7}}&lt;"


@pytest.fixture
def visit(browser, tmp_path):
    """Every page must load without an error, and ask for nothing but itself."""
    tabs, path = [], tmp_path / "report.html"

    def visit(result, baseline=None, width=1280):
        with History() as history:
            path.write_text(render_report(history, result, baseline), "utf-8")
        tabs.append(Tab(browser, width))
        tabs[-1].page.goto(path.as_uri())
        return tabs[-1].page

    yield visit
    for tab in tabs:
        tab.close()
        assert (tab.errors, tab.requests) == ([], [path.as_uri()])


def drawn(page, chart):
    """By name: what plotly drew, which it does only for data that it accepts."""
    script = "plot => plot.calcdata.map(t => [t[0].trace.name, t.map(p => [p.x, p.y])])"
    return dict(page.eval_on_selector(f"#{chart}", script))


def rows(page, where):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    found = page.eval_on_selector_all(f"{where} tbody tr", script)
    return [[" ".join(cell.split()) for cell in row] for row in found]


def two_levels(ttft_ms=100, **settings):
    """Each lasts 4 s and 40 ms past its last start's TTFT. The second has twice the requests."""
    records = [record(n, n / 10, ttft_ms, queue_ms=20, prefill_ms=70) for n in range(41)]
    records += [record(n, 10 + n / 20, 3 * ttft_ms, level=1) for n in range(81)]
    records.append(failure(81, 11.5, level=1))
    return store_run(records, concurrency=(1, 8), **settings)


def test_the_tables_and_charts_hold_the_runs_metrics(visit):
    page = visit(two_levels(name="Nightly", slo=("ttft_p95<200ms",), warnings=["Mind this."]))

    assert page.inner_text("h1") == "Nightly completed"
    assert "Mind this." in page.inner_text("#warnings")
    assert page.locator("#limited, #unfinished, #error, .modebar-btn").count() == 0
    assert rows(page, "#summary") == [
        ["1 user", "41", "0", "9.90", "49.5", *["100"] * 3, *["10"] * 3, *["140"] * 3],
        ["8 users", "81", "1", "18.7", "93.3", *["300"] * 3, *["10"] * 3, *["340"] * 3],
    ]
    assert rows(page, "#slos") == [
        ["1 user", "100 ms met", "0% met", "9.90"],
        ["8 users", "300 ms missed", "1.22% missed", "0"],
    ]
    first, second = drawn(page, "trend-ttft_ms")["p50"]
    assert [*first, *second] == pytest.approx([205 / 4.14, 100, 405 / 4.34, 300])
    assert page.locator("#trend-ttft_ms .scatterlayer .point").count() == 4
    parts = {name: points[0][1] for name, points in drawn(page, "ttft-parts").items()}
    assert parts == {"Queue": 20, "Prefill": 90, "The rest": 100}
    assert drawn(page, "level-1-succeeded")["Failed"][:3] == [[0, 0], [1, 1], [2, 0]]
    assert page.locator("#level-1-each .point").count() == 81
    assert page.locator("#level-1 .plot:has(svg)").count() == 8


def test_a_phone_shows_one_of_twenty_levels_at_a_time_with_no_sideways_scrolling(visit):
    records = [record(0, 10 * i, 100 + i, level=i) for i in range(20)]
    page = visit(store_run(records, "n" * 150, concurrency=tuple(range(1, 21))), width=375)
    assert page.locator(".level .plot:has(svg)").count() == 8

    page.click(".tabs button:text-is('3 users')")

    assert page.locator(".level:visible").get_attribute("id") == "level-2"
    assert drawn(page, "level-2-each") == {"This run": [[0, 102]]}
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_baseline_is_drawn_behind_the_run_and_its_changes_are_listed(visit):
    page = visit(two_levels(100, max_tokens=5), two_levels(200, max_tokens=9))

    assert [y for _, y in drawn(page, "trend-ttft_ms")["Baseline p50"]] == [200, 600]
    bars = drawn(page, "level-1-ttft_ms")
    peaks = {name: max(points, key=lambda point: point[1]) for name, points in bars.items()}
    assert peaks == {"This run": [303.75, 100], "Baseline": [596.25, 100]}
    assert "Baseline" in drawn(page, "level-1-output_tokens")
    ttft = next(row for row in rows(page, "#changes") if row[0] == "TTFT p50 ms")
    assert (ttft[1], ttft[2], ttft[4], ttft[5]) == ("better", "-50.0%", "200.0", "100.0")
    assert page.inner_text("#settings mark") == "baseline: 9"


def test_a_run_with_no_success_shows_dashes_its_errors_and_the_testers_limit(visit):
    headers = {"retry-after-ms": "2000", "x-ratelimit-limit": "60", "set-cookie": "session=1"}
    transcript = Transcript(b"", headers, "over the quota")
    records = [failure(n, n / 10, request_id=f"r{n}", transcript=transcript) for n in range(30)]
    result = store_run(records, effort=ClientLoad(cpu_share=0.99), rate=(10,))
    page = visit(replace(result, status="failed", error="No request succeeded."))

    assert page.inner_text("#error") == "No request succeeded."
    assert "At 10 requests/s, a sender used 99% of a core." in page.inner_text("#limited")
    assert rows(page, "#summary")[0][5:] == ["–"] * 9
    assert page.locator("#errors dd").all_inner_texts() == ["slow down", "429", "r0", "2000", "60"]
    assert page.inner_text("#errors pre") == "over the quota"
    assert "the first 20 of 30" in page.inner_text("#levels")
    assert len(rows(page, ".failures")) == 20
    assert drawn(page, "level-0-succeeded")["Failed"][0] == [0, 10]


def test_hostile_text_stays_text_on_the_page_and_in_charts(visit):
    transcript = Transcript(b"", {f"ratelimit{HOSTILE}": HOSTILE}, HOSTILE)
    records = [
        record(0, 0, finish_reason=HOSTILE, request_id=HOSTILE),
        failure(1, 1, HOSTILE, HOSTILE, request_id=HOSTILE, transcript=transcript),
    ]
    texts = dict.fromkeys(("url", "model", "prompt"), HOSTILE)
    result = store_run(records, HOSTILE, [HOSTILE], extra={HOSTILE: HOSTILE}, **texts)
    page = visit(replace(result, error=HOSTILE), result)
    series = {"name": HOSTILE, "mark": "line", "x": [1], "y": [1], "labels": [HOSTILE]}
    chart = {"x_title": HOSTILE, "y_title": HOSTILE, "series": [series]}
    page.evaluate("chart => { drawChart(document.querySelector('.plot'), chart) }", chart)

    assert page.title() == f"{HOSTILE} · tokenrig"
    for place in ("#error", "#warnings li", "#errors pre", ".target b", ".legendtext", ".xtitle"):
        assert page.locator(place).first.text_content() == HOSTILE
    assert page.locator("img, svg a, a:not([href^='#'])").count() == 0
    assert page.evaluate("window.hit") is None


def test_the_policy_stops_other_scripts_and_any_fetch(browser):
    result = replace(store_run([]), levels=[], status="running")
    with History() as history:
        html = render_report(history, result)
    intruder = "<script>hit = 1</script>"
    page = browser.new_page()
    messages = []
    page.on("console", lambda message: messages.append(message.text))
    page.set_content(html.replace("<main>", f"<main>{intruder}"))

    assert page.evaluate("[window.hit, typeof Plotly]") == [None, "object"]
    assert page.evaluate("fetch('data:,x').then(() => 'fetched', () => 'refused')") == "refused"
    assert any("Content Security Policy" in message for message in messages)
    page.close()
