"""How near `tokenrig capacity` comes to the simulator's known capacity, and in how many levels.

    python -m benchmarks.capacity [--slots 1,4,20,100,300] [--duration 2s] [--at-once 3]

A reply takes 0.4 s, and one that waits for a slot misses the SLO. Users stay in step, so of C users
on N slots a share (C - N) / N of the requests wait, and a p95 allows 1.05 N. By rate, the queue
grows from N / 0.4 a second, which an SLO of 5 s leaves for the search to notice.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.paced import paced_server

_TOKENRIG = (sys.executable, "-m", "tokenrig")
_PACE, _TOKENS, _REPLY_S = ("--ttft", "100ms", "--gap", "100ms"), 4, 0.4
_SLOS = {"concurrency": "ttft_p95<300ms", "rate": "ttft_p95<5s"}


def search(by: str, slots: int, duration: str) -> str:
    simulate = [*_TOKENRIG, "simulate", "--port", "{port}", "--slots", str(slots), *_PACE]
    options = ["--by", by, "--slo", _SLOS[by], "--duration", duration, "--max-tokens", str(_TOKENS)]
    with (
        paced_server(simulate, max(os.sched_getaffinity(0))) as server,
        tempfile.TemporaryDirectory() as home,
    ):
        ran = subprocess.run(
            [*_TOKENRIG, "capacity", server.url, *options, "--input-tokens", "8", "--json", "-"],
            env=os.environ | {"TOKENRIG_HOME": home},
            capture_output=True,
            text=True,
            check=False,
        )
    if ran.returncode:
        return f"| {by} | {slots} | {ran.stderr.splitlines()[-1]} |"
    found = json.loads(ran.stdout)["capacity"]
    true = slots / _REPLY_S if by == "rate" else slots * 105 // 100
    error, levels = found[by] / true - 1, len(found["probes"])
    cells = (by, slots, f"{true:g}", f"{found[by]:g}", f"{error:+.1%}", levels, found["limit"])
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", default="1,4,20,100,300")
    parser.add_argument("--duration", default="2s")
    parser.add_argument("--at-once", type=int, default=3)
    given = parser.parse_args()
    cases = [(by, int(slots)) for slots in given.slots.split(",") for by in _SLOS]
    print("| By | Slots | True | Found | Error | Levels | Limit |\n|---|---|---|---|---|---|---|")
    with ThreadPoolExecutor(given.at_once) as pool:
        for row in pool.map(lambda case: search(*case, given.duration), cases):
            print(row, flush=True)


if __name__ == "__main__":
    main()
