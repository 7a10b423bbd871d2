"""One round: every server gets the same load, and they take short turns at having the machine.

A shared machine's speed can change by a third from one second to the next, which drowns a
difference of a few percent between runs made one after the other. Short turns give each server the
same share of the slow spells. Only the time in which a server was not frozen counts against it.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.servers import Server

TOKENRIG = [sys.executable, "-m", "tokenrig"]
# For the load tester to connect and send, so that its clock starts before any turn does.
_SETTLE_S = 0.3


class Load(NamedTuple):
    users: int
    requests_each: int
    tokens_out: int
    flags: Sequence[str]
    # Whether replies go on past their end, on the servers that can be told to.
    endless: bool = True


class Outcome(NamedTuple):
    tokens_per_s: float
    # The means of a request.
    tokens_in: float
    tokens_out: float


class _Contestant:
    def __init__(self, server: Server, load: Load, home: str) -> None:
        self._server = server
        endless = server.endless if load.endless else ()
        self._requests = load.users * load.requests_each
        self._tokens = self._requests * load.tokens_out if endless else None
        self._turns: list[tuple[float, float]] = []
        options = (
            f"--concurrency {load.users} --max-tokens {load.tokens_out} "
            f"--requests-per-user {load.requests_each} --json - "
            "--timeout 1h --idle-timeout 1h"
        )
        self.tester = subprocess.Popen(
            [
                *TOKENRIG,
                "bench",
                server.url,
                "--model",
                server.model,
                *options.split(),
                *endless,
                *load.flags,
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # These runs' times include the other servers' turns, so they are not worth keeping.
            env=os.environ | {"TOKENRIG_HOME": home, "TOKENRIG_DATABASE_URL": ""},
        )
        # It says "Measuring" just before its clock starts.
        self._said = ""
        for line in self.tester.stderr:
            self._said += line
            if line.startswith("Measuring"):
                break
        self._started = time.monotonic()

    def take_turn(self, seconds: float) -> None:
        with self._server.turn():
            began = time.monotonic()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.tester.wait(seconds)
        self._turns.append((began, time.monotonic()))

    def outcome(self) -> Outcome:
        """A round counts only if the server did all the work that was asked for."""
        document, rest = self.tester.communicate()
        level = json.loads(document)["levels"][0] if self.tester.returncode == 0 else None
        whole = level is not None and level["requests"]["ok"] == self._requests
        if not whole or self._tokens not in (None, level["output_tokens"]):
            raise SystemExit(f"A round was not completed:\n{self._said}{rest}")
        end = self._started + level["duration_s"]
        seconds = sum(max(0, min(stop, end) - began) for began, stop in self._turns)
        read, written = level["input_tokens"] or 0, level["output_tokens"]
        return Outcome(written / seconds, read / self._requests, written / self._requests)


def run_round(servers: Sequence[Server], load: Load, turn_s: float) -> list[float]:
    """Each server's output tokens a second."""
    return [outcome.tokens_per_s for outcome in outcomes(servers, load, turn_s)]


def outcomes(servers: Sequence[Server], load: Load, turn_s: float) -> list[Outcome]:
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory())
        contestants = []
        for server in servers:
            contestants.append(_Contestant(server, load, home))
            stack.callback(contestants[-1].tester.kill)
        time.sleep(_SETTLE_S)
        while busy := [one for one in contestants if one.tester.poll() is None]:
            for contestant in busy:
                contestant.take_turn(turn_s)
        return [contestant.outcome() for contestant in contestants]
