import random

import numpy
import pytest

from tokenrig.loadtest.capacity.bisection import MOST_LEVELS, next_load
from tokenrig.loadtest.capacity.document import Capacity, Probe
from tokenrig.loadtest.capacity.search import conclude
from tokenrig.loadtest.capacity.verdict import keeps_growing


def search(by, passes, knee=lambda: None, used=lambda load: None, most=1024):
    probes = []
    while (load := next_load(probes, by, most)) is not None:
        assert 0 < load <= most
        passed = passes(load)
        said = {"used": used(load)} if passed else {"cause": "slo", "knee": knee()}
        probes.append(Probe(load=load, passed=passed, **said))
    return conclude(Capacity(by=by, max=most), probes)


@pytest.mark.parametrize("by", ["concurrency", "rate"])
@pytest.mark.parametrize("hint", ["none", "right", "misleading"])
@pytest.mark.parametrize("power", [0, 0.3, 1, 3])
def test_a_steady_server_is_found_within_a_tenth_in_twelve_levels(by, hint, power):
    chance = random.Random(1)
    for true in range(1, 1024, 3):
        knees = {"none": None, "right": true, "misleading": true * chance.uniform(0.2, 5)}
        found = search(
            by,
            lambda n, t=true: n <= t,
            lambda k=knees: k[hint],
            lambda n, t=true: (n / t) ** power,
        )
        assert 0.9 * true <= found.load <= true < (found.lowest_failed or 1e9)
        assert found.confirmed
        assert found.finished
        assert len(found.probes) <= 12, [probe.load for probe in found.probes]


@pytest.mark.parametrize("by", ["concurrency", "rate"])
def test_a_noisy_server_ends_with_a_confirmed_answer_near_its_capacity(by):
    chance = random.Random(2)
    for true in range(10, 900, 3):
        found = search(by, lambda load, t=true: load <= t * chance.gauss(1, 0.03))
        assert found.confirmed
        assert len(found.probes) < MOST_LEVELS
        assert 0.8 * true <= found.load <= 1.1 * true


@pytest.mark.parametrize("stray", [1, 8, 64])
def test_one_stray_failure_is_recovered_from(stray):
    once = {stray: False}
    found = search("concurrency", lambda load: once.pop(load, load <= 200))
    assert 180 <= found.load <= 200


def test_a_pass_that_its_repeat_contradicts_is_given_up():
    once = {64: True}
    found = search("concurrency", lambda load: once.pop(load, load <= 40))
    assert found.confirmed
    assert 36 <= found.load <= 40


@pytest.mark.parametrize("by", ["concurrency", "rate"])
def test_the_ends_of_the_range_are_said(by):
    none, every = search(by, lambda _: False), search(by, lambda _: True, most=50)
    assert (none.load, none.finished, none.limit) == (None, True, "slo")
    assert (every.load, every.confirmed, every.limit) == (50, True, "max")


def test_a_growing_queue_is_told_from_a_long_steady_one():
    chance, starts = numpy.random.default_rng(3), numpy.arange(0, 10, 0.05)
    for _ in range(100):
        steady = 2 + numpy.minimum(starts, 2) + chance.exponential(0.1, len(starts))
        assert not keeps_growing(starts, steady)
        assert keeps_growing(starts, steady + 0.08 * starts)


def test_the_first_rate_after_a_quota_shows_is_just_under_it():
    probes = [Probe(load=1, passed=None, knee=2.0)]
    assert next_load(probes, "rate", 1000) == 1.96
    assert next_load(probes, "concurrency", 1024) == 2
