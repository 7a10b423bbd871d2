"""Whether spoiled input crashes or hangs the readers of streams, tool calls and datasets.

    python -m benchmarks.harsh_readers [--seconds 30] [--seed 0] [READER ...]

A reader may only refuse with one of our own errors. Streams and tool calls must also read the same
however they are split.
"""

import argparse
import random
import signal
import sys
import time
import traceback

from tests.support.fuzzing.readers import datasets, streams, tool_calls

HANG_S = 5


def hung(*_: object) -> None:
    raise RuntimeError(f"One input took over {HANG_S} s.")


def main() -> None:
    readers = {reader.__name__: reader for reader in (streams, tool_calls, datasets)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("readers", nargs="*", default=list(readers), help=", ".join(readers))
    parser.add_argument("--seconds", type=float, default=30, help="for each reader")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    signal.signal(signal.SIGALRM, hung)
    faults = set()
    for name in given.readers:
        count, deadline = 0, time.monotonic() + given.seconds
        for read in readers[name](random.Random(given.seed)):
            if time.monotonic() > deadline:
                break
            count += 1
            signal.alarm(HANG_S)
            try:
                read()
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                if (fault := (type(error), place.filename, place.lineno)) not in faults:
                    faults.add(fault)
                    print(
                        f"{read.args[-1]!a:.700}",
                        ascii(error)[:300],
                        *traceback.format_tb(error.__traceback__, -3),
                        sep="\n",
                    )
            signal.alarm(0)
        print(f"{name}: {count} inputs", flush=True)
    sys.exit(f"{len(faults)} kinds of fault" if faults else 0)


if __name__ == "__main__":
    main()
