import pytest

from tokenrig.runtime.loaded_model import Meter


class Clock:
    now = 100.0

    def __call__(self):
        return self.now


def test_a_steady_stream_reads_as_its_rate_and_fades_when_it_ends():
    clock = Clock()
    meter = Meter(clock)
    for step in range(900):
        clock.now = 100 + step / 8
        meter.add(5)
    clock.now += 1 / 8
    assert meter.per_second() == pytest.approx(40)
    assert meter.last_minute() == [40] * 60
    clock.now += 3
    assert (meter.per_second(), meter.last_minute()[-4:], meter.total) == (0, [40, 20, 0, 0], 4500)
    clock.now += 60
    assert meter.last_minute() == [0] * 60
