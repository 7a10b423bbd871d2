"""Mixed traffic from rude clients, while a worker is killed again and again.

    python -m benchmarks.soak [--model M] [--seconds 600] [--kill-every 60] [--replicas N]

It starts its own server on loopback, and exits with 1 if it finds a fault.
"""

import argparse
import json
import tempfile

from tests.support.faults.soak import OPTIONS, soak
from tests.support.server import Server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kill-every", type=float, default=60)
    parser.add_argument("--replicas", type=int)
    given = parser.parse_args()
    replicas = ("--replicas", given.replicas) if given.replicas else ()
    with (
        tempfile.TemporaryDirectory() as home,
        Server(given.model, *OPTIONS, *replicas, TOKENRIG_HOME=home) as server,
    ):
        result = soak(server, given.seconds, given.kill_every)
    print(json.dumps(result, indent=2))
    raise SystemExit(bool(result["faults"]))


if __name__ == "__main__":
    main()
