import asyncio
import gc
import time

import uvloop

from tokenrig.loadtest.sender.process import LoopMonitor


def test_a_blocked_loop_counts_for_all_the_time_it_was_blocked():
    vitals = LoopMonitor()

    async def block():
        with vitals:
            assert not gc.isenabled()
            await asyncio.sleep(0)
            time.sleep(0.3)  # noqa: ASYNC251

    uvloop.run(block())
    assert gc.isenabled()
    assert max(vitals.lags_ms) > 250
    assert sum(lag > 100 for lag in vitals.lags_ms) >= 8
