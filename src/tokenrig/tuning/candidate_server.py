"""A candidate's server: `tokenrig serve` on loopback, with a home and a key of its own."""

import asyncio
import os
import re
import secrets
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import tomlkit

from tokenrig.config.settings import Settings
from tokenrig.core.errors import TokenrigError
from tokenrig.engines.managed.program_process import SEE_LOG
from tokenrig.process.process_group import ProcessGroup

MODEL = "candidate"
_ANNOUNCEMENT = re.compile(r"Serving .* at (http://127\.0\.0\.1:\d+)/v1")
# These are left out, so that no other model answers for the candidate and no timer unloads it.
_MULTI_MODEL_SETTINGS = ("aliases", "fallback", "idle_unload")
_NO_LIMIT = aiohttp.ClientTimeout()
_QUOTED_LINES = 3


class CandidateServer:
    """Starts at once. It can't outlive this process."""

    def __init__(self, table: dict[str, Any], context: Settings, scratch: Path) -> None:
        self.key, self.url = secrets.token_urlsafe(), ""
        self._lines = deque[str](maxlen=200)
        self._announced = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        home = Path(tempfile.mkdtemp(dir=scratch))
        limit = context.server.memory_limit
        document = {
            "server": {} if limit is None else {"memory_limit": limit},
            "limits": msgspec.to_builtins(context.limits),
            "models": {MODEL: {k: v for k, v in table.items() if k not in _MULTI_MODEL_SETTINGS}},
        }
        config = home / "tokenrig.toml"
        config.write_text(tomlkit.dumps(document), "utf-8")
        # Each is set, so that a .env file can't bring the user's own back.
        private = {
            "TOKENRIG_HOME": str(home),
            "TOKENRIG_DATABASE_URL": "",
            "TOKENRIG_API_KEY": self.key,
            "TOKENRIG_ADMIN_KEY": secrets.token_urlsafe(),
        }
        serve = ["serve", MODEL, "--config", str(config), "--host", "127.0.0.1", "--port", "0"]
        command = [sys.executable, "-P", "-m", "tokenrig", *serve]
        self._group = ProcessGroup(command, {**os.environ, **private}, self._read)
        self._ending = asyncio.ensure_future(self._group.ended())

    async def ready(self) -> None:
        announced = asyncio.ensure_future(self._announced.wait())
        try:
            await asyncio.wait([announced, self._ending], return_when=asyncio.FIRST_COMPLETED)
        finally:
            announced.cancel()
        if cause := self.exit_reason():
            raise TokenrigError(cause)

    def exit_reason(self) -> str | None:
        if not self._ending.done():
            return None
        # The error only refers to the log for an external program's last lines, so quote them.
        quoted = [line.removeprefix("| ") for line in self._lines if line.startswith("| ")]
        for line in self._lines:
            if line.startswith("Error: "):
                error = line.removeprefix("Error: ").partition(f" {SEE_LOG}")[0]
                return " ".join((error, *quoted[-_QUOTED_LINES:]))
        return f"Its server {self._ending.result()}."

    def resident_bytes(self) -> int:
        return self._group.resident_bytes()

    async def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Calls the server with no timeout, so the caller must apply one."""
        method, payload = ("GET", None) if body is None else ("POST", {"model": MODEL} | body)
        headers = {"Authorization": f"Bearer {self.key}"}
        try:
            async with aiohttp.request(
                method, self.url + path, json=payload, headers=headers, timeout=_NO_LIMIT
            ) as response:
                answer = await response.json()
        except aiohttp.ClientError as error:
            raise TokenrigError(
                self.exit_reason() or f"Its server did not answer: {error}."
            ) from None
        if response.status != 200:
            raise TokenrigError(answer["error"]["message"])
        return answer

    async def close(self) -> None:
        await self._group.close()
        self._ending.cancel()

    def _read(self, line: str) -> None:
        self._lines.append(line.strip())
        if not self.url and (found := _ANNOUNCEMENT.match(line)):
            self.url = found[1]
            self._loop.call_soon_threadsafe(self._announced.set)
