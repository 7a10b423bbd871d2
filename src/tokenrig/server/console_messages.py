"""What passes between the server and the console's process.

The server sends `Setup`, waits for `Started`, and then sends a socket for each request. On that
come an `Arrival` and ASGI's own messages, as frames.
"""

from typing import Literal

import msgspec

from tokenrig.config.settings import ConsoleSettings
from tokenrig.core.limits import Limits

COOKIE = "tokenrig_session"
# The prefix of a session's token. `Auth` asks the console only about keys that have it.
TOKEN_PREFIX = "trs_"
DESCRIPTION_PATH = "/api/openapi.json"

# Who `Auth` found the caller to be. `local` is a direct caller of a server on loopback that has no
# key and no user. A `stranger` may still have a session, which only the console can check.
Standing = Literal["admin_key", "inference_key", "local", "stranger"]


class Setup(msgspec.Struct, frozen=True, kw_only=True):
    # Where the server answers on this machine, without /v1.
    url: str
    # Generated each time that the server starts. Load tests get only the inference key.
    admin_key: str
    inference_key: str
    settings: ConsoleSettings
    limits: Limits
    # TOKENRIG_ADMIN_KEY, with which a person may sign in.
    login_key: str | None = None
    # The Ray cluster that load tests send from.
    ray_address: str | None = None


class Started(msgspec.Struct, frozen=True, tag=True):
    failure: str | None = None


class Logged(msgspec.Struct, frozen=True, tag=True):
    """A line for the server to log, since its log has the chosen format and never blocks."""

    level: int
    text: str


class Arrival(msgspec.Struct, frozen=True, kw_only=True):
    method: str
    path: str
    query: bytes = b""
    headers: list[tuple[bytes, bytes]] = []
    # The caller's address: the last one outside `trusted_proxies`.
    peer: str = ""
    standing: Standing
    # When `Auth` asks who sent a request to the server, this is that request's method.
    judged_method: str | None = None


def is_for_console(path: str) -> bool:
    return path in ("/", "/console") or path.startswith(("/console/", "/api/"))
