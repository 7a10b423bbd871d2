from hypothesis import given
from hypothesis import strategies as st

from tokenrig.runtime.model_pool import Holder, evictions, thread_share

HOLDERS = st.lists(st.tuples(st.integers(1, 50), st.none() | st.integers(0, 9), st.booleans()))


@given(HOLDERS, st.integers(0, 100))
def test_evictions_are_idle_enough_and_all_needed(drawn, room):
    holders = [Holder(key, *fields) for key, fields in enumerate(drawn)]
    staying = [holder for holder in holders if not holder.leaving]
    victims = evictions(holders, room)
    assert (victims is None) == (sum(h.size for h in staying if h.idle_since is None) > room)
    if victims is not None:
        left = sum(holder.size for holder in staying if holder.key not in victims)
        assert left <= room
        assert all(holders[key].idle_since is not None for key in victims)
        assert all(left + holders[key].size > room for key in victims)


def test_the_oldest_goes_first():
    assert evictions([Holder("new", 10, 2), Holder("old", 10, 1)], 10) == ["old"]


def test_threads_that_were_given_are_not_shared():
    assert [thread_share(8, busy) for busy in ([], [None, 2, None], [None, 9])] == [8, 3, 1]
