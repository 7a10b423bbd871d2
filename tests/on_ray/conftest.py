"""These tests run only inside the namespace that tests/test_on_ray.py makes for them."""

import contextlib

import pytest

from tests.support.cluster import Cluster, is_isolated

collect_ignore_glob = [] if is_isolated() else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _only_in_isolation():
    if not is_isolated():
        pytest.fail("Run these with: python -m tests.support.cluster PATH", pytrace=False)


@pytest.fixture(scope="session")
def _cluster(_only_in_isolation):
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    """Both nodes are up, whatever the last test did to the second."""
    if _cluster.second is None:
        _cluster.replace_second()
    return _cluster
