"""Says in the log when the server has run out of file descriptors.

libuv then hangs up on each new connection, and tells nobody.
"""

import asyncio
import errno
import logging
import math
import os
import resource
import time

log = logging.getLogger("tokenrig")

_PROBE_EVERY_S = 1
_REPORT_EVERY_S = 60


class OpenFileWatch:
    def __init__(self) -> None:
        self._reported_at = -math.inf

    def note(self, error: OSError) -> None:
        """Takes any error from an attempt to open something, and ignores the other kinds."""
        if error.errno == errno.EMFILE:
            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            cause = f"The server has reached its limit of {limit} open files"
            remedy = "Raise the limit with 'ulimit -n', or LimitNOFILE under systemd"
        elif error.errno == errno.ENFILE:
            cause = "The machine has reached its limit of open files"
            remedy = "Raise fs.file-max, or on macOS kern.maxfiles"
        else:
            return
        if time.monotonic() - self._reported_at >= _REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            log.error("%s, so new connections are dropped. %s.", cause, remedy)

    async def follow(self) -> None:
        """Polls until it is cancelled, since not only clients can take the last descriptor."""
        while True:
            await asyncio.sleep(_PROBE_EVERY_S)
            try:
                os.close(os.open(os.devnull, os.O_RDONLY))
            except OSError as error:
                self.note(error)
