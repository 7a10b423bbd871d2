"""tokenrig and llama-server in turns, on the same GGUF file and threads.

python -m benchmarks.serving PATH/TO/llama-server
"""

import argparse
import contextlib
import secrets
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import peer_servers
from benchmarks.servers import Server
from benchmarks.turns import TOKENRIG, Load, run_round
from tokenrig.config.machine import usable_cores
from tokenrig.models.prepare import prepare

OURS, THEIRS = "tokenrig", "llama-server"
CACHE_TOKENS = 16384
SAMPLING = {
    "greedy": ["--temperature", "0"],
    "unfiltered": ["--temperature", "1", "--extra", '{"top_p": 1, "top_k": 0, "min_p": 0}'],
    "sampled": ["--temperature", "0.8", "--extra", '{"top_p": 0.95, "top_k": 40, "min_p": 0}'],
}
# The chat template adds 30 tokens, 24 of them the same in every request.
DISTINCT = ["--input-tokens", "78"]
SHARED = ["--input-tokens", "1016", "--prefix-tokens", "1000"]
LONG = ["--input-tokens", "1970"]


class Comparison:
    """tokenrig runs with its default settings, but for the threads and any engine that is named."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._files = prepare(options.model)
        self.figures: dict[str, dict[str, list[float]]] = {}

    def distinct(self) -> None:
        with self._both(slots=32, their_cache=CACHE_TOKENS) as servers:
            for users in self._options.users:
                for sampling in self._options.sampling:
                    figure = f"{users} at once, {sampling}, tokens/s"
                    self._rounds(figure, servers, self._distinct_load(users, sampling))

    def first_token(self) -> None:
        # llama-server gives each slot an equal part of its cache, and a prompt must fit in one.
        with self._both(slots=4, their_cache=CACHE_TOKENS) as servers:
            load = Load(1, 1, 1, [*LONG, *SAMPLING["greedy"]])
            figure = "first token of a prompt of 2,000, s"
            self._rounds(figure, servers, load, lambda tokens_per_s: 1 / tokens_per_s)

    def shared(self) -> None:
        with self._both(slots=16, their_cache=2 * CACHE_TOKENS) as servers:
            load = Load(16, 1, 32, [*SHARED, *SAMPLING["greedy"]])
            self._rounds("16 with a new shared prompt, tokens/s", servers, load)

    def start(self) -> None:
        commands = self._commands(slots=32, their_cache=CACHE_TOKENS)
        # Whatever is made at the first start is there before the clock runs.
        Server(commands[OURS]).close()
        load = Load(32, 1, 128, [*DISTINCT, *SAMPLING["sampled"]])
        for number, names in enumerate(self._orders([OURS, THEIRS])):
            for name in names:
                with contextlib.closing(Server(commands[name])) as server:
                    self._record("first answer after start, s", name, server.first_answer_s)
                    self._record("memory after the first answer, MiB", name, server.memory_mib())
                    # It doesn't drift, and with a large model it takes minutes.
                    if number == 0:
                        run_round([server], load, self._options.turn)
                        self._record("memory after 32 at once, MiB", name, server.memory_mib())

    def neighbour(self) -> None:
        """tokenrig beside a process that keeps one core busy, against tokenrig alone."""
        command = self._commands(slots=32, their_cache=CACHE_TOKENS)[OURS]
        busy = [sys.executable, "-c", "while True: pass"]
        with (
            contextlib.closing(Server(command, neighbour=busy)) as beside,
            contextlib.closing(Server(command)) as alone,
        ):
            for users in self._options.users:
                figure = f"{users} at once beside a busy process, tokens/s"
                self._rounds(figure, {OURS: beside, "alone": alone}, self._distinct_load(users))

    def engines(self) -> None:
        """The peers that are fastest with many users. They read the safetensors."""
        options = self._options
        command = self._commands(slots=32, their_cache=CACHE_TOKENS)[OURS]
        starts = {OURS: lambda: Server(command)}
        starts["openvino"] = lambda: Server([*command, "--engine", "openvino"])
        if options.vllm:
            sizes = {"users": 32, "context": 512, "threads": options.threads}
            starts["vLLM"] = lambda: peer_servers.vllm(options.vllm, self._files.original, **sizes)
        with _started(starts) as servers:
            load = self._distinct_load(32)
            run_round(list(servers.values()), load._replace(tokens_out=4), options.turn)
            self._rounds("32 at once, tokens/s", servers, load)

    def _distinct_load(self, users: int, sampling: str = "greedy") -> Load:
        # One request alone is over in too few turns.
        each = self._options.requests if users == 1 else 1
        return Load(users, each, 128, [*DISTINCT, *SAMPLING[sampling]])

    def _rounds(
        self,
        figure: str,
        servers: dict[str, Server],
        load: Load,
        value: Callable[[float], float] = float,
    ) -> None:
        for names in self._orders(list(servers)):
            # All get the same prompts, and none has seen them before.
            seeded = load._replace(flags=[*load.flags, "--seed", str(secrets.randbelow(2**30))])
            speeds = run_round([servers[name] for name in names], seeded, self._options.turn)
            for name, speed in zip(names, speeds, strict=True):
                self._record(figure, name, value(speed))

    def _orders(self, names: list[str]) -> list[list[str]]:
        """For each round, who goes first."""
        firsts = (number % len(names) for number in range(self._options.rounds))
        return [names[first:] + names[:first] for first in firsts]

    def _record(self, figure: str, name: str, value: float) -> None:
        self.figures.setdefault(figure, {}).setdefault(name, []).append(value)
        print(f"{figure}: {name} {value:.4g}", file=sys.stderr, flush=True)

    def _commands(self, *, slots: int, their_cache: int) -> dict[str, list[str]]:
        options, threads = self._options, self._options.threads
        ours = f"--threads {threads} {options.our_flags}"
        theirs = f"--threads {threads} --parallel {slots} --ctx-size {their_cache} --offline"
        theirs += f" {options.their_flags}"
        return {
            OURS: [*TOKENRIG, "serve", options.model, *shlex.split(ours)],
            THEIRS: [options.llama_server, "--model", self._files.gguf, *shlex.split(theirs)],
        }

    def _both(self, **sizes: int) -> contextlib.AbstractContextManager[dict[str, Server]]:
        commands = self._commands(**sizes)
        return _started({name: partial(Server, command) for name, command in commands.items()})


@contextlib.contextmanager
def _started(starts: dict[str, Callable[[], Server]]) -> Iterator[dict[str, Server]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(contextlib.closing(s())) for name, s in starts.items()}


def table(figures: dict[str, dict[str, list[float]]], peer: str = THEIRS, own: str = OURS) -> str:
    rows = [f"| Median | {own} | {peer} | Ratio | Range of ratios |", "|---|--:|--:|--:|--:|"]
    for figure, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(values[own], values[peer], strict=True)]
        rows.append(
            f"| {figure} | {median(values[own]):.4g} | {median(values[peer]):.4g} "
            f"| {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return "\n".join(rows)


def print_tables(figures: dict[str, dict[str, list[float]]]) -> None:
    """One for each peer, of the rounds that were completed."""
    for peer in dict.fromkeys(name for row in figures.values() for name in row if name != OURS):
        rows = {k: v for k, v in figures.items() if len(v.get(peer, ())) == len(v.get(OURS, ()))}
        print(table(rows, peer), end="\n\n")


def main() -> None:
    parts = ["distinct", "first_token", "shared", "start", "neighbour", "engines"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="Built for this CPU.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--turn", type=float, default=0.5, help="Seconds. Default: 0.5.")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--their-flags", default="", help="More options for llama-server.")
    parser.add_argument("--our-flags", default="", help="Such as --engine llamacpp.")
    parser.add_argument("--sampling", nargs="+", choices=SAMPLING, default=["greedy"])
    parser.add_argument("--requests", type=int, default=4, help="Of a lone user in a round.")
    parser.add_argument("--vllm", metavar="PYTHON", help="The interpreter of its environment.")
    options = parser.parse_args()
    program = shutil.which(options.llama_server) or parser.error("llama_server is not a program")
    options.llama_server = str(Path(program).absolute())
    if Path(options.model).exists():
        options.model = str(Path(options.model).absolute())
    comparison = Comparison(options)
    try:
        for part in options.only:
            getattr(comparison, part)()
    finally:
        print_tables(comparison.figures)


if __name__ == "__main__":
    main()
