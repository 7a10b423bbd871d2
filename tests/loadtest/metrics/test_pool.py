import numpy
import pytest

from tokenrig.loadtest.metrics.distributions import PooledBlocks


@pytest.mark.parametrize("kinds", [1, 7, 300, 10**6])
def test_every_rank_is_that_of_all_values_sorted_together(kinds):
    chance = numpy.random.default_rng(kinds)
    blocks = [chance.integers(0, kinds, size) / 8 for size in (0, 1, 128, 129, 2000)]
    pool = PooledBlocks([numpy.unique(block, return_counts=True) for block in blocks])
    ordered = numpy.sort(numpy.concatenate(blocks))
    assert [pool.at(rank) for rank in range(len(ordered))] == ordered.tolist()
    limit = ordered[500]
    assert pool.under(limit, "left").tolist() == [(block < limit).sum() for block in blocks]
    assert pool.under(limit, "right").tolist() == [(block <= limit).sum() for block in blocks]
