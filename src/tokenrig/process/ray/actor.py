"""The Ray actor that runs one child process on its node.

This module is pickled by value and imports tokenrig late, so that it can report a node where
tokenrig is missing or has another version. The data that it relays never appears in a log or an
exception.
"""

import contextlib
import os
import pkgutil
import socket
import sys

# Ray keeps smaller values out of its object store, which may spill to disk.
PIECE_BYTES = 90 * 2**10


class ChildActor:
    def start(self, entry: str, environment: str, version: str) -> tuple[str, str | None]:
        """Starts the child. Returns the node's id, and the reason if the start failed."""
        import ray

        return ray.get_runtime_context().get_node_id(), self._spawn(entry, environment, version)

    def _spawn(self, entry: str, environment: str, version: str) -> str | None:
        remedy = f"Install tokenrig {version} in the environment that runs Ray there"
        try:
            from tokenrig.core.version import __version__ as found

            if found != version:
                return f"has tokenrig {found}. {remedy} ({sys.prefix})."
            from tokenrig.process.spawn import spawn

            variables = pkgutil.resolve_name(environment)(os.environ)
            self._process, self._socket = spawn(entry, variables, own_session=True)
        except ImportError as error:
            return f"cannot import tokenrig: {error}. {remedy} ({sys.prefix})."
        except OSError as error:
            return f"cannot start a process: {error.strerror}."
        return None

    def read(self) -> bytes:
        with contextlib.suppress(ConnectionError):
            return self._socket.recv(PIECE_BYTES)
        return b""

    def write(self, data: bytes) -> None:
        """Writes to the child. Empty `data` ends the stream."""
        with contextlib.suppress(OSError):
            if data:
                self._socket.sendall(data)
            else:
                self._socket.shutdown(socket.SHUT_WR)

    def vitals(self) -> tuple[int, float | None]:
        from tokenrig.process.memory import effort, resident_bytes

        return resident_bytes(self._process.pid), effort(self._process.pid)

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        return self._process.wait()
