"""What the page holds, for runs of every kind and size. No browser is needed."""

import json
import re
import subprocess
import sys

import numpy
import pytest
from msgspec.structs import replace

from tests.support.stored_runs import failure, record, store_run
from tokenrig.loadtest.history import History
from tokenrig.loadtest.report.html import render_report
from tokenrig.loadtest.report.page.formatting import format_number
from tokenrig.store.records import CANCELLED, Chunks, Transcript

UNSTREAMED = dict.fromkeys(("ttft_ms", "first_answer_ms", "tpot_ms", "chunk_count"))


def report(result, baseline=None):
    """The page's words, and its charts by id."""
    with History() as history:
        html = render_report(history, result, baseline)
    markup, _, rest = html.partition('<script type="application/json" id="charts">')
    charts = json.loads(rest.partition("</script>")[0], parse_constant=pytest.fail)
    words = re.sub("<[^>]*>", "", markup.partition("<body>")[2])
    return " ".join(words.split()), {chart["id"]: chart for chart in charts}


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *((None, "–"), (0.0, "0"), (-0.0, "0"), (7, "7"), (0.00004, "4e-05"), (0.01234, "0.0123")),
        *((9.996, "10.0"), (99.96, "100"), (-1.5, "-1.50"), (1234567.8, "1,234,568")),
    ],
)
def test_numbers_keep_three_digits_and_the_undefined_is_a_dash(value, text):
    assert format_number(value) == text


def test_a_day_long_level_is_binned_and_sampled_and_keeps_its_extremes():
    odd = {1234: 9000, 2345: 1}
    records = [record(n, n * 28.8, odd.get(n, 100 + n % 50)) for n in range(3000)]
    _, charts = report(store_run(records))

    assert len(json.dumps(charts)) < 60_000
    each, tokens, spread = (charts[f"level-0-{x}"] for x in ("each", "output_tokens", "ttft_ms"))
    points = each["series"][0]["y"]
    assert (min(points), max(points)) == (1, 9000)
    assert f"sample of {len(points):,} of 3,000 requests" in each["note"]
    assert (tokens["x_title"], tokens["note"]) == ("hours into the level", "Means over 600 s.")
    steps = tokens["series"][0]
    assert numpy.diff(steps["x"]) @ steps["y"] * 3600 == pytest.approx(15_000, rel=1e-4)
    assert spread["note"] == "Beyond the right edge: 1 of 3,000 requests, up to 9,000\xa0ms."


def test_the_headline_is_the_level_where_throughput_stops_growing():
    records = [record(0, 0, 960), *(record(n, 5, 1940, level=1) for n in range(2))]
    words, _ = report(store_run(records, concurrency=(1, 2)))

    assert "Throughput levels off at 5 output tokens/s at 1 user Median TTFT 960 ms" in words


def test_a_level_shorter_than_a_second_has_its_true_rates():
    _, charts = report(store_run([record(0, 5, ttft_ms=60)]))

    assert charts["level-0-output_tokens"]["series"][0]["y"] == [50]
    assert charts["level-0-active_users"]["series"][0]["y"] == [1]


def test_idle_seconds_are_in_the_timeline_and_the_warm_up_is_not():
    records = [record(0, 0, 5000, warmup=True), record(1, 10), record(2, 12.86)]
    words, charts = report(store_run(records))

    assert charts["level-0-succeeded"]["series"][0]["y"] == pytest.approx([1, 0, 1])
    assert "5,040" not in words


def test_an_unstreamed_run_charts_latency_in_place_of_ttft():
    records = [replace(record(0, i, texts=("hi",), level=i), **UNSTREAMED) for i in range(2)]
    _, charts = report(store_run(records, stream=False, rate=(1, 2)))

    assert not [name for name in charts if re.search("ttft|tpot|gap", name)]
    assert charts["level-0-each"]["title"].startswith("Latency")
    assert charts["throughput"]["series"][0]["x"] == [1, 2]


def test_the_throughput_of_embeddings_is_in_requests():
    empty = UNSTREAMED | {"output_tokens": None, "chunks": Chunks(), "characters": 0}
    records = [replace(record(0, i, 60, level=i), **empty) for i in range(2)]
    _, charts = report(store_run(records, endpoint="embeddings", stream=False, concurrency=(1, 2)))

    trend = charts["trend-latency_ms"]
    assert (trend["x_title"], trend["series"][0]["x"]) == ("requests/s", [10, 10])
    assert charts["level-0-input_tokens"]["series"][0]["y"] == [100]


def test_a_trace_is_one_level_and_can_be_set_against_a_closed_loop():
    trace = store_run([record(0, 0, start_delay_ms=1.0)], trace="day.jsonl")
    words, charts = report(trace, store_run([record(0, 0, 200)]))

    assert "Trace in detail" in words
    assert [each["name"] for each in charts["level-0-ttft_ms"]["series"]][1:] == ["Baseline"]


def test_only_levels_of_the_same_load_are_overlaid():
    result = store_run([record(0, i, level=i) for i in range(2)], concurrency=(1, 8))
    baseline = store_run([record(0, i, 200 + i, level=i) for i in range(2)], concurrency=(8, 9))
    _, charts = report(result, baseline)

    assert [each["y"] for each in charts["level-0-each"]["series"]] == [[100]]
    assert [each["y"] for each in charts["level-1-each"]["series"]] == [[100], [200]]


@pytest.mark.parametrize("status", ["running", "stopped", "interrupted"])
def test_an_unfinished_run_says_how_far_it_came(status):
    records = [record(0, 0), failure(0, 1, CANCELLED, level=1)]
    whole = store_run(records, concurrency=(1, 2, 4))
    words, _ = report(replace(whole, status=status, levels=whole.levels[:2]))

    assert "Levels with figures: 2 of 3." in words
    assert "1 cancelled" in words
    assert "No request failed." in words


def test_a_run_with_no_level_has_its_error_and_settings():
    result = replace(store_run([], model=None), status="failed", error="No answer.", levels=[])
    words, charts = report(result, store_run([record(0, 0)]))

    assert "No answer. No level has been measured." in words
    assert "Timeout 600 s" in words
    assert charts == {}


def test_failures_of_the_warm_up_are_shown_and_long_bodies_are_cut():
    transcript = Transcript(error_body="x" * 100_000)
    words, _ = report(store_run([failure(0, 0, "http_401", warmup=True, transcript=transcript)]))

    assert "http_401 1 request 1 at the warm-up for 1 user" in words
    assert "… (100,000 characters)" in words
    assert len(words) < 10_000


def test_plotly_is_read_and_not_imported():
    code = (
        "import sys; from tokenrig.loadtest.report import html; "
        "print('plotly.js' in html._plotly(), 'plotly' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
