"""How fast the console's pages are with a large run stored, and what they cost served streams.

python -m benchmarks.console [--requests 100000 --chunks 10000000] [--keep FOLDER]
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

from benchmarks.gateway import MODEL, PACE, load
from benchmarks.large_run import store_large_run
from benchmarks.paced import paced_server
from benchmarks.servers import Server
from benchmarks.testers import count
from benchmarks.turns import TOKENRIG
from tokenrig.console.runs.request_list import RequestsQuery
from tokenrig.loadtest.metrics.digests import Digests
from tokenrig.loadtest.result import Result
from tokenrig.store.database import Database
from tokenrig.store.runs import RunStore
from tokenrig.store.tables import digests

LARGE, OTHER = "large", "other"
_TOKENS = 90
_FIGURES = (("ttft_ms", "p50"), ("ttft_ms", "p99"))
_FIGURES += tuple(("chunk_gap_ms", statistic) for statistic in ("p50", "p99", "max"))


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--requests", type=count, default=100_000, metavar="N", help="Default: 100000.")
    add("--chunks", type=count, default=10_000_000, metavar="N", help="Default: 10000000.")
    add("--runs", type=count, default=2000, metavar="N", help="More in the list. Default: 2000.")
    add("--streams", type=count, default=16, metavar="N", help="Served at once. Default: 16.")
    add("--rounds", type=count, default=3, metavar="N", help="Default: 3.")
    add("--keep", type=Path, metavar="FOLDER", help="Keep the store here, or use the one there.")
    return parser.parse_args()


def fill(database: Database, options: argparse.Namespace) -> Result:
    store = RunStore(database)
    if not store.find(LARGE):
        small = store_large_run(database, "small", 300, 3000)
        for number in range(options.runs):
            store.create(run_id := f"listed-{number}", "")
            store.set_result(run_id, small.status, json.dumps(small.to_dict() | {"id": run_id}))
        for run_id in (OTHER, LARGE):
            store_large_run(database, run_id, options.requests, options.chunks)
    # A kept store lacks these if the last measurement was interrupted.
    other = Result.from_json(store.find(OTHER)[0].document)
    Digests(database).samples(other, 0)
    return Result.from_json(store.find(LARGE)[0].document)


@contextlib.contextmanager
def asking(url: str, path: str) -> Iterator[http.client.HTTPResponse]:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
    with contextlib.closing(connection):
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path} answered {response.status}: {response.read()[:500]!r}")
        yield response


def took_ms(url: str, path: str) -> float:
    began = time.perf_counter()
    with asking(url, path) as response:
        response.read()
    return 1000 * (time.perf_counter() - began)


def paths(requests: int) -> list[str]:
    """Every page that reads runs, and its JSON; then the others."""
    run, last = f"/runs/{LARGE}", -(-requests // RequestsQuery().size)
    sorts = get_args(RequestsQuery.__annotations__["sort"])
    both = [
        *("/runs", "/runs?search=large", "/runs?page=80", run, f"{run}/live", f"{run}/requests"),
        *(f"{run}/requests?sort={sort}&order=desc&page={last}" for sort in sorts),
        f"{run}/requests?sort=ttft_ms&page={max(1, last // 2)}",
        f"{run}/requests?outcome=failed&sort=elapsed_ms",
        f"{run}/requests?level=0&outcome=ok&sort=tpot_ms&page={max(1, last * 9 // 10)}",
        f"{run}/request?number={requests // 2}",
        f"/compare?run={LARGE}&run={OTHER}",
        *("/tests", "/targets", "/models", "/webhooks", "/users"),
    ]
    return [
        *(root + path for path in both for root in ("/console", "/api")),
        *(f"/api{run}/details", "/", "/console/tests/new", "/console/playground"),
    ]


def time_pages(url: str, wanted: list[str]) -> None:
    print(f"The console's start, with its first page: {took_ms(url, '/console/models'):,.0f} ms\n")
    print("| Path | First view, ms | Median of 3 more, ms |\n|---|---|---|")
    slowest = 0.0
    for path in wanted:
        first, *later = (took_ms(url, path) for _ in range(4))
        slowest = max(slowest, first, *later)
        print(f"| `{path}` | {first:,.0f} | {statistics.median(later):,.0f} |", flush=True)
    print(f"\nThe slowest answer: {slowest:,.0f} ms")


def time_without_digests(url: str, database: Database) -> None:
    with database.transaction() as connection:
        connection.execute(digests.delete().where(digests.c.run_id == OTHER))
    began = time.perf_counter()
    first = took_ms(url, f"/console/runs/{OTHER}")
    while True:
        with asking(url, f"/api/runs/{OTHER}/details") as response:
            if not json.load(response)["pending"]:
                break
        time.sleep(0.2)
    filled = time.perf_counter() - began
    print(f"A run without digests: its page in {first:,.0f} ms, its charts in {filled:.1f} s\n")


def browse(url: str, wanted: list[str], over: threading.Event) -> str:
    """With no pause between pages."""
    done = 0
    while not over.is_set():
        took_ms(url, wanted[done % len(wanted)])
        done += 1
    return f"{done} pages"


def download(url: str, over: threading.Event) -> str:
    size = 0
    while not over.is_set():
        with asking(url, f"/api/runs/{LARGE}/export?what=chunks&format=jsonl") as response:
            while not over.is_set() and (piece := response.read1(2**20)):
                size += len(piece)
    return f"{size / 1e6:.0f} MB"


def time_streams(url: str, wanted: list[str], options: argparse.Namespace, folder: Path) -> None:
    activities: dict[str, Callable[[threading.Event], str]] = {
        "Nothing": lambda _: "",
        "Browsing": lambda over: browse(url, wanted, over),
        "Exporting chunks": lambda over: download(url, over),
    }
    levels: dict[str, list[dict[str, Any]]] = {name: [] for name in activities}
    done = {}
    for _, (name, activity) in itertools.product(range(options.rounds), activities.items()):
        over = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            going = pool.submit(activity, over)
            try:
                levels[name].append(load(url, options.streams, 5, _TOKENS, folder))
            finally:
                over.set()
            done[name] = going.result()
    titles = " | ".join(f"{figure[:-3]} {statistic}" for figure, statistic in _FIGURES)
    print(f"{options.streams} streams of {PACE}: medians of rounds, in ms and against nothing.\n")
    print(f"| Meanwhile | In the last round | {titles} |\n|{'---|' * (len(_FIGURES) + 2)}")
    for name, rounds in levels.items():
        cells = []
        for figure, statistic in _FIGURES:
            ours, quiet = ([x[figure][statistic] for x in of] for of in (rounds, levels["Nothing"]))
            ratio = statistics.median(a / b for a, b in zip(ours, quiet, strict=True))
            cells.append(f"{statistics.median(ours):.1f} ({ratio:.2f}x)")
        print(f"| {name} | {done[name]} | {' | '.join(cells)} |")


def main() -> None:
    options = read_options()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home = (options.keep or folder / "console").resolve()
        for name in ("TOKENRIG_API_KEY", "TOKENRIG_ADMIN_KEY", "TOKENRIG_DATABASE_URL"):
            os.environ.pop(name, None)
        os.environ |= {"TOKENRIG_HOME": str(home), "no_proxy": "127.0.0.1"}
        database = stack.enter_context(contextlib.closing(Database(home)))
        level = fill(database, options).levels[0]
        size = (home / "tokenrig.db").stat().st_size / 1e6
        print(
            f"Two runs of {level.requests.total:,} requests and {level.chunks:,} chunks each, "
            f"in a store of {size:,.0f} MB"
        )
        simulate = [*TOKENRIG, "simulate", "--port", "{port}", *PACE.split()]
        upstream = stack.enter_context(paced_server(simulate, min(os.sched_getaffinity(0)))).url
        config = folder / "tokenrig.toml"
        config.write_text(
            f'[models.{MODEL}]\nengine = "openai"\nsource = "{MODEL}"\nbase_url = "{upstream}"\n'
        )
        url = stack.enter_context(serving([*TOKENRIG, "serve", "--config", str(config)]))
        # The runs that measure the streams stay out of the console's store.
        os.environ["TOKENRIG_HOME"] = str(folder / "tester")
        wanted = paths(level.requests.total)
        time_pages(url, wanted)
        time_without_digests(url, database)
        time_streams(url, wanted, options, folder)


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    with contextlib.closing(Server(command)) as server, server.turn():
        yield server.url


if __name__ == "__main__":
    main()
