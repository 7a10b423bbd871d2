"""Floods a server with ten times the requests that a model's slots and queue hold.

`python -m benchmarks.overload` runs it at full size, and the tests with a short queue.
"""

import asyncio
import contextlib
import io
import json
import statistics
import time
from collections import Counter
from http.client import parse_headers
from urllib.parse import urlsplit

import psutil

from tests.support.faults.resource_usage import ResourceUsage
from tests.support.faults.strict_replies import PATHS, Fault, read_reply, require
from tests.support.faults.traffic import body_for
from tests.support.server import Server

SHAPES = ("small", "large", "items", "choices")
# Requests that are on their way and have no answer yet.
_AT_ONCE = 200
_PIECE = 2**18


def bodies(shape: str, size: int) -> dict[str, bytes]:
    """By API. Every one is valid."""
    endless = {"stream": True, "ignore_eos": True}
    if shape == "choices":
        given = {api: body_for(api, "a", 2000, n=128, **endless) for api in ("chat", "completions")}
    else:
        given = {api: body_for(api, "a", 2000, **endless) for api in PATHS}
    for api, body in given.items():
        if shape == "large":
            # Unlike a prompt that long, it reaches the worker and stays there.
            body["stop_sequences" if api == "messages" else "stop"] = ["x" * size]
        elif shape == "items":
            body["service_tier"] = [{}] * (size // 3)
    return {api: json.dumps(body, separators=",:").encode() for api, body in given.items()}


class Flood:
    def __init__(self, server: Server) -> None:
        self._port = urlsplit(server.url).port
        process = psutil.Process(server.process.pid)
        self._processes = {"server": process, "worker": server.worker}
        self.statuses = Counter[int]()
        self.faults = Counter[str]()
        self.refusal_s: list[float] = []
        self.health_s: list[float] = []
        self.peak_mib = dict.fromkeys(self._processes, 0)

    async def run(self, bodies: dict[str, bytes], count: int) -> None:
        """Those who are let in read on until everyone has an answer, and then all leave."""
        turns, readers = asyncio.Semaphore(_AT_ONCE), list[asyncio.Task]()

        async def one(api: str) -> None:
            async with turns:
                try:
                    readers.extend(await self._request(api, bodies[api]))
                except (Fault, OSError, EOFError) as fault:
                    self.faults[f"{api}: {fault!r}"[:200]] += 1

        apis = list(bodies)
        flood = asyncio.gather(*(one(apis[number % len(apis)]) for number in range(count)))
        while not flood.done():
            await self._look()
            await asyncio.wait([flood], timeout=0.05)
        await flood
        await self._look()
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)

    async def _request(self, api: str, body: bytes) -> list[asyncio.Task]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        began = time.monotonic()
        writer.write(f"POST {PATHS[api]} HTTP/1.1\r\ncontent-length: {len(body)}\r\n\r\n".encode())
        sending = asyncio.create_task(_send(writer, body))
        with contextlib.ExitStack() as closing:
            closing.callback(writer.transport.abort)
            closing.callback(sending.cancel)
            status = int((await reader.readuntil(b"\r\n")).split()[1])
            self.statuses[status] += 1
            if status == 200:
                closing.pop_all()
                return [asyncio.create_task(_read_on(reader, writer))]
            self.refusal_s.append(time.monotonic() - began)
            headers = parse_headers(io.BytesIO(await reader.readuntil(b"\r\n\r\n")))
            said = await reader.readexactly(int(headers["content-length"]))
        error = read_reply(api, status, said, streamed=False).error
        require(status == 429 or "json_items" in error, f"{status}: {error}")
        require(status != 429 or int(headers.get("retry-after", 0)) > 0, "no Retry-After")
        return []

    async def _look(self) -> None:
        began = time.monotonic()
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        with contextlib.closing(writer):
            writer.write(b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n")
            if not (answer := await reader.read()).startswith(b"HTTP/1.1 200"):
                self.faults[f"/health: {answer[:40]!r}"] += 1
        self.health_s.append(time.monotonic() - began)
        for name, process in self._processes.items():
            self.peak_mib[name] = max(self.peak_mib[name], process.memory_info().rss >> 20)


async def _send(writer: asyncio.StreamWriter, body: bytes) -> None:
    with contextlib.suppress(ConnectionError):
        for start in range(0, len(body), _PIECE):
            writer.write(body[start : start + _PIECE])
            await writer.drain()


async def _read_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer):
        while await reader.read(_PIECE):
            pass


def overload(server: Server, shape: str, capacity: int, size: int) -> dict:
    """Memory goes back only after a quiet spell, so it is not judged here."""
    before, worker, flood = ResourceUsage.at_rest(server), server.worker, Flood(server)
    asyncio.run(flood.run(bodies(shape, size), 10 * capacity))
    after = ResourceUsage.at_rest(server)
    faults = [f"{count} times {fault}" for fault, count in flood.faults.items()]
    faults += [leak for leak in after.leaks(before) if "_mib" not in leak]
    if server.ask(PATHS["chat"], body_for("chat", "a", 1)).status != 200 or server.worker != worker:
        faults.append("it did not recover with the same worker")
    return {
        "faults": faults,
        "statuses": dict(flood.statuses),
        "refusal_ms": _spread(flood.refusal_s),
        "health_ms": _spread(flood.health_s),
        "peak_mib": flood.peak_mib,
    }


def _spread(times: list[float]) -> dict[str, int]:
    ms = [round(1000 * one) for one in times] or [0]
    return {"median": round(statistics.median(ms)), "max": max(ms)}
