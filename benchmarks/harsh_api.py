"""Whether bad requests get a 500, a hang, or a reply that /openapi.json doesn't describe.

    unshare -rn sh -c 'ip link set lo up && python -m benchmarks.harsh_api --schemathesis PATH'

Valid requests to tiny models and the console are spoiled field by field. Then schemathesis, if it
is named, generates requests from the document. The server has a scratch home and no network.
"""

import argparse
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jsonschema

from tests.support.fuzzing.mutants import ODD, field_by_field
from tests.support.fuzzing.valid_bodies import BODIES, CONSOLE_BODIES
from tests.support.server import Answer, Server
from tests.support.stored_runs import failure, record, store_run
from tests.support.tiny_gguf import write_tiny_encoder, write_tiny_gguf

KEY = "the-key-of-this-trial"
SIGNED = {"authorization": f"Bearer {KEY}"}
# They would open or delete a generated path, call a generated address, or send load.
LEFT_OUT = (
    r"^DELETE /v1/models/\{|/(import|start|load|loadmodel|pull|cancel-pull|try|again)$"
    r"|^POST .*/runs$"
)
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_headers_conformance,response_schema_conformance"
)


class Trial:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.document = server.ask("/openapi.json", headers=SIGNED).json()
        self.statuses, self.faults = Counter[int](), 0

    def ask(self, route: str, path: str, body: Any, change: str) -> Answer:
        answer = self._server.ask(path, body, SIGNED)
        self.statuses[answer.status] += 1
        try:
            assert answer.status < 500, answer.body
            if operations := self.document["paths"].get(route):
                self._check(answer, operations["get" if body is None else "post"]["responses"])
        except (AssertionError, KeyError, ValueError, jsonschema.ValidationError) as fault:
            self.faults += 1
            print(f"{path:.200} {change}: {answer.status} {str(fault)[:200]!r}", flush=True)
        return answer

    def _check(self, answer: Answer, responses: dict[str, Any]) -> None:
        kind = answer.headers.get_content_type()
        content = responses.get(str(answer.status), responses["default"])["content"][kind]
        if schema := content.get("schema"):
            whole = schema | {"components": self.document["components"]}
            for data in answer.events if kind == "text/event-stream" else [answer.body]:
                if data != "[DONE]":
                    jsonschema.Draft202012Validator(whole).validate(json.loads(data))


def inference(trial: Trial) -> None:
    for path, body in BODIES:
        assert trial.ask(path, path, body, "whole").status == 200, path
        content = trial.document["paths"][path]["post"]["responses"]["200"]["content"]
        for number, (change, mutant) in enumerate(field_by_field(body)):
            streamed = {"stream": True} if "text/event-stream" in content and number % 2 else {}
            trial.ask(path, path, mutant | streamed, change)


def console(trial: Trial) -> None:
    """What is accepted is stored, so its page must show it too."""
    for path, body in CONSOLE_BODIES:
        assert trial.ask(path, path, body, "whole").status == 200, path
        for change, mutant in field_by_field(body):
            if (answer := trial.ask(path, path, mutant, change)).status == 200:
                page = f"{path.replace('api', 'console')}/{answer.json()['id']}"
                trial.ask("", page, None, change)
        trial.ask(path, path, None, "all")
        trial.ask("", path.replace("api", "console"), None, "all")


def queries(trial: Trial) -> None:
    """Of a stored run, in JSON and as a page."""
    run = store_run([record(0, 0.0), record(1, 0.1), failure(2, 0.2)]).id
    needed = {"level": 0, "number": 0, "run": [run, run]}
    for route, operations in trial.document["paths"].items():
        given = operations.get("get", {}).get("parameters", ())
        names = [parameter["name"] for parameter in given if parameter["in"] == "query"]
        valid, path = {n: needed[n] for n in names if n in needed}, route.replace("{run_id}", run)
        for name, odd in itertools.product(names, ODD):
            query = urlencode(valid | {name: odd}, doseq=True, errors="surrogatepass")
            trial.ask(route, f"{path}?{query}", None, "")
            trial.ask("", f"{path.replace('api', 'console')}?{query}", None, "")


def run_schemathesis(program: Path, server: Server, folder: str, seconds: int) -> bool:
    command = [program.absolute(), "run", f"{server.url}/openapi.json", "--checks", CHECKS]
    command += ["--header", f"authorization:Bearer {KEY}", "--exclude-name-regex", LEFT_OUT]
    command += ["--max-time", str(seconds), "--max-examples", "20", "--seed", "1", "--no-shrink"]
    command += ["--request-timeout", "30", "--max-redirects", "0", "--generation-database", "none"]
    command += ["--suppress-health-check", "all", "--continue-on-failure"]
    return subprocess.run(command, cwd=folder).returncode == 0


def main() -> None:
    parts = {part.__name__: part for part in (inference, queries, console)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=parts, default=parts, help="what is spoiled")
    parser.add_argument("--schemathesis", type=Path, help="its `st`, from any environment")
    parser.add_argument("--seconds", type=int, default=120, help="for schemathesis")
    given = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This needs a network with loopback alone. --help shows how to make one.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {name: f"{folder}/{name}" for name in ("TOKENRIG_HOME", "TOKENRIG_CACHE")}
        os.environ |= {"HF_HOME": f"{folder}/hub", "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
        os.environ["TOKENRIG_DATABASE_URL"] = ""
        chat = write_tiny_gguf(f"{folder}/chat.gguf", "plain")
        embed = write_tiny_encoder(f"{folder}/embed.gguf")
        config = f"""
            [models]
            chat = {{ source = "{chat}", defaults = {{ max_tokens = 8 }} }}
            embed = {{ source = "{embed}" }}
        """
        with Server(config=config, TOKENRIG_ADMIN_KEY=KEY) as server:
            sound = True
            for name in given.only:
                parts[name](trial := Trial(server))
                sound &= not trial.faults
                counts = f"{trial.statuses.total()} requests, {trial.faults} faults"
                print(f"{name}: {counts}, statuses {dict(trial.statuses)}", flush=True)
            if given.schemathesis:
                sound &= run_schemathesis(given.schemathesis, server, folder, given.seconds)
            tracebacks = server.log.split("Traceback (most recent call last):")[1:]
            for text in dict.fromkeys(text.split("\n20")[0][-900:] for text in tracebacks):
                print(f"The server logged:\n{text}")
            sys.exit(not sound or bool(tracebacks) or server.ask("/health").status != 200)


if __name__ == "__main__":
    main()
