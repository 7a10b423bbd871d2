import asyncio
from functools import partial
from time import monotonic

import pytest

from tokenrig.simulator.connection import ParseQueue


@pytest.mark.parametrize(("waited_s", "done_meanwhile"), [(0, 0), (7200, 10)])
def test_work_gives_way_to_new_connections_but_not_for_ever(waited_s, done_meanwhile):
    async def run():
        parse_queue, done = ParseQueue(3600), []
        for number in range(10):
            parse_queue.put(monotonic() - waited_s, partial(done.append, number))
        for _ in range(20):
            parse_queue.note_connection()
            await asyncio.sleep(0)
        assert len(done) == done_meanwhile
        for _ in range(20):
            await asyncio.sleep(0)
        assert done == list(range(10))

    asyncio.run(run())
