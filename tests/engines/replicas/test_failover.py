"""What a request leaves behind on its way through a replica."""

import asyncio
import gc
import weakref
from types import SimpleNamespace

import pytest

from tests.runtime.rig import REQUEST
from tokenrig.core.events import Text
from tokenrig.engines.replicas import failover
from tokenrig.engines.replicas.replica import Tally
from tokenrig.engines.stream import BufferedStream


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
def test_what_a_client_left_unread_is_freed_with_its_allowance_and_not_by_a_later_collection():
    async def generate(_):
        source = BufferedStream(lambda: None)
        source.put([Text(0, "unread")])
        return source

    replica = SimpleNamespace(worker=SimpleNamespace(generate=generate), tally=Tally())

    async def pick(_):
        return replica

    async def leave():
        stream = await failover.generate(pick, REQUEST)
        stream.close()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
        return weakref.ref(stream)

    assert asyncio.run(leave())() is None
    assert replica.tally.load == 0
