"""The search, over modelled candidates on a machine whose speed drifts."""

import dataclasses
import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tokenrig.loadtest.result import Verdict
from tokenrig.tuning.candidates import SearchSpace
from tokenrig.tuning.document import Candidate, Row, Trial
from tokenrig.tuning.ranking import rank
from tokenrig.tuning.search import Clock, next_step, untried

PRESENT = Candidate("a", "q8_0", "f16", 32, 512, 4, False)
OTHER = replace(PRESENT, engine="b")
FORMATS = tuple(replace(c, weights="f16") for c in (PRESENT, OTHER))
SPACE = SearchSpace(PRESENT, (OTHER,), FORMATS, users=8, cores=4, speculates=True)
START_S, TOKENS = 3, 400
seeds = st.integers(0, 2**32)


def trial(number, rate, met=True):
    verdicts = [Verdict("ttft_p95<1s", 500 if met else 2000, met)]
    figures = {"output_tokens_per_s": rate, "duration_s": TOKENS / rate, "requests": 8}
    return Trial(round=number, slos=verdicts, strain=0.5 if met else 2, **figures)


def search(speed_of, seed, *, budget_s=600, noise=0.02, drift=0.0, meets=lambda c: True):
    """A speed of None is a crash. Gives the rows, the turns and the time taken."""
    chance, rows, turns, now = random.Random(seed), [], [], 0.0
    phase = chance.uniform(0, 2 * math.pi)

    def measure(candidate, number):
        machine = 1 + drift * math.sin(phase + now / 60)
        rate = speed_of(candidate) * machine * chance.uniform(1 - noise, 1 + noise)
        return trial(number, rate, meets(candidate))

    while turn := next_step(SPACE, rows, Clock(now, budget_s, [r.candidate for r in rows])):
        turns.append(turn)
        assert now < turn.deadline_s <= budget_s
        played = list(rows)
        for candidate in turn.candidates:
            if turn.round:
                index = [row.candidate for row in rows].index(candidate)
                made = measure(candidate, turn.round)
                played[index] = replace(rows[index], trials=(*rows[index].trials, made))
                now += made.duration_s
                continue
            row = Row(candidate=candidate, present=candidate == PRESENT, start_s=START_S)
            trials = (measure(candidate, 0),) if speed_of(candidate) else ()
            now += START_S + sum(made.duration_s for made in trials)
            fits = trials and now <= turn.deadline_s
            played.append(replace(row, trials=trials) if fits else replace(row, state="failed"))
        if turn.round and now > turn.deadline_s:
            return rows, turns, turn.deadline_s
        rows, now = played, min(now, turn.deadline_s)
    return rows, turns, now


def winner(rows):
    return rows[rank(rows)[0].row].candidate


def b_with_large_batches(candidate):
    return (
        100 * (2 if candidate.engine == "b" else 1) * (1.3 if candidate.batch_tokens > 512 else 1)
    )


@settings(max_examples=30)
@given(seeds)
def test_it_finds_the_best_engine_and_then_its_best_setting(seed):
    best = winner(search(b_with_large_batches, seed, noise=0.05)[0])
    assert (best.engine, best.batch_tokens) == ("b", 2048)


@settings(max_examples=30)
@given(seeds)
def test_a_machine_that_drifts_by_half_does_not_pick_the_winner(seed):
    rows, _, _ = search(lambda c: 130 if c.engine == "b" else 100, seed, drift=0.25)
    assert winner(rows).engine == "b"


@settings(max_examples=30)
@given(seeds)
def test_among_equals_the_present_configuration_stays_and_the_tie_is_said(seed):
    rows, _, _ = search(lambda c: 100, seed, noise=0.01)
    first, second, *_ = rank(rows)
    assert rows[first.row].present
    assert first.tied
    assert second.tied


@settings(max_examples=30)
@given(seeds)
def test_a_slower_candidate_that_meets_the_slos_beats_one_that_does_not(seed):
    rows, _, _ = search(b_with_large_batches, seed, meets=lambda c: c.engine == "a")
    assert (winner(rows).engine, winner(rows).batch_tokens) == ("a", 2048)


def test_when_none_meets_the_slos_no_place_says_otherwise():
    rows, turns, _ = search(b_with_large_batches, 0, meets=lambda c: False)
    assert {place.slo_met for place in rank(rows)} == {False}
    assert {turn.round for turn in turns} == {0}


@settings(max_examples=100)
@given(seeds, st.floats(1, 1000), st.floats(0, 0.5), st.floats(0, 0.5))
def test_any_search_ends_in_time_and_accounts_for_each_candidate_once(seed, budget, noise, crashes):
    def speed_of(candidate):
        chance = random.Random(f"{seed}{candidate}")
        return None if chance.random() < crashes else chance.uniform(20, 400)

    rows, turns, took = search(speed_of, seed, budget_s=budget, noise=noise)
    candidates = [row.candidate for row in rows] + untried(SPACE, rows)
    assert took <= budget
    assert candidates[0] == PRESENT
    assert len(set(candidates)) == len(candidates)
    assert {OTHER, *FORMATS} <= set(candidates)
    assert [turn.round for turn in turns] == sorted(turn.round for turn in turns)
    assert {p.row for p in rank(rows)} == {i for i, r in enumerate(rows) if r.state == "measured"}


@settings(max_examples=30)
@given(seeds)
def test_a_short_budget_still_has_a_final_whose_order_alternates(seed):
    rows, turns, _ = search(lambda c: 100, seed, budget_s=90)
    first, second, _, *_ = (turn.candidates for turn in turns if turn.round)
    assert first == second[::-1]
    assert len(first) > 1
    assert untried(SPACE, rows)


def test_an_engine_that_is_far_behind_gets_no_other_settings():
    rows, _, _ = search(lambda c: 300 if c.engine == "b" else 100, 0)
    assert {row.candidate for row in rows if row.candidate.engine == "a"} == {PRESENT, FORMATS[0]}


def row_of(candidate, *rates):
    return Row(candidate=candidate, trials=tuple(trial(n, rate) for n, rate in enumerate(rates)))


def test_a_tie_goes_to_the_higher_quality():
    rows = [row_of(OTHER, 100, 102, 99, 103), row_of(FORMATS[1], 100, 100, 100, 100)]
    assert winner(rows) == FORMATS[1]


def test_one_bad_round_and_a_lucky_screening_decide_nothing():
    rows = [row_of(FORMATS[1], 500, 100, 100, 50), row_of(OTHER, 100, 120, 30, 60)]
    first, second = rank(rows)
    assert (first.row, first.tied, round(second.ratio, 2)) == (1, False, 0.83)


def test_a_final_with_two_seats_has_the_present_configuration_if_that_may_tie():
    rows = [row_of(PRESENT, 92), row_of(OTHER, 100), row_of(FORMATS[1], 99)]
    rows[0] = replace(rows[0], present=True)
    turn = next_step(SPACE, rows, Clock(65, 100))
    assert (turn.round, set(turn.candidates)) == (1, {PRESENT, OTHER})


def test_an_engine_that_was_not_asked_for_is_only_compared():
    space = dataclasses.replace(SPACE, others=(), varies_present=False)
    left = untried(space, [row_of(PRESENT, 300), row_of(OTHER, 100)])
    assert {candidate.engine for candidate in left} == {"b"}
