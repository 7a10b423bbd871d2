"""What the kernels work out for sampling is what sampling would work out itself."""

import numpy as np
import pytest

from tests.backends.native.models import native
from tests.inference.test_sampling import naive_summary
from tests.support.smol import SMOL
from tokenrig.backends.backend import Slice, SummaryRequest
from tokenrig.inference.sampling import logprobs

REQUESTS = [
    SummaryRequest(1),
    SummaryRequest(128, 0.01),
    None,
    SummaryRequest(5, 2, normalizer=True),
    SummaryRequest(20, normalizer=True),
]


@pytest.mark.parametrize("model", [SMOL, "llama"])
def test_each_row_gets_the_summary_that_it_asked_for(tiny_models, model):
    batch = [Slice(n, 0, [40 + n, 50, 60], True, 1, asked) for n, asked in enumerate(REQUESTS)]
    with native(tiny_models.get(model, model), threads=2) as backend:
        rows = backend.forward(batch)
    for row, asked in zip(rows, (r for r in REQUESTS for _ in range(2)), strict=True):
        assert row.copy().summary is None
        if asked is None:
            assert row.summary is None
            continue
        made, expected = row.summary, naive_summary(np.array(row), asked)
        assert (made.ranked, made.peak) == (expected.ranked, expected.peak)
        for sums, exact in zip(made[2:], expected[2:], strict=True):
            assert sums is None if exact is None else np.allclose(sums, exact, 1e-4, 1e-20)
        assert np.allclose(logprobs(row, 3, 5), logprobs(np.array(row), 3, 5), atol=1e-5)
