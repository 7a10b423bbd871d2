"""What a `tokenrig bench` left behind, and one that runs in a process of its own."""

import contextlib
import json
import subprocess
from typing import NamedTuple

from tests.support.scripted_server import answer
from tests.support.server import TOKENRIG, environment
from tokenrig.loadtest.history import History


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def result(self):
        return json.loads(self.out)

    @property
    def level(self):
        (level,) = self.result["levels"]
        return level

    @property
    def warnings(self):
        return " ".join(self.result["warnings"])

    @property
    def records(self):
        return stored(self.result["id"])[1]


def stored(run="last"):
    with History() as history:
        result = history.result(run)
        return result, list(history.records(result, transcripts=True))


def first_then_answers(steps):
    return lambda request: steps if request.number == 0 else answer()


@contextlib.contextmanager
def started(url, options, folder, verb="bench", **more):
    command = [*TOKENRIG, verb, url, *options.split(), "--json", "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(), **pipes, **more) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process):
    out, err = process.communicate(timeout=120)
    return Ran(process.returncode, out, err)
