import pytest

from tests.support.simulator import Simulator


@pytest.fixture(scope="session")
def instant():
    with Simulator("--ttft", 0, "--gap", 0, "--tokens", 7) as simulator:
        yield simulator
