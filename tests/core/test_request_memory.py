import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.core.errors import Overloaded, TooLarge
from tokenrig.core.request_memory import MemoryPool, RequestMemory


def test_one_request_gets_half_and_a_second_is_told_to_come_back():
    pool = MemoryPool(100)
    first, second = RequestMemory(pool), RequestMemory(pool)
    first.take(50, "Ask for less")
    with pytest.raises(TooLarge, match="Ask for less"):
        first.take(1, "Ask for less")
    with pytest.raises(Overloaded):
        second.take(26, "")
    first.close()
    second.take(50, "")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 60)), max_size=30))
def test_the_pool_never_overflows_and_all_comes_back(steps):
    pool = MemoryPool(100)
    shares = [RequestMemory(pool) for _ in range(5)]
    for who, size in steps:
        with contextlib.suppress(Overloaded, TooLarge):
            shares[who].take(size, "")
            assert pool.size - pool.used >= size
    for share in shares:
        share.close()
        # An engine may still hand over events, or a reader take them.
        share.take(10, "")
        share.give_back(3)
    assert pool.used == 0
