"""tokenrig and llama-server in turns, on the same GGUF file and threads.

python -m benchmarks.serving PATH/TO/llama-server
"""

import argparse
import contextlib
import json
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.servers import Server
from tokenrig.config.machine import usable_cores
from tokenrig.models.prepare import prepare

TOKENRIG = [sys.executable, "-m", "tokenrig"]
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
                    figure = f"{users} at once, {sampling}, tokens/s"
                    # One user's request is so short that a hiccup would decide the round.
                    each = 4 if users == 1 else 1
                    self._throughput(figure, servers, users, each, 128, [*DISTINCT, *flags])

    def shared(self) -> None:
        # llama-server gives each slot an equal part of its cache, and a prompt must fit in one.
        with self._both(slots=16, their_cache=2 * CACHE_TOKENS) as servers:
            figure = "16 with a new shared prompt, tokens/s"
            self._throughput(figure, servers, 16, 1, 32, [*SHARED, *SAMPLING["greedy"]])

    def start(self) -> None:
        commands = self._commands(slots=32, their_cache=CACHE_TOKENS)
        for _, name in self._turns():
            with contextlib.closing(Server(commands[name])) as server:
                self._record("first answer after start, s", name, server.first_answer_s)
                self._record("memory after the first answer, MiB", name, server.memory_mib())
                _bench(server, 32, 1, 128, [*DISTINCT, *SAMPLING["sampled"]])
                self._record("memory after 32 at once, MiB", name, server.memory_mib())

    def _throughput(
        self,
        figure: str,
        servers: dict[str, Server],
        users: int,
        each: int,
        tokens: int,
        flags: list[str],
    ) -> None:
        # Both get the same prompts in a round, and neither has seen them before.
        seed = secrets.randbelow(2**30)
        for number, name in self._turns():
            seeded = [*flags, "--seed", str(seed + number)]
            self._record(figure, name, _bench(servers[name], users, each, tokens, seeded))

    def _turns(self) -> Iterator[tuple[int, str]]:
        """Who goes first alternates, so that a drift in the machine's speed favours neither."""
        for number in range(self._options.rounds):
            for name in (THEIRS, OURS) if number % 2 else (OURS, THEIRS):
                yield number, name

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


def _bench(server: Server, users: int, each: int, tokens: int, flags: list[str]) -> float:
    """Output tokens a second. A round counts only if the server did all the work asked for."""
    load = f"--concurrency {users} --requests-per-user {each} --max-tokens {tokens} --ignore-eos"
    command = [*TOKENRIG, "bench", server.url, *load.split(), *flags, "--idle-timeout", "10m"]
    with server.turn():
        run = subprocess.run([*command, "--json", "-"], capture_output=True, text=True)
    level = json.loads(run.stdout)["levels"][0] if run.returncode == 0 else None
    if level is None or level["output_tokens"] != users * each * tokens:
        raise SystemExit(f"A round was not completed:\n{run.stderr}")
    return float(level["output_tokens_per_s"])


def table(figures: dict[str, dict[str, list[float]]]) -> str:
    rows = [f"| Median | {OURS} | {THEIRS} | Ratio | Range of ratios |", "|---|--:|--:|--:|--:|"]
    for figure, values in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(values[OURS], values[THEIRS], strict=True)]
        rows.append(
            f"| {figure} | {median(values[OURS]):.3g} | {median(values[THEIRS]):.3g} "
            f"| {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return "\n".join(rows)


def main() -> None:
    parts = ["distinct", "shared", "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", help="Built for this CPU.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=5, choices=range(3, 101), metavar="3..100")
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
