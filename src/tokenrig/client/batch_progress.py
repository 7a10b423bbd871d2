"""A batch's progress, as one line on standard error, which terminals and notebooks both redraw."""

import asyncio
import contextlib
import sys
import time
from datetime import timedelta


class Progress:
    def __init__(self, total: int, resumed: int, wanted: bool | None) -> None:
        """Unless `wanted` says, it shows only where somebody is likely to be looking."""
        self.done, self.failed = resumed, 0
        self._total, self._resumed = total, resumed
        self._redraws = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        self._wanted = self._redraws if wanted is None else wanted
        self._began = time.monotonic()
        self._width = 0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> "Progress":
        if self._wanted:
            self._tick()
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._show(last=True)

    def _tick(self) -> None:
        self._show(last=False)
        self._timer = asyncio.get_running_loop().call_later(
            0.25 if self._redraws else 10, self._tick
        )

    def _show(self, *, last: bool) -> None:
        elapsed = time.monotonic() - self._began
        parts = [f"{self.done:,}/{self._total:,} ({100 * self.done // self._total}%)"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.done > self._resumed:
            rate = (self.done - self._resumed) / elapsed
            span = timedelta(seconds=round(elapsed if last else (self._total - self.done) / rate))
            parts += [f"{rate:,.2f} a second", f"took {span}" if last else f"{span} left"]
        line = ", ".join(parts)
        if self._redraws:
            self._width = max(self._width, len(line))
            line = "\r" + line.ljust(self._width)
        # A screen that has gone is no reason to lose the batch.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(line if self._redraws and not last else line + "\n")
            sys.stderr.flush()
