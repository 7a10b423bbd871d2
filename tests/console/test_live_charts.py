import contextlib

import pytest

from tests.support.stored_runs import failure, record
from tokenrig.console.runs import live_charts
from tokenrig.loadtest.result import Result, Settings
from tokenrig.store.database import Database
from tokenrig.store.requests import RequestStore
from tokenrig.store.runs import RunStore


class Counting(RequestStore):
    def numbers_since(self, *arguments):
        rows = super().numbers_since(*arguments)
        self.last_read = len(rows)
        return rows


def test_a_refresh_reads_the_newest_requests_and_still_finds_a_straggler(home, monkeypatch):
    monkeypatch.setattr(live_charts, "_FRESH_S", -1)
    settings = Settings(url="http://host", model="m", concurrency=(2,))
    result = Result(id="r", status="running", started_at="", settings=settings)
    with contextlib.closing(Database(home)) as database:
        runs, requests = RunStore(database), Counting(database)
        runs.create("r", result.to_json())
        watched = live_charts.LiveCharts(requests)

        def look_after(*records):
            runs.add_requests("r", records, "{}")
            charts = watched.charts(result)
            assert charts == live_charts.LiveCharts(RequestStore(database)).charts(result)
            return {chart.id: chart.series for chart in charts}

        assert look_after(record(0, 0, warmup=True))["live-tokens"][0].y == []
        charts = look_after(*(record(n, 1 + n / 4) for n in range(400)))
        assert set(charts["live-tokens"][0].y) == {20}
        assert charts["live-ttft_ms"][0].y == pytest.approx([100] * 100)
        look_after(record(400, 101))
        assert requests.last_read < 20
        charts = look_after(failure(401, 5, elapsed_ms=90_000.0))
        assert sum(charts["live-requests"][1].y) == 1
