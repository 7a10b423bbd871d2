import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.metrics.definitions import SLO_TIMES
from tokenrig.loadtest.result import STATISTICS
from tokenrig.loadtest.slo import read_slos

METRICS = tuple(SLO_TIMES)


@given(st.sampled_from(METRICS), st.sampled_from(STATISTICS), st.integers(1, 10**6))
def test_every_metric_takes_every_statistic_and_implies_few_errors(metric, statistic, seconds):
    slo, implied = read_slos([f"{metric.upper()}_{statistic} < {seconds} s"])
    assert (slo.metric, slo.statistic, slo.bound) == (metric, statistic, seconds * 1000)
    assert implied.text == "errors<1%"
    assert read_slos([slo.text, implied.text]) == [slo, implied]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("ttft_p95<500", "needs a unit"),
        ("errors<1ms", "needs a unit"),
        ("ttft<1s", "ttft_p95"),
        ("first_answer<1s", "first_answer_p95"),
        ("tftt_p95<1s", "Did you mean 'ttft'"),
        ("ttft_p75<1s", "unknown 'p75'"),
        ("ttft_p95>1s", "cannot be read"),
        ("errors<0%", "<="),
    ],
)
def test_a_wrong_slo_gets_its_remedy(text, remedy):
    with pytest.raises(InvalidInput, match=remedy):
        read_slos([text])


@given(st.lists(st.sampled_from([*METRICS, *STATISTICS, "errors", *"_<=.05%s", "ms"]), max_size=7))
def test_any_text_is_refused_or_reads_the_same_again(parts):
    with contextlib.suppress(InvalidInput):
        slos = read_slos(["".join(parts)])
        assert read_slos(slo.text for slo in slos) == slos
