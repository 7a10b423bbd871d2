import asyncio
import contextvars

from tokenrig.core.events import Finish, Text, Usage
from tokenrig.core.request_memory import CURRENT, MemoryPool, RequestMemory
from tokenrig.engines.stream import BufferedStream


def test_a_reader_that_is_behind_catches_up_in_parts_and_gets_its_allowance_back():
    pool, context = MemoryPool(10**7), contextvars.copy_context()
    context.run(CURRENT.set, RequestMemory(pool))
    stream = context.run(BufferedStream, lambda: None)
    texts, end = [Text(0, str(n)) for n in range(2047)], [Finish(0, "stop"), Usage()]
    for batch in (*([text] for text in texts), end):
        stream.put(batch)
    assert pool.used > 0

    async def read():
        return [events async for events in stream]

    # A reply's timings go out with its last chunk, so its end is not split from its usage.
    assert asyncio.run(read()) == [texts[:1024], texts[1024:] + end]
    assert pool.used == 0
