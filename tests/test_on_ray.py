import os
import subprocess

import pytest

from tests.support.cluster import obstacle, run_isolated


@pytest.mark.timeout(900)
def test_everything_on_a_ray_cluster():
    if reason := obstacle():
        (pytest.fail if os.environ.get("TOKENRIG_TESTS_NEED_RAY") else pytest.skip)(reason)
    inner = run_isolated(
        "tests/on_ray", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if inner.returncode:
        pytest.fail(inner.stdout, pytrace=False)
