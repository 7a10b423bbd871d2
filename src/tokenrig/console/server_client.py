"""The console's client of the server that it belongs to."""

from typing import TypeVar

import msgspec

from tokenrig.engines.remote.connection import Upstream
from tokenrig.engines.remote.engine import RemoteEngine
from tokenrig.protocol.urls import parse_address
from tokenrig.server.console_messages import Setup

T = TypeVar("T")

# The first load of a configured model downloads it.
_PATIENCE_S = 24 * 3600


class ServerClient:
    """Calls the server as an admin, and raises its refusals as the original errors.

    It keeps no connection, so it needs no closing and works on any event loop.
    """

    def __init__(self, setup: Setup) -> None:
        self._upstream = Upstream(
            "This server",
            parse_address(setup.url),
            headers={"authorization": f"Bearer {setup.admin_key}"},
            retries=0,
            timeout=_PATIENCE_S,
            use_proxy=False,
            unreachable_remedy="It may be shutting down.",
        )

    async def call(self, method: str, path: str, reply: type[T], body: object = None) -> T:
        """`path` is under /v1 ("models"), or at the root ("/health")."""
        engine = RemoteEngine(self._upstream)
        try:
            return msgspec.convert(await engine.call(method, path, body), reply)
        finally:
            await engine.close()
