"""What a child runs: `python -m tokenrig.cluster.entry MODULE:FUNCTION SOCKET_FD`."""

import contextlib
import importlib
import os
import socket
import sys
import threading

from tokenrig.cluster.channel import Channel


def _follow_parent() -> None:
    # Nothing is ever written to standard input. It ends when the parent does, even by SIGKILL.
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_follow_parent, daemon=True).start()
    module, _, function = sys.argv[1].partition(":")
    channel = Channel(socket.socket(fileno=int(sys.argv[2])))
    with contextlib.suppress(ConnectionError):
        getattr(importlib.import_module(module), function)(channel)
    sys.stdout.flush()
    sys.stderr.flush()
    # Skips native destructors, which may wait on threads that will never finish.
    os._exit(0)


if __name__ == "__main__":
    main()
