"""The requests in flight, for a search that must know who is still waiting."""

import re
from time import monotonic_ns

from tokenrig.loadtest.exchange import MS
from tokenrig.loadtest.sender.connection import Connection
from tokenrig.loadtest.sender.messages import Pending

# Headers, comments and a chunk with only a role come at once, even to a request that is queued.
_TOKEN = re.compile(
    rb'"(?:content|text|thinking|reasoning\w*)"\s*:\s*(?:"[^"]|\[\s*[^\]\s])'
    rb'|"tool_calls"\s*:\s*\[|"type"\s*:\s*"tool_use"'
)
# A response opens by repeating the request's tools and instructions, twice.
_TOKEN_OF_RESPONSE = re.compile(rb'"delta"\s*:\s*"[^"]|"call_id"\s*:\s*"')
_LONGEST_OPENING_BYTES = 2**16
_LONGEST_SILENCE_BYTES = 2048


def pending(in_flight: dict[int, tuple[int, Connection]]) -> list[Pending]:
    """Takes each request's start and connection, by its number."""
    now = monotonic_ns()
    return [
        Pending(number, (now - start) / MS, _is_silent(connection))
        for number, (start, connection) in in_flight.items()
    ]


def _is_silent(connection: Connection) -> bool:
    if connection.received_bytes >= _LONGEST_OPENING_BYTES:
        return False
    if b"response.created" in connection.received(0, 64):
        return _TOKEN_OF_RESPONSE.search(connection.received(0)) is None
    short = connection.received_bytes < _LONGEST_SILENCE_BYTES
    return short and _TOKEN.search(connection.received(0)) is None
