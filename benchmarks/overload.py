"""Ten times the requests that a model's slots and queue hold, each with a long reply.

    python -m benchmarks.overload [SHAPE]... [--slots 32] [--waiting 1024] [--mib 1]

It starts its own server on loopback, with a tiny model and capped memory, and exits with 1 if it
finds a fault. The shapes are small, large (--mib of text), items (--mib of tiny values), choices.
"""

import argparse
import json
import tempfile
import time

from tests.support.faults.overload import SHAPES, overload
from tests.support.faults.resource_usage import ResourceUsage, cap_memory
from tests.support.server import Server
from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.config.machine import raise_open_file_limit

# Long enough for the server and the worker to give freed memory back.
_QUIET_S = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--slots", type=int, default=32)
    parser.add_argument("--waiting", type=int, default=1024)
    parser.add_argument("--mib", type=float, default=1)
    given, faults = parser.parse_args(), 0
    if unknown := set(given.shapes) - set(SHAPES):
        parser.error(f"{unknown.pop()} is no shape. Choose among {', '.join(SHAPES)}.")
    raise_open_file_limit(2**16)
    config = f"[limits]\nwaiting_requests = {given.waiting}"
    for shape in given.shapes:
        with tempfile.TemporaryDirectory() as home:
            model = write_tiny_gguf(f"{home}/tiny.gguf", "plain")
            with Server(model, "--slots", given.slots, config=config, TOKENRIG_HOME=home) as server:
                cap_memory(server, 2048)
                capacity, size = given.slots + given.waiting, int(given.mib * 2**20)
                result = overload(server, shape, capacity, size)
                time.sleep(_QUIET_S)
                after = ResourceUsage.at_rest(server)
                result["after_mib"] = {"server": after.server_mib, "worker": after.worker_mib}
        faults += len(result["faults"])
        print(shape, json.dumps(result), flush=True)
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
