"""A server under test: started on loopback, and frozen whenever it is not its turn."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

import psutil

_START_TIMEOUT_S = 300
_HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


class Server:
    def __init__(
        self,
        command: Sequence[str],
        endless: Sequence[str] = ("--ignore-eos",),
        *,
        model: str | None = None,
        variables: Mapping[str, str] | None = None,
        neighbour: Sequence[str] = (),
    ) -> None:
        """Returns once the server has given its first answer, and leaves it frozen.

        `endless` are the load tester's options that make this server go on past an end token.
        In the values of `variables`, `{folder}` is the server's own and `{port}` its port.
        `neighbour` is a command that runs whenever this server does, once it has started.
        """
        self.endless = endless
        self._hello = json.dumps(_HELLO | ({"model": model} if model else {}))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/v1"
        # An empty folder and no settings from the environment: the command says everything.
        self._folder = tempfile.TemporaryDirectory()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed with the server)
        ignored = ("LLAMA_", "OLLAMA_", "VLLM_", "TOKENRIG_API_KEY", "TOKENRIG_ADMIN_KEY")
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith(ignored)}
        for name, value in (variables or {}).items():
            self._variables[name] = value.format(folder=self._folder.name, port=self._port)
        self._neighbours: list[psutil.Process] = []
        started = time.monotonic()
        self._process = psutil.Popen(
            [*command, *self._address()],
            cwd=self._folder.name,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
        )
        try:
            while not self._answers():
                if (
                    self._process.poll() is not None
                    or time.monotonic() > started + _START_TIMEOUT_S
                ):
                    self._log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{self._log.read()[-2000:]}")
                time.sleep(0.02)
        except BaseException:
            self.close()
            raise
        self.first_answer_s = time.monotonic() - started
        self.model = model or self._model_name()
        if neighbour:
            # In a session of its own, as another program would be.
            self._neighbours.append(psutil.Popen(neighbour, start_new_session=True))
        self._freeze()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        for process in self._family():
            process.resume()
        try:
            yield
        finally:
            self._freeze()

    def memory_mib(self) -> float:
        """Resident memory, summed over its processes. Pages that they share count for each."""
        return sum(process.memory_info().rss for process in self._family()) / 2**20

    def close(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._family():
                process.kill()
        psutil.wait_procs([self._process, *self._neighbours])
        self._log.close()
        self._folder.cleanup()

    def _address(self) -> list[str]:
        return ["--host", "127.0.0.1", "--port", str(self._port)]

    def _freeze(self) -> None:
        for process in self._family():
            process.suspend()

    def _family(self) -> list[psutil.Process]:
        return [*self._process.children(recursive=True), self._process, *self._neighbours]

    def _model_name(self) -> str:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("GET", "/v1/models")
            return json.load(connection.getresponse())["data"][0]["id"]

    def _answers(self) -> bool:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_START_TIMEOUT_S)
        with contextlib.closing(connection), contextlib.suppress(OSError):
            headers = {"content-type": "application/json"}
            connection.request("POST", "/v1/chat/completions", self._hello, headers)
            return connection.getresponse().status == 200
        return False
