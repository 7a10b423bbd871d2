import asyncio
import logging
from types import SimpleNamespace

from starlette.responses import Response

from tokenrig.core.request_memory import MemoryPool
from tokenrig.server.access_log import AccessLog


def test_a_requests_line_is_whole_and_quoted_without_the_servers_log_format(caplog):
    async def send(message):
        pass

    caplog.set_level(logging.INFO, "tokenrig.requests")
    metrics = SimpleNamespace(count=lambda *_: None)
    access_log = AccessLog(Response(status_code=204), metrics, MemoryPool(2**20), log_prompts=False)
    scope = {"type": "http", "method": "GET", "path": "/a\nstatus=500", "headers": []}
    asyncio.run(access_log(scope, None, send))
    (line,) = caplog.messages
    assert ' method=GET path="/a\\nstatus=500" status=204 ' in line
