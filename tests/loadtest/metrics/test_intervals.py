import math

import numpy
import pytest

from tokenrig.loadtest.metrics import estimates


def counted(values):
    return numpy.unique(values, return_counts=True)


@pytest.mark.parametrize(
    ("risk", "freedom", "tabled"),
    [(0.05, 3, 3.182), (0.05, 18, 2.101), (0.01, 9, 3.250), (0.001, 6, 5.959), (0.001, 3, 12.924)],
)
def test_students_t_is_as_in_the_tables(risk, freedom, tabled):
    assert estimates.student_t(risk, freedom) == pytest.approx(tabled, rel=1e-3)


def test_a_percentile_of_blocks_is_that_of_all_their_values():
    values = numpy.random.default_rng(0).integers(0, 50, (10, 17)).astype(float)
    found = estimates.percentile(list(map(counted, values)), 0.95)
    assert found.value == pytest.approx(numpy.percentile(values, 95))


def test_repeating_every_value_within_its_block_adds_no_certainty():
    values = numpy.random.default_rng(0).normal(100, 10, (10, 1))
    low, high = estimates.percentile([counted(v.repeat(1000)) for v in values], 0.5).bounds(2)
    assert high - low > values.std()


def test_a_ratio_is_uncertain_as_far_as_either_side_is():
    assert estimates.ratio_interval(10, 20, (10, 10), (18, 24)) == pytest.approx((1.8, 2.4))
    assert estimates.ratio_interval(10, 20, (8, 16), (20, 20)) == pytest.approx((1.25, 2.5))
    assert estimates.ratio_interval(10, 20, (0, 16), (20, 20))[1] == math.inf
