"""A soak test: mixed traffic from clients that leave or stall, while workers are killed.

`python -m benchmarks.soak` runs it for ten minutes, and the tests for a few seconds.
"""

import contextlib
import http.client
import json
import random
import re
import select
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.support.faults.resource_usage import ResourceUsage, busy_count
from tests.support.faults.strict_replies import PATHS, Fault, read_reply, require
from tests.support.faults.traffic import MARKER, Request, Traffic
from tests.support.server import Server, answer_on, wait_until
from tokenrig.core.limits import Limits

# More users than slots, and less cache than their prompts need.
OPTIONS = ("--slots", 8, "--context", 2048, "--cache-tokens", 2048)
_USERS = 12
_LEAVING, _STALLING = 0.2, 0.05
# How long a request may still reach a worker that has been killed.
_NOTICE_S = 1
# Of a stream, and of a whole reply.
_ENDS = (b"0\r\n\r\n", b"}")
_REPLICA_DOWN = re.compile(rb"^tokenrig_replica_up{.*} 0", re.MULTILINE)


class Soak:
    def __init__(self, server: Server, seed: int = 0) -> None:
        self._server = server
        self._chance = random.Random(seed)
        self.traffic = Traffic(server)
        self.outcomes = Counter[str]()
        self.replies = Counter[str]()
        self.faults: list[str] = []
        self.kills: list[float] = []
        self._markers: set[str] = set()
        self._lock = threading.Lock()

    def run(self, seconds: float, kill_every: float) -> ResourceUsage:
        """The first kill comes half a period in. Returns what the server holds afterwards."""
        stop = threading.Event()
        stalled: list[tuple[Request, http.client.HTTPConnection, float]] = []
        seeds = [self._chance.random() for _ in range(_USERS)]
        with ThreadPoolExecutor(_USERS) as pool:
            users = [pool.submit(self._user, random.Random(seed), stop, stalled) for seed in seeds]
            try:
                for _ in range(round(seconds / kill_every)):
                    time.sleep(kill_every / 2)
                    self._kill()
                    time.sleep(kill_every / 2)
            finally:
                stop.set()
        for user in users:
            user.result()
        # Those who stopped reading are still connected, and must hold no slot.
        wait_until(lambda: not busy_count(self._server))
        for request, connection, began in stalled:
            self._finish(request, connection, began, "stalled, then ")
        # The last worker may have been killed with nobody left to ask for another.
        self._finish(request := self.traffic.bulky(self._chance), self._send(request), float("inf"))
        wait_until(self._is_whole)
        return ResourceUsage.at_rest(self._server)

    def _kill(self) -> None:
        wait_until(self._is_whole)
        self.kills.append(time.monotonic())
        self._chance.choice(self._server.workers).kill()

    def _is_whole(self) -> bool:
        """The model is loaded, and none of its replicas is down."""
        metrics = self._server.ask("/metrics").body
        return b"tokenrig_sequences_running{" in metrics and not _REPLICA_DOWN.search(metrics)

    def _user(self, chance: random.Random, stop: threading.Event, stalled: list) -> None:
        while not stop.is_set():
            manner, began = chance.random(), time.monotonic()
            if manner < _STALLING:
                request = self.traffic.bulky(chance)
                stalled.append((request, connection := self._send(request, narrow=True), began))
                select.select([connection.sock], [], [], 200)
                continue
            request = self.traffic.draw(chance)
            self._markers.add(request.marker)
            connection = self._send(request)
            if manner < _STALLING + _LEAVING:
                self._leave(connection, chance)
            else:
                self._finish(request, connection, began)

    def _send(self, request: Request, *, narrow: bool = False) -> http.client.HTTPConnection:
        connection = self._server.connect()
        if narrow:
            connection.sock = narrow_socket(connection.port)
        connection.request("POST", PATHS[request.api], json.dumps(request.body).encode())
        return connection

    def _leave(self, connection: http.client.HTTPConnection, chance: random.Random) -> None:
        """At once, while it waits, or after a few reads."""
        with contextlib.closing(connection):
            patience = chance.choice((0, 0.05, 5, 5))
            for _ in range(chance.randint(1, 6)):
                if not select.select([connection.sock], [], [], patience)[0]:
                    break
                if connection.sock.recv(4096).endswith(_ENDS):
                    break
        self._count(self.outcomes, "left early")

    def _finish(
        self, request: Request, connection: http.client.HTTPConnection, began: float, how: str = ""
    ) -> None:
        try:
            answer = answer_on(connection)
            self._count(self.outcomes, how + self.judge(request, answer.status, answer.body, began))
        except (Fault, OSError, http.client.HTTPException) as fault:
            overdue = time.monotonic() - began > Limits().client_seconds
            if how and overdue and not isinstance(fault, Fault):
                self._count(self.outcomes, how + "cut off")
                return
            self.faults.append(f"{request.api}, {request.kind}: {fault!r}")

    def judge(self, request: Request, status: int, body: bytes, began: float) -> str:
        """Names the outcome, or raises `Fault`."""
        reply = read_reply(request.api, status, body, streamed=request.body["stream"])
        texts = " ".join(choice.text + choice.arguments for choice in reply.choices.values())
        named = set(MARKER.findall(f"{texts} {reply.error}")) - {request.marker}
        require(not (foreign := named & self._markers), f"it holds another's marker: {foreign}")
        if request.kind == "too long" and status == 400:
            return "refused as too long"
        if reply.error is not None:
            killed = any(kill > began - _NOTICE_S for kill in self.kills)
            lost = status in (200, 503) and "The worker of" in reply.error
            require(killed and lost, f"{status} for no good reason: {reply.error}")
            return "error in the stream" if status == 200 else "503"
        require(request.kind != "too long", "it was served")
        wanted = list(range(request.body.get("n", 1)))
        require(sorted(reply.choices) == wanted, f"it has the choices {sorted(reply.choices)}")
        for choice in reply.choices.values():
            require(choice.finishes == 1, f"a choice finished {choice.finishes} times")
            request.check(choice)
        self._count(self.replies, request.api, request.kind)
        return "reply"

    def _count(self, counter: Counter[str], *names: str) -> None:
        with self._lock:
            counter.update(names)


def narrow_socket(port: int) -> socket.socket:
    """On loopback the kernel would otherwise take megabytes off the server's hands."""
    narrow = socket.socket()
    narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
    narrow.settimeout(200)
    narrow.connect(("127.0.0.1", port))
    return narrow


def soak(server: Server, seconds: float, kill_every: float) -> dict:
    """One more period comes first, so that what is set up once is not taken for a leak."""
    trial = Soak(server)
    before = trial.run(kill_every, kill_every)
    after = trial.run(seconds, kill_every)
    crashes = ["the log has a traceback"] * ("Traceback" in server.log)
    return {
        "faults": trial.faults + after.leaks(before) + crashes,
        "kills": len(trial.kills),
        "outcomes": dict(trial.outcomes),
        "replies": dict(trial.replies),
        "drift": round(trial.traffic.drift, 3),
        "before": before._asdict(),
        "after": after._asdict(),
    }
