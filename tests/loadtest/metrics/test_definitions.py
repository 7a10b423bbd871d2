import math
import subprocess
import sys

import msgspec
import pytest

from tests.support.stored_runs import record
from tokenrig.loadtest.metrics.definitions import RATES, TIMES
from tokenrig.loadtest.metrics.digests import pack_samples, unpack_samples
from tokenrig.loadtest.metrics.samples import Samples
from tokenrig.loadtest.result import Distribution, Level


def test_a_level_has_a_field_for_each_metric_and_no_time_or_rate_beside_them():
    fields = {field.name: field.type for field in msgspec.structs.fields(Level)}
    assert {name: kind for name, kind in fields.items() if name.endswith(("_ms", "_per_s"))} == {
        **{metric.name: Distribution | None for metric in TIMES},
        **{metric.name: float | None for metric in RATES},
    }


@pytest.mark.parametrize("metric", TIMES, ids=lambda metric: metric.name)
def test_a_time_is_the_same_from_one_record_as_from_a_levels_samples(metric):
    records = [
        record(0, 0.0),
        record(1, 1.0, prefill_ms=30.0, connect_ms=2.0),
        record(2, 2.0, prefill_ms=30.0, queue_ms=5.0, start_delay_ms=1.0),
    ]
    values = [None if math.isnan(value) else value for value in metric.values(Samples(records))]
    assert values == [metric.of_record(each) for each in records]


def test_a_digest_that_lacks_a_metrics_column_counts_as_damaged():
    samples = Samples([record(0, 0.0)])
    del samples.ok["prefill_ms"]
    with pytest.raises(ValueError, match="older than the metric prefill_ms"):
        unpack_samples(pack_samples(samples))


def test_slos_are_read_without_numpy():
    program = "import sys, tokenrig.loadtest.slo; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
