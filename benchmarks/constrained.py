"""Decoding under a JSON schema and free decoding in turns, on the same prompts.

python -m benchmarks.constrained
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import openai

from benchmarks.servers import Server
from benchmarks.serving import table
from benchmarks.turns import TOKENRIG, Load, run_round
from tokenrig.chat_format.tool_prompt import describe_response_format
from tokenrig.config.machine import usable_cores
from tokenrig.core.requests import Generation

CONSTRAINED, FREE = "constrained", "free"
_PORT = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "sights": {"type": "string"},
        "berths": {"type": "integer", "minimum": 0, "maximum": 999},
        "tide": {"enum": ["high", "low"]},
    },
    "required": ["name", "sights", "berths", "tide"],
}
# No reply is long enough to be whole, so all run to the token limit.
_SCHEMA = {"type": "array", "items": _PORT, "minItems": 200}
FORMAT = {"type": "json_schema", "json_schema": {"name": "ports", "schema": _SCHEMA}}
# The last needs the grammar's whole mask for every token, and the others only after a refusal.
SAMPLING: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "top-k and top-p": {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
}


def _chat(side: str, number: int) -> list[Any]:
    """The free side is told what the server tells the other about the schema."""
    told = describe_response_format(Generation((), response_format=FORMAT))
    question = {"role": "user", "content": f"{number}: list the ports of the Atlantic coast."}
    return [{"role": "system", "content": "Be exact." + f"\n\n{told}" * (side == FREE)}, question]


def _format(side: str) -> dict[str, Any]:
    return {"response_format": FORMAT} if side == CONSTRAINED else {}


def _prompt_tokens(side: str, server: Server) -> int:
    """Also has the grammar compiled and the shared prefix cached."""
    with server.turn(), openai.OpenAI(base_url=server.url, api_key="none") as client:
        reply = client.chat.completions.create(
            model=server.model, messages=_chat(side, 0), max_tokens=1, **_format(side)
        )
    return reply.usage.prompt_tokens


def _round(
    servers: dict[str, Server], sampling: dict[str, float], options: argparse.Namespace
) -> dict[str, float]:
    numbers = random.sample(range(10**5, 10**6), options.users)
    with tempfile.TemporaryDirectory() as folder:
        for side, server in servers.items():
            dataset = Path(folder, f"{side}.jsonl")
            dataset.write_text("\n".join(json.dumps({"messages": _chat(side, n)}) for n in numbers))
            extra = json.dumps(sampling | _format(side))
            server.endless = ["--ignore-eos", "--dataset", str(dataset), "--extra", extra]
        load = Load(options.users, 1, options.tokens, [])
        speeds = run_round(list(servers.values()), load, options.turn)
    return dict(zip(servers, speeds, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--engine", default="native", choices=["native", "llamacpp", "transformers"]
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--users", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=96, help="In each reply. Default: 96.")
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 101), metavar="N")
    parser.add_argument("--turn", type=float, default=0.25, help="Seconds. Default: 0.25.")
    options = parser.parse_args()
    model = str(Path(options.model).absolute()) if Path(options.model).exists() else options.model
    flags = f"--engine {options.engine} --threads {options.threads} --cache-tokens 8192"
    figures: dict[str, dict[str, list[float]]] = {}
    with contextlib.ExitStack() as stack:
        servers = {
            side: stack.enter_context(
                contextlib.closing(Server([*TOKENRIG, "serve", model, *flags.split()]))
            )
            for side in (CONSTRAINED, FREE)
        }
        sizes = {side: _prompt_tokens(side, server) for side, server in servers.items()}
        if sizes[CONSTRAINED] != sizes[FREE]:
            raise SystemExit(f"The two sides' prompts differ in length: {sizes}")
        for name, sampling in SAMPLING.items():
            speeds = figures[f"{options.users} at once, {name}, tokens/s"] = {}
            for _ in range(options.rounds):
                servers = dict(reversed(servers.items()))
                for side, speed in _round(servers, sampling, options).items():
                    speeds.setdefault(side, []).append(speed)
                    print(f"{name}: {side} {speed:.4g}", file=sys.stderr, flush=True)
    print(table(figures, FREE, CONSTRAINED))


if __name__ == "__main__":
    main()
