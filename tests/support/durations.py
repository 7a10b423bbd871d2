"""A pytest plugin that orders and selects test files by the seconds in tests/durations.json.

The longest files start first, so that parallel workers end together. `--quick` runs the shortest
files, and `--record-durations` updates the record. A file that is not recorded counts as short.
"""

import json
from collections import Counter
from itertools import accumulate
from pathlib import Path

RECORD = Path(__file__).parents[1] / "durations.json"
# `--quick` takes files, shortest first, until they add up to this.
QUICK_BUDGET_S = 30
# These are shared, so their cost is recorded only for the file that happened to use them first.
SLOW_FIXTURES = {"smol", "browser", "postgres", "postgres_url", "tiny_server", "in_process"}


def add_options(parser):
    parser.addoption("--quick", action="store_true", help="run only the quick tests")
    parser.addoption("--record-durations", action="store_true", help=f"update {RECORD.name}")


def over_budget(seconds_by_file, budget):
    """The files that are left when the shortest ones have used the budget up."""
    names = sorted(seconds_by_file, key=seconds_by_file.get)
    totals = accumulate(map(seconds_by_file.get, names))
    return {name for name, total in zip(names, totals, strict=True) if total > budget}


class Durations:
    def __init__(self, config):
        self._config = config
        self._recorded = Counter(json.loads(RECORD.read_text()))
        self._measured = Counter()
        slow = over_budget(self._recorded, QUICK_BUDGET_S) if config.option.quick else ()
        self._ignored = {config.rootpath / name for name in slow}

    def pytest_ignore_collect(self, collection_path):
        """Slow files are not even imported, since many of them import heavy libraries."""
        return True if collection_path in self._ignored else None

    def pytest_collection_modifyitems(self, items):
        if self._config.option.quick:
            slow = [item for item in items if SLOW_FIXTURES.intersection(item.fixturenames)]
            items[:] = [item for item in items if SLOW_FIXTURES.isdisjoint(item.fixturenames)]
            self._config.hook.pytest_deselected(items=slow)
        items.sort(key=lambda item: -self._recorded[item.nodeid.partition("::")[0]])

    def pytest_runtest_logreport(self, report):
        self._measured[report.fspath] += report.duration

    def pytest_sessionfinish(self):
        # Under xdist, the controlling process receives every worker's reports.
        if not self._config.option.record_durations or hasattr(self._config, "workerinput"):
            return
        record = {
            name: round(seconds, 2)
            for name, seconds in sorted({**self._recorded, **self._measured}.items())
            if (self._config.rootpath / name).exists()
        }
        RECORD.write_text(json.dumps(record, indent=2) + "\n")
