import numpy as np
import pytest

from tokenrig.simulator.stats import Histogram


def test_percentiles_are_within_a_twentieth_of_a_percent_and_samples_are_not_kept():
    seconds = np.random.default_rng(0).lognormal(-3, 2, 10_000)
    histogram = Histogram()
    for part in np.split(seconds, 10):
        histogram.fresh.extend(part)
        histogram.fold()
    p50, p99 = np.percentile(seconds * 1000, [50, 99], method="inverted_cdf")
    exact = {"count": 10_000, "mean": seconds.mean() * 1000, "max": seconds.max() * 1000}
    assert not histogram.fresh
    assert histogram.summary() == pytest.approx(exact | {"p50": p50, "p99": p99}, rel=0.00055)


def test_the_ends_of_the_range_are_counted():
    histogram = Histogram()
    histogram.fresh.extend([0, 0, 1e9])
    assert histogram.summary()["count"] == 3
    assert histogram.summary()["p50"] <= 0.001
