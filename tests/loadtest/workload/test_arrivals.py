from itertools import islice, takewhile

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.loadtest.sender.load_loops import arrivals
from tokenrig.loadtest.sender.messages import Share


def first(count, arrival, burstiness=None, seed="1"):
    return list(islice(arrivals(50, arrival, burstiness, None, seed), count))


@pytest.mark.parametrize(
    ("arrival", "burstiness", "variation"),
    [("constant", None, 0), ("poisson", None, 1), ("gamma", 0.25, 2), ("gamma", 4, 0.5)],
)
def test_gaps_have_the_rate_and_the_spread_asked(arrival, burstiness, variation):
    gaps = numpy.diff(first(50_000, arrival, burstiness))
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.03)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.03, abs=1e-6)


def test_the_seed_decides_the_schedule():
    assert first(9, "poisson") == first(9, "poisson") != first(9, "poisson", seed="2")


def test_a_ramp_rises_evenly_and_then_holds():
    times = list(takewhile(lambda time: time < 6, arrivals(80, "constant", None, 4, "")))
    assert numpy.bincount(numpy.array(times, int)).tolist() == [10, 30, 50, 70, 80, 80]


@given(st.integers(1, 5), st.integers(0, 9), st.integers(0, 50))
def test_the_senders_shares_make_the_whole_exactly_once(senders, more_seats, total):
    shares = [Share(sender, senders, senders + more_seats) for sender in range(senders)]
    numbers = [number for share in shares for number in islice(share.numbers(), share.of(total))]
    assert sorted(numbers) == list(range(total))
