"""A run as it goes, in plain lines on standard error."""

import contextlib
import os
import statistics
import sys
from collections.abc import Iterable

from tokenrig.cli.render.result import number
from tokenrig.cli.render.text import printable
from tokenrig.core.errors import TokenrigError
from tokenrig.loadtest.recording.reply_reader import reader_for
from tokenrig.loadtest.result import Level
from tokenrig.loadtest.rows import Endpoint
from tokenrig.loadtest.runner.watcher import Progress, Stage, Watcher
from tokenrig.protocol.secrets import Secrets, hide_in_reply, may_end_within_key
from tokenrig.protocol.sse import EventDecoder

_EVERY_S = 5


def choose_watcher(echo_hiding: Secrets | None, endpoint: Endpoint = "chat") -> Watcher:
    if echo_hiding is not None:
        return Replies(echo_hiding, endpoint)
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return Lines()
    from tokenrig.cli.render.live import LiveDisplay

    return LiveDisplay()


def median(values: Iterable[float]) -> str:
    # The recorder's thread appends to the values. Copying them to a list is atomic.
    copied = list(values)
    return f"{number(statistics.median(copied))} ms" if copied else "-"


class Lines(Watcher):
    def run_began(self, run_id: str) -> None:
        self._say(f"Run {run_id}\n")

    def waiting(self, seconds: float) -> None:
        self._say(f"Waiting {seconds:.0f} s, for the server's rate limit...\n")

    def stage_began(self, stage: Stage) -> None:
        self._next_s: float = _EVERY_S
        self._say(f"{'Warming up for' if stage.warmup else 'Measuring with'} {stage.label}...\n")

    def progress(self, progress: Progress) -> None:
        if progress.elapsed_s < self._next_s:
            return
        self._next_s = (progress.elapsed_s // _EVERY_S + 1) * _EVERY_S
        tally = progress.tally
        self._say(
            f"  {progress.elapsed_s:.0f} s: {progress.started} sent, {progress.in_flight} in "
            f"flight, {tally.ok} ok, {tally.failed} failed, TTFT {median(tally.recent_ttft_ms)}\n"
        )

    def level_ended(self, level: Level) -> None:
        counts, ttft = level.requests, level.ttft_ms
        parts = [f"{counts.ok} ok", f"{counts.failed} failed"]
        if level.output_tokens_per_s:
            parts.append(f"{number(level.output_tokens_per_s)} tokens/s")
        if ttft:
            parts.append(f"TTFT p50 {number(ttft.p50)} ms")
        if level.client.limited:
            parts.append("LIMITED BY THE TESTER")
        self._say(f"  {level.label}: {', '.join(parts)}\n")

    def level_judged(self, verdict: str) -> None:
        self._say(f"  {verdict[0].upper()}{verdict[1:]}\n")

    def _say(self, text: str) -> None:
        # The run must go on even if the terminal has been closed.
        with contextlib.suppress(OSError):
            print(printable(text), end="", file=sys.stderr, flush=True)


class Replies(Lines):
    """One user's replies take the place of the lines of progress."""

    echoes = True

    def __init__(self, secrets: Secrets, endpoint: Endpoint) -> None:
        self._secrets, self._endpoint = secrets, endpoint
        self._decoder = EventDecoder()
        self._unstreamed: bytearray | None = bytearray()
        # Events that are not shown yet, because they may hold the start of a key.
        self._held: list[bytes] = []

    def progress(self, progress: Progress) -> None:
        pass

    def echo(self, data: bytes, *, last: bool) -> None:
        if self._unstreamed is not None:
            self._unstreamed += data
        with contextlib.suppress(TokenrigError):
            self._held += self._decoder.feed(data)
        if last or not may_end_within_key(self._secrets, b"\n".join(self._held)):
            self._show_held()
        if last:
            if self._unstreamed:
                self._show(hide_in_reply(self._secrets, bytes(self._unstreamed)))
            self._say("\n\n")
            self._decoder, self._unstreamed = EventDecoder(), bytearray()

    def _show_held(self) -> None:
        hidden, start = hide_in_reply(self._secrets, b"\n".join(self._held)), 0
        for event in self._held:
            self._show(hidden[start : start + len(event)])
            start += len(event) + 1
        self._held = []

    def _show(self, event: bytes) -> None:
        with contextlib.suppress(TokenrigError):
            chunk = reader_for(self._endpoint).read(event)
            self._unstreamed = None
            calls = "".join(call.name + call.arguments for call in chunk.tool_calls)
            error = f"[{self._secrets.quote(chunk.error)}]" if chunk.error else ""
            self._say(chunk.reasoning + chunk.text + calls + error)
