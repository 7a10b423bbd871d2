"""Load testers against a server whose timing is known: the tester on one core, it on another.

python -m benchmarks.testers [--guidellm PATH] [--aiperf PATH]
python -m benchmarks.testers --scaling
"""

import argparse
import compileall
import os
import shlex
import shutil
import sys
from pathlib import Path

import tokenrig
from benchmarks.tester_commands import Aiperf, Guidellm, Load, Tester, Tokenrig
from benchmarks.trials import Rig, Trial, accuracy_table, scaling_table
from benchmarks.turns import TOKENRIG
from tokenrig.config.machine import raise_open_file_limit

PACE = "--ttft 100ms --gap 10ms"
SCALING_PACE = "--ttft 1ms --gap 0.5ms"


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def program(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a program")
    return str(Path(found).absolute())


def server_command(text: str) -> list[str]:
    if "{port}" not in text:
        raise argparse.ArgumentTypeError("write {port} where the command takes its port")
    first, *rest = shlex.split(text)
    return [program(first), *rest]


def parse_for_paced(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """For a benchmark that gives a paced server one core, and what it measures another."""
    parser.add_argument(
        "--server-command",
        type=server_command,
        metavar="'CMD {port}'",
        help="In place of `tokenrig simulate`: a server with the same /stats, which sets the pace.",
    )
    options = parser.parse_args()
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        parser.error("this needs Linux and two cores")
    return options


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--streams", type=counts, metavar="N,N", help="Default: 256,1024; 64 with --scaling.")
    add("--requests-per-user", type=count, metavar="N", help="Default: 4; 32 with --scaling.")
    add("--rounds", type=count, metavar="N", help="Default: 3; 1 with --scaling.")
    add("--scaling", action="store_true", help="tokenrig alone, then with ten times the requests.")
    add("--guidellm", type=program, metavar="PATH", help="Add guidellm 0.8.1.")
    add("--aiperf", type=program, metavar="PATH", help="Add aiperf 0.13.0.")
    add("--peer-workers", type=count, default=1, metavar="N", help="Their senders. Default: 1.")
    add("--limit", type=count, default=600, metavar="S", help="Ends a longer run. Default: 600.")
    options = parse_for_paced(parser)
    if options.scaling and (options.guidellm or options.aiperf or len(options.streams or ()) > 1):
        parser.error("--scaling takes one number of streams, and no peers")
    return options


def main() -> None:
    options = read_options()
    testers: list[Tester] = [Tokenrig()]
    for peer, path in ((Guidellm, options.guidellm), (Aiperf, options.aiperf)):
        if path:
            testers.append(peer(path, options.peer_workers))
    if options.scaling:
        (streams,), each = options.streams or [64], options.requests_per_user or 32
        loads = [Load(streams, each), Load(streams, 10 * each)]
        pace, rounds, table = SCALING_PACE, options.rounds or 1, scaling_table
    else:
        loads = [Load(n, options.requests_per_user or 4) for n in options.streams or [256, 1024]]
        pace, rounds, table = PACE, options.rounds or 3, accuracy_table

    # As pip does on installing. A checkout may have no bytecode, and would compile at each start.
    compileall.compile_dir(Path(tokenrig.__file__).parent, quiet=1)
    # Inherited, so that no tester fails for want of it.
    raise_open_file_limit(2**16)
    server_core, tester_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {server_core})
    simulate = [*TOKENRIG, "simulate", "--port", "{port}", *pace.split()]
    rig = Rig(options.server_command or simulate, server_core, tester_core, options.limit)
    trials: list[Trial] = []
    try:
        for number in range(rounds):
            first = number % len(testers)
            for load in loads:
                for tester in testers[first:] + testers[:first]:
                    trials.append(rig.run(tester, load))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        print(table(trials))
    sys.exit(not all(trial.claim for trial in trials))


if __name__ == "__main__":
    main()
