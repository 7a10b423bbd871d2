"""A child process for work that reads every chunk of a run: exports, reports and digests.

In a thread, that work would hold the GIL and slow every page. The child runs at low priority. It
answers with one line, which is empty or an error, and then with the file's bytes.
"""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from typing import Literal

import msgspec

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.loadtest.history import History
from tokenrig.loadtest.report.export import export, find_writer
from tokenrig.process.channel import Channel, frame
from tokenrig.process.spawn import describe_exit, spawn

log = logging.getLogger("tokenrig")

_ENTRY = "tokenrig.console.runs.export_worker:run"
_NICENESS = 15
_PIECE = 2**16


class ExportTask(msgspec.Struct, frozen=True):
    run_id: str
    what: Literal["digests", "report", "requests", "chunks"]
    format: str = ""


class ExportWorker:
    """Starts the child at once. The caller must call `close`, which kills it."""

    def __init__(self, export_task: ExportTask) -> None:
        self._process, self._socket = spawn(_ENTRY, os.environ, own_session=False)
        self._socket.sendall(frame(export_task))
        self._socket.setblocking(False)

    async def accepted(self) -> None:
        line = b""
        while not line.endswith(b"\n"):
            if not (more := await self._receive(1)):
                raise await self._failure()
            line += more
        if line.strip():
            raise InvalidInput(msgspec.json.decode(line, type=str))

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yields the file. The child blocks while nothing is read, so memory use stays small."""
        while piece := await self._receive(_PIECE):
            yield piece
        if await asyncio.to_thread(self._process.wait):
            raise await self._failure()

    def close(self) -> None:
        self._process.kill()
        self._socket.close()
        # A process of low priority may be slow even to die.
        asyncio.get_running_loop().run_in_executor(None, self._process.communicate)

    async def _receive(self, size: int) -> bytes:
        return await asyncio.get_running_loop().sock_recv(self._socket, size)

    async def _failure(self) -> TokenrigError:
        how = describe_exit(await asyncio.to_thread(self._process.wait))
        return TokenrigError(f"The process that read the run {how}. See the server's log.")


def run(channel: Channel) -> None:
    try:
        _carry_out(channel)
    except TokenrigError as error:
        log.error("%s", error.message)
        sys.exit(1)


def _carry_out(channel: Channel) -> None:
    export_task = channel.receive_one(ExportTask)
    os.nice(_NICENESS)
    with History() as history, os.fdopen(channel.connection.detach(), "wb", _PIECE) as file:
        try:
            result = history.result(export_task.run_id)
            write = (
                find_writer(export_task.format)
                if export_task.what in ("requests", "chunks")
                else None
            )
        except InvalidInput as error:
            file.write(msgspec.json.encode(error.message) + b"\n")
            return
        file.write(b"\n")
        file.flush()
        if write:
            export(history, result, write, file, chunks=export_task.what == "chunks")
        elif export_task.what == "report":
            from tokenrig.loadtest.report.html import render_report

            file.write(render_report(history, result).encode(errors="replace"))
        else:
            from tokenrig.loadtest.metrics.digests import Digests

            digests = Digests(history.database, history.records)
            for index in reversed(digests.missing(result)):
                digests.make(result, index)
