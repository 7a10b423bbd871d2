"""tokenrig and llama-server in turns, on the same GGUF file and threads.

python -m benchmarks.serving PATH/TO/llama-server
"""

import argparse
import contextlib
import secrets
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.servers import Server
from benchmarks.turns import TOKENRIG, Load, run_round
from tokenrig.config.machine import usable_cores
from tokenrig.models.prepare import prepare

OURS, THEIRS = "tokenrig", "llama-server"
CACHE_TOKENS = 16384
SAMPLING = {
    "greedy": ["--temperature", "0"],
    "sampled": ["--temperature", "0.8", "--extra", '{"top_p": 0.95, "top_k": 40, "min_p": 0}'],
}
# The chat template adds 30 tokens, 24 of them the same in every request.
DISTINCT = ["--input-tokens", "78"]
SHARED = ["--input-tokens", "1016", "--prefix-tokens", "1000"]


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._gguf = prepare(options.model).gguf
        self.figures: dict[str, dict[str, list[float]]] = {}

    def distinct(self) -> None:
        with self._both(slots=32, their_cache=CACHE_TOKENS) as servers:
            for users in self._options.users:
                for sampling, flags in SAMPLING.items():
                    # One request alone is over in too few turns.
                    load = Load(users, 4 if users == 1 else 1, 128, [*DISTINCT, *flags])
                    self._throughput(f"{users} at once, {sampling}, tokens/s", servers, load)

    def shared(self) -> None:
        # llama-server gives each slot an equal part of its cache, and a prompt must fit in one.
        with self._both(slots=16, their_cache=2 * CACHE_TOKENS) as servers:
            load = Load(16, 1, 32, [*SHARED, *SAMPLING["greedy"]])
            self._throughput("16 with a new shared prompt, tokens/s", servers, load)

    def start(self) -> None:
        commands = self._commands(slots=32, their_cache=CACHE_TOKENS)
        load = Load(32, 1, 128, [*DISTINCT, *SAMPLING["sampled"]])
        for names in self._orders():
            for name in names:
                with contextlib.closing(Server(commands[name])) as server:
                    self._record("first answer after start, s", name, server.first_answer_s)
                    self._record("memory after the first answer, MiB", name, server.memory_mib())
                    run_round([server], load, self._options.turn)
                    self._record("memory after 32 at once, MiB", name, server.memory_mib())

    def _throughput(self, figure: str, servers: dict[str, Server], load: Load) -> None:
        for names in self._orders():
            # Both get the same prompts, and neither has seen them before.
            seeded = load._replace(flags=[*load.flags, "--seed", str(secrets.randbelow(2**30))])
            speeds = run_round([servers[name] for name in names], seeded, self._options.turn)
            for name, speed in zip(names, speeds, strict=True):
                self._record(figure, name, speed)

    def _orders(self) -> list[tuple[str, str]]:
        """For each round, who goes first."""
        return [(THEIRS, OURS) if n % 2 else (OURS, THEIRS) for n in range(self._options.rounds)]

    def _record(self, figure: str, name: str, value: float) -> None:
        self.figures.setdefault(figure, {OURS: [], THEIRS: []})[name].append(value)
        print(f"{figure}: {name} {value:.4g}", file=sys.stderr, flush=True)

    def _commands(self, *, slots: int, their_cache: int) -> dict[str, list[str]]:
        options, threads = self._options, self._options.threads
        ours = f"--threads {threads} --slots {slots} --cache-tokens {CACHE_TOKENS}"
        theirs = f"--threads {threads} --parallel {slots} --ctx-size {their_cache} --offline"
        theirs += f" {options.their_flags}"
        return {
            OURS: [*TOKENRIG, "serve", options.model, *ours.split()],
            THEIRS: [options.llama_server, "--model", self._gguf, *shlex.split(theirs)],
        }

    @contextlib.contextmanager
    def _both(self, *, slots: int, their_cache: int) -> Iterator[dict[str, Server]]:
        commands = self._commands(slots=slots, their_cache=their_cache)
        with contextlib.ExitStack() as stack:
            yield {
                name: stack.enter_context(contextlib.closing(Server(command)))
                for name, command in commands.items()
            }


def table(figures: dict[str, dict[str, list[float]]], peer: str = THEIRS, own: str = OURS) -> str:
    rows = [f"| Median | {own} | {peer} | Ratio | Range of ratios |", "|---|--:|--:|--:|--:|"]
    for figure, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(values[own], values[peer], strict=True)]
        rows.append(
            f"| {figure} | {median(values[own]):.3g} | {median(values[peer]):.3g} "
            f"| {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return "\n".join(rows)


def main() -> None:
    parts = ["distinct", "shared", "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="Built for this CPU.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--turn", type=float, default=0.5, help="Seconds. Default: 0.5.")
    parser.add_argument("--users", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--their-flags", default="", help="More options for llama-server.")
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
        whole = {k: v for k, v in comparison.figures.items() if len(v[OURS]) == len(v[THEIRS])}
        print(table(whole))


if __name__ == "__main__":
    main()
