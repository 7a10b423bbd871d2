"""tokenrig as `tokenrig tune` configured it, in turns with llama-server, Ollama and vLLM.

python -m benchmarks.fastest --config 1=one.toml 8=eight.toml --llama-server PROGRAM
"""

import argparse
import contextlib
import json
import random
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import peer_servers, tasks
from benchmarks.servers import Server
from benchmarks.serving import OURS, SAMPLING, THEIRS, print_tables
from benchmarks.turns import TOKENRIG, Load, outcomes
from tokenrig.config.file import load_settings
from tokenrig.config.machine import usable_cores
from tokenrig.core.errors import TokenrigError
from tokenrig.models.prepare import prepare

ROWS = ["users", "edit", "prose"]
PLAIN = "tokenrig without speculation"
# The chat template adds 30 tokens.
STORY_TOKENS, TOKENS_OUT, CONTEXT = 78, 128, 512
EDIT_TOKENS_OUT = 256

Servers = dict[str, Server]


class Contest:
    def __init__(self, options: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._options, self._stack = options, stack
        self._files = prepare(options.model)
        self._tokenizer = Tokenizer.from_file(f"{self._files.original}/tokenizer.json")
        self._prompts = Path(stack.enter_context(tempfile.TemporaryDirectory()), "prompts.jsonl")
        self.figures: dict[str, dict[str, list[float]]] = {}

    def users(self) -> None:
        options, gguf = self._options, self._files.gguf
        lasting: Servers = {}
        if options.vllm:
            # It takes a minute to start, and sizes nothing by its number of users.
            sizes = {"users": max(options.users), "context": CONTEXT, "threads": options.threads}
            flags = shlex.split(options.vllm_flags)
            server = peer_servers.vllm(options.vllm, self._files.original, **sizes, flags=flags)
            lasting["vLLM"] = self._stack.enter_context(contextlib.closing(server))
        for users in options.users:
            sizes = {"users": users, "context": CONTEXT, "threads": options.threads}
            with contextlib.ExitStack() as stack:
                servers = {OURS: _kept(stack, self._ours(users, speculation=False))}
                if options.llama_server:
                    flags = shlex.split(options.their_flags)
                    server = peer_servers.llama_server(
                        options.llama_server, gguf, **sizes, flags=flags
                    )
                    servers[THEIRS] = _kept(stack, server)
                if options.ollama:
                    servers["Ollama"] = _kept(
                        stack, peer_servers.Ollama(options.ollama, gguf, **sizes)
                    )
                each = options.requests if users == 1 else 1
                load = Load(users, each, TOKENS_OUT, SAMPLING["greedy"])
                self._row(f"{users} at once", servers | lasting, load, self._story)

    def edit(self) -> None:
        options = self._options
        sizes = {"users": 1, "context": CONTEXT, "threads": options.threads}
        with contextlib.ExitStack() as stack:
            servers = self._with_and_without(stack)
            guessing = {f"{THEIRS} {flags}": flags for flags in options.their_speculation}
            for name, more in ({THEIRS: ""} | guessing).items() if options.llama_server else ():
                flags = shlex.split(f"{options.their_flags} {more}")
                server = peer_servers.llama_server(
                    options.llama_server, self._files.gguf, **sizes, flags=flags
                )
                servers[name] = _kept(stack, server)
            load = Load(1, options.requests, EDIT_TOKENS_OUT, SAMPLING["greedy"], endless=False)
            self._row("an edit, with speculation", servers, load, tasks.edit)

    def prose(self) -> None:
        with contextlib.ExitStack() as stack:
            # Sampled: a small greedy model repeats itself, which flatters speculation.
            load = Load(1, self._options.requests, TOKENS_OUT, SAMPLING["sampled"])
            self._row("prose, with speculation", self._with_and_without(stack), load, self._story)

    def _row(
        self, row: str, servers: Servers, load: Load, prompt: Callable[[random.Random], str]
    ) -> None:
        options, names = self._options, list(servers)
        warm_up = Load(load.users, 1, 4, ["--input-tokens", "8", *load.flags], endless=False)
        outcomes(list(servers.values()), warm_up, options.turn)
        load = load._replace(flags=[*load.flags, "--dataset", str(self._prompts)])
        chance, began = random.Random(f"{options.seed}/{row}"), time.monotonic()
        for done in range(options.rounds):
            if done and (time.monotonic() - began) * (done + 1) / done > options.row_seconds:
                break
            # All get the same prompts, and none has seen them before.
            lines = (json.dumps(prompt(chance)) for _ in range(load.users * load.requests_each))
            self._prompts.write_text("\n".join(lines))
            results = outcomes([servers[name] for name in names], load, options.turn)
            for name, (speed, tokens_in, tokens_out) in zip(names, results, strict=True):
                self.figures.setdefault(f"{row}, tokens/s", {}).setdefault(name, []).append(speed)
                said = f"{speed:.1f} tokens/s ({tokens_in:.0f} in, {tokens_out:.0f} out)"
                print(f"{row}, round {done + 1}: {name} {said}", file=sys.stderr, flush=True)
            names = [*names[1:], names[0]]

    def _story(self, chance: random.Random) -> str:
        return tasks.story(chance, self._tokenizer, STORY_TOKENS)

    def _with_and_without(self, stack: contextlib.ExitStack) -> Servers:
        return {
            name: _kept(stack, self._ours(1, speculation=name == OURS)) for name in (OURS, PLAIN)
        }

    def _ours(self, users: int, *, speculation: bool) -> Server:
        options = self._options
        name, flags = options.model, ["--threads", str(options.threads)]
        if users in options.config:
            file, name = options.config[users]
            flags = ["--config", file]
        flags.append("--speculation" if speculation else "--no-speculation")
        home = {"TOKENRIG_HOME": "{folder}", "TOKENRIG_DATABASE_URL": ""}
        return Server([*TOKENRIG, "serve", name, *flags], model=name, variables=home)


def _kept(stack: contextlib.ExitStack, server: Server) -> Server:
    return stack.enter_context(contextlib.closing(server))


def _program(name: str) -> str:
    if (found := shutil.which(name)) is None:
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(found).absolute())


def _configuration(text: str) -> tuple[int, tuple[str, str]]:
    """The number of users, then the file and the name of its model."""
    users, _, file = text.partition("=")
    if not (users.isdecimal() and file):
        raise argparse.ArgumentTypeError(f"{text} is not USERS=FILE")
    try:
        names = list(load_settings(Path(file)).models)
    except TokenrigError as error:
        raise argparse.ArgumentTypeError(error.message) from None
    if len(names) != 1:
        raise argparse.ArgumentTypeError(f"{file} must have exactly one model")
    return int(users), (str(Path(file).absolute()), names[0])


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, {"type": int, "choices": range(1, 257), "metavar": "N"}
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="In safetensors.")
    add("--config", type=_configuration, nargs="+", default=[], metavar="USERS=FILE")
    add("--llama-server", type=_program, metavar="PROGRAM", help="Built for this CPU.")
    add("--their-flags", default="", help="More options for llama-server.")
    add(
        "--their-speculation",
        action="append",
        metavar="FLAGS",
        help="One more llama-server for the edit. Default: --spec-type ngram-simple.",
    )
    add("--ollama", type=_program, metavar="PROGRAM", help="Gets SmolLM2's chat template.")
    add("--vllm", type=_program, metavar="PYTHON", help="The interpreter of its environment.")
    add("--vllm-flags", default="", help="More options for vLLM.")
    add("--threads", **count, default=usable_cores(), help="For all but a configured tokenrig.")
    add("--only", nargs="+", choices=ROWS, default=ROWS)
    add("--users", **count, nargs="+", default=[1, 8, 32])
    add("--requests", **count, default=2, help="Of a lone user in a round. Default: 2.")
    add("--rounds", **count, default=5)
    add(
        "--row-seconds",
        type=float,
        default=float("inf"),
        help="After a row's first round, start none that would end later than this.",
    )
    add("--turn", type=float, default=0.5, help="Seconds. Default: 0.5.")
    add("--seed", type=int, default=0, help="For the prompts.")
    options = parser.parse_args()
    options.config = dict(options.config)
    options.their_speculation = options.their_speculation or ["--spec-type ngram-simple"]
    needed = {*(options.users if "users" in options.only else ())}
    needed |= {1} if options.only != ["users"] else set()
    if options.config and (missing := needed - set(options.config)):
        parser.error(f"--config has no file for {min(missing)} user(s)")
    if Path(options.model).exists():
        options.model = str(Path(options.model).absolute())
    return options


def main() -> None:
    options = _options()
    with contextlib.ExitStack() as stack:
        contest = Contest(options, stack)
        try:
            for row in options.only:
                getattr(contest, row)()
        finally:
            print_tables(contest.figures)


if __name__ == "__main__":
    main()
