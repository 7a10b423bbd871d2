"""tokenrig as a user starts it: a process of its own."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import openai
import psutil

TOKENRIG = [sys.executable, "-m", "tokenrig"]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def environment(**changes):
    """Without the keys of whoever runs the tests."""
    return {k: v for k, v in os.environ.items() if not k.endswith("_KEY")} | changes


def run_tokenrig(*arguments, cwd=None, stdin="", **variables):
    with tempfile.TemporaryDirectory() as empty:
        return subprocess.run(
            [*TOKENRIG, *map(str, arguments)],
            cwd=cwd or empty,
            env=environment(**variables),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=240,
        )


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json()["error"]

    @property
    def events(self):
        return [line[6:] for line in self.body.decode().split("\n") if line.startswith("data: ")]


class Server:
    """`tokenrig serve` with one thread, on a free port."""

    def __init__(self, *arguments, config=None, port=0, threads=1, **variables):
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        if config is not None:
            (folder / "tokenrig.toml").write_text(config)
        self._log = folder / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*TOKENRIG, "serve", *map(str, [*arguments, "--port", port, "--threads", threads])],
                cwd=folder,
                env=environment(**variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.url = f"http://127.0.0.1:{port}"

    @classmethod
    def at(cls, url):
        """To send requests to a server that was started in another way."""
        server = cls.__new__(cls)
        server.url = url
        return server

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log
            return re.search(r"Serving .* at (\S+)/v1\b", self.log)

        try:
            self.url = wait_until(announced, timeout=240)[1]
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, text):
        """A thread of its own writes the log, so a line may come after the reply."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: text in self.log, 20)
        assert text in self.log

    @property
    def worker(self):
        (worker,) = self.workers
        return worker

    @property
    def workers(self):
        return self._running("worker:run")

    @property
    def consoles(self):
        return self._running("console.process:run")

    def _running(self, entry):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                if entry in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def client(self, key="none", *, strict=False):
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            _strict_response_validation=strict,
        )

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True
        )

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=200)

    def send(self, path, body=None, headers=None, method=None):
        """A connection on which the request has been sent, and nothing read."""
        connection = self.connect()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, *request, **more):
        return answer_on(self.send(*request, **more))


def answer_on(connection):
    try:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()
