"""What a child runs: `python -m tokenrig.process.entry MODULE:FUNCTION SOCKET_FD`."""

import contextlib
import fcntl
import gc
import importlib
import os
import signal
import socket
import sys
import threading

from tokenrig.process.channel import Channel


def _follow_parent() -> None:
    # Nothing is ever written to standard input. It ends when the parent does, even by SIGKILL.
    os.read(0, 1)
    os._exit(0)


def _have_the_kernel_follow() -> None:
    """Has Linux kill this process when its standard input closes.

    The `_follow_parent` thread can't run if the process is stopped, or is stuck in native code that
    holds the GIL.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)


def main() -> None:
    _have_the_kernel_follow()
    threading.Thread(target=_follow_parent, daemon=True).start()
    module, _, function = sys.argv[1].partition(":")
    channel = Channel(socket.socket(fileno=int(sys.argv[2])))
    # Imports make many objects and no garbage, so collecting would only delay the start.
    gc.disable()
    run = getattr(importlib.import_module(module), function)
    gc.freeze()
    gc.enable()
    with contextlib.suppress(ConnectionError):
        run(channel)
    sys.stdout.flush()
    sys.stderr.flush()
    # Skips native destructors, which may wait on threads that will never finish.
    os._exit(0)


if __name__ == "__main__":
    main()
