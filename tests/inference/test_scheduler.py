"""The scheduler over a backend with no model."""

import numpy as np
import pytest

from tests.inference.rig import fake_rig, words
from tests.support.fake_backend import KINDS, true_logits
from tokenrig.backends.backend import CacheFull
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import TokenIds

every_kind = pytest.mark.parametrize("kind", KINDS)
POISON = 63


def assert_right(*records):
    for record in records:
        assert record.failure is None
        assert record.done
        for sequence, rows in zip(record.sequences, record.logits, strict=True):
            for length, row in enumerate(rows, len(sequence.tokens) - len(rows)):
                assert np.array_equal(row, true_logits(sequence.tokens[:length]))


def generated(record):
    return len(record.logits[0])


def test_all_running_sequences_decode_in_one_pass():
    rig = fake_rig()
    records = [rig.ask(words(5, seed), 6) for seed in range(4)]
    rig.finish()
    assert [len(batch) for batch in rig.batches] == [4] * 6
    assert_right(*records)


def test_a_newcomer_joins_and_leaves_while_another_runs():
    rig = fake_rig()
    long = rig.ask(words(5, 1), 30)
    rig.step(3)
    short = rig.ask(words(5, 2), 2)
    rig.step(2)
    assert short.done
    assert generated(long) == 5
    rig.finish()
    assert_right(long, short)


def test_a_freed_slot_goes_to_the_longest_waiting_at_once():
    rig = fake_rig(slots=2)
    records = [rig.ask(words(5, seed), limit) for seed, limit in enumerate([2, 9, 9, 9])]
    rig.step(3)
    assert list(map(generated, records)) == [2, 3, 1, 0]


@pytest.mark.parametrize("mixes", [False, True])
def test_a_long_prompt_is_read_in_slices_while_others_keep_decoding(mixes):
    rig = fake_rig(batch_tokens=21, mixes=mixes)
    talker = rig.ask(words(5, 1), 30)
    rig.step()
    reader = rig.ask(words(200, 2))
    for step in range(1, 11):
        before = rig.computed
        assert generated(reader) == 0
        rig.step()
        assert rig.computed - before == 21
        assert generated(talker) == 1 + step
    assert generated(reader) == 1
    assert len(rig.batches) == (11 if mixes else 21)
    rig.finish()
    assert_right(talker, reader)


def test_a_prompt_advances_even_when_decodes_use_up_the_budget():
    rig = fake_rig(batch_tokens=2)
    talkers = [rig.ask(words(1, seed), 50) for seed in range(3)]
    reader = rig.ask(words(10, 5), 1)
    rig.step(10)
    assert reader.done
    assert not any(talker.done for talker in talkers)


@every_kind
@pytest.mark.parametrize("batch_tokens", [1, 16, 64, 512])
@pytest.mark.parametrize("own", [20, 100])
def test_users_arriving_together_compute_their_shared_prefix_once(kind, batch_tokens, own):
    rig = fake_rig(kind, batch_tokens=batch_tokens, max_seqs=32)
    records = [rig.ask(words(100, 0) + words(own, seed), 1) for seed in range(1, 5)]
    rig.finish()
    assert [record.cached for record in records] == [0, 100, 100, 100]
    assert rig.computed == 100 + 4 * own
    assert_right(*records)


def test_waiting_for_a_prefix_holds_up_nobody_else():
    rig = fake_rig(batch_tokens=512)
    records = [rig.ask(words(100, 0) + words(5, seed)) for seed in (1, 2)]
    stranger = rig.ask(words(20, 3))
    rig.step()
    assert [generated(record) for record in (*records, stranger)] == [1, 0, 1]


def test_those_who_wait_for_a_prefix_keep_their_slot():
    rig = fake_rig(slots=2, batch_tokens=512)
    records = [rig.ask(words(100, 0) + words(5, seed), 9) for seed in (1, 2)]
    stranger = rig.ask(words(20, 3))
    rig.step(2)
    assert [generated(record) for record in (*records, stranger)] == [2, 1, 0]


@every_kind
def test_the_next_turn_computes_only_what_is_new(kind):
    rig = fake_rig(kind)
    first = rig.answer(words(300, 0), 10)
    rig.answer(words(40, 1))
    second = rig.answer(first.tokens + words(15, 2))
    assert second.cached == 309
    assert_right(first, second)


@every_kind
def test_the_next_turn_is_cheap_even_if_the_template_rewrites_the_last_one(kind):
    rig = fake_rig(kind)
    rig.answer(words(100, 0), 400)
    second = rig.answer(words(95, 0) + words(30, 1))
    assert 90 <= second.cached <= 95
    assert_right(second)


@every_kind
def test_a_system_prompt_is_kept_for_users_who_come_one_by_one(kind):
    rig = fake_rig(kind, capacity=4096, slots=1)
    records = [rig.answer(words(100, 0) + words(30, seed), 90) for seed in range(1, 20)]
    assert {record.cached for record in records[2:]} == {100}
    assert_right(*records)


@every_kind
def test_a_repeated_prompt_still_runs_its_last_token(kind):
    rig = fake_rig(kind)
    first, again = rig.answer(words(50, 0)), rig.answer(words(50, 0))
    assert 42 <= again.cached <= 49
    assert again.texts == first.texts
    assert_right(again)


def test_with_reuse_off_nothing_is_shared_or_kept():
    rig = fake_rig(reuse=False)
    records = [rig.ask(words(50, 0), 1, n=2) for _ in range(2)]
    rig.finish()
    assert [record.cached for record in records] == [0, 0]
    assert rig.computed == 200
    assert rig.backend.used == 0


@every_kind
@pytest.mark.parametrize("length", [1, 2, 9, 100])
def test_choices_share_their_prompt_and_usage_counts_it_once(kind, length):
    rig = fake_rig(kind)
    record = rig.answer(words(length, 0), 8, n=4)
    usage = record.reply.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (length, 32, 0)
    assert rig.computed == (length - 1) + 4 * 8
    assert len(set(record.texts)) == 4
    assert_right(record)


@every_kind
def test_more_choices_than_slots_run_in_waves(kind):
    rig = fake_rig(kind, slots=2)
    record = rig.answer(words(100, 0), 5, n=25)
    assert max(map(len, rig.batches)) == 2
    assert rig.computed <= 100 + 25 * (8 + 5)
    assert record.texts == fake_rig(kind, slots=25).answer(words(100, 0), 5, n=25).texts
    assert_right(record)


def test_choices_of_several_prompts_are_numbered_prompt_by_prompt():
    prompts = [words(20, 1), words(30, 2)]
    together = fake_rig().answer([], prompts=tuple(TokenIds(tuple(p)) for p in prompts), n=2)
    assert together.texts == [t for p in prompts for t in fake_rig().answer(p, n=2).texts]
    assert together.reply.usage.input_tokens == 50


@every_kind
def test_a_prompt_that_does_not_fit_beside_another_waits(kind):
    rig = fake_rig(kind, capacity=200)
    first, second = rig.ask(words(150, 1), 10), rig.ask(words(150, 2), 10)
    while not first.done:
        assert second.sequences[0].group.started is None
        rig.step()
    rig.finish()
    assert not rig.preempted
    assert_right(first, second)


def test_nobody_is_admitted_only_to_be_preempted_a_few_tokens_later():
    rig = fake_rig(capacity=200, batch_tokens=512)
    rig.ask(words(98, 1), 10)
    rig.answer(words(98, 2), 10)
    assert not rig.preempted


def test_a_shared_prefix_takes_its_cells_once():
    rig = fake_rig(capacity=300, batch_tokens=512)
    records = [rig.ask(words(200, 0) + words(5, seed), 10) for seed in range(1, 5)]
    rig.step(2)
    assert len(rig.scheduler.running) == 4
    rig.finish()
    assert_right(*records)


@every_kind
def test_replies_that_outgrow_the_cache_preempt_the_newest_and_all_finish(kind):
    rig = fake_rig(kind, capacity=200)
    records = [rig.ask(words(20, seed), 150) for seed in range(4)]
    rig.finish()
    assert rig.preempted[0] is records[3].sequences[0]
    assert records[0].sequences[0] not in rig.preempted
    for seed, record in enumerate(records):
        assert record.texts == fake_rig().answer(words(20, seed), 150).texts
        assert (record.reply.usage.output_tokens, record.cached) == (150, 0)


def test_a_preempted_sequence_recomputes_only_what_was_evicted():
    rig = fake_rig(capacity=1024, batch_tokens=2048)
    rig.ask(words(400, 1), 120)
    rig.ask(words(400, 2), 200)
    rig.finish()
    assert len(rig.preempted) == 1
    assert rig.computed == 519 + 599 + 128


def test_a_stream_of_small_requests_does_not_starve_a_large_one():
    rig = fake_rig(capacity=200)
    rig.ask(words(10, 0), 10)
    large = rig.ask(words(190, 1), 5)
    for seed in range(2, 22):
        rig.ask(words(10, seed), 10)
        rig.step()
    assert large.done


@every_kind
def test_a_reply_is_cut_where_prompt_and_reply_fill_the_whole_cache(kind):
    rig = fake_rig(kind, capacity=128)
    records = [rig.ask(words(length, 0), None, n=2) for length in (1, 100, 127)]
    rig.finish()
    assert [record.reply.usage.output_tokens for record in records] == [254, 56, 2]
    assert {choice.finish.reason for r in records for choice in r.reply.choices} == {"length"}
    assert_right(*records)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (words(128, 0), {}, "maximum context length is 128"),
        ([], {}, "empty"),
        ([5], {"logit_bias": {64: 1.0}}, "logit_bias"),
    ],
)
def test_a_request_that_cannot_run_is_refused_before_it_is_queued(prompt, options, message):
    with pytest.raises(InvalidInput, match=message):
        fake_rig(capacity=128).ask(prompt, **options)


@every_kind
def test_every_sequence_can_run_at_once_and_be_reused(kind):
    rig = fake_rig(kind, slots=256, max_seqs=256, capacity=16384, batch_tokens=4096)
    records = [rig.ask(words(20, 0) + words(3, seed), 8, n=128) for seed in range(1, 4)]
    rig.finish()
    assert max(map(len, rig.batches)) == 256
    assert_right(*records)


def test_a_full_window_pool_is_relieved_without_failing_anyone():
    rig = fake_rig("window", slots=4, max_seqs=5, capacity=4096)
    records = [rig.ask(words(150, seed), 30, n=2) for seed in range(3)]
    rig.finish()
    assert rig.backend.refusals
    assert_right(*records)


def test_a_request_that_the_backend_cannot_hold_alone_fails_with_the_remedy():
    rig = fake_rig(slots=1)
    forward = rig.backend.forward

    def cramped(batch):
        if batch[0].start + len(batch[0].tokens) > 30:
            raise CacheFull
        return forward(batch)

    rig.backend.forward = cramped
    large, small = rig.ask(words(25, 1), 20), rig.ask(words(5, 2))
    rig.finish()
    assert "--cache-tokens" in large.failure.message
    assert_right(small)


@every_kind
@pytest.mark.parametrize("steps", [1, 8], ids=["reading", "decoding"])
def test_cancelling_frees_the_slots_at_once_and_disturbs_nobody(kind, steps):
    rig = fake_rig(kind, slots=3)
    other, leaver = rig.ask(words(5, 1), 30), rig.ask(words(100, 2), 500, n=5)
    waiter = rig.ask(words(5, 3))
    rig.step(steps)
    before = leaver.texts
    rig.scheduler.cancel(leaver.id)
    rig.step()
    assert generated(waiter) == 1
    rig.finish()
    assert (leaver.texts, leaver.done) == (before, False)
    assert_right(other, waiter)


def test_a_cancelled_waiter_never_starts():
    rig = fake_rig(slots=1)
    running, waiter = rig.ask(words(5, 1), 10), rig.ask(words(50, 2))
    rig.step(2)
    rig.scheduler.cancel(waiter.id)
    rig.finish()
    assert rig.computed == 14
    assert_right(running)


@every_kind
def test_followers_carry_on_when_the_one_they_wait_for_is_cancelled(kind):
    rig = fake_rig(kind)
    leader, *followers = (rig.ask(words(100, 0) + words(20, seed)) for seed in (1, 2, 3))
    rig.step()
    rig.scheduler.cancel(leader.id)
    rig.finish()
    assert [record.cached for record in followers] == [64, 100]
    assert_right(*followers)


def test_cancelling_what_has_finished_changes_nothing():
    rig = fake_rig()
    finished, running = rig.answer(words(5, 1)), rig.ask(words(5, 2))
    rig.step()
    rig.scheduler.cancel(finished.id)
    rig.finish()
    assert_right(running)


def test_the_end_token_stops_a_reply_and_frees_its_slot():
    rig = fake_rig()
    record = rig.answer(words(5, 0), 9, logit_bias={2: 100}, ignore_eos=False)
    assert record.reply.choices[0].finish.reason == "stop"
    assert len(rig.batches) == 1


@every_kind
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("rest", [0, 200], ids=["last_token", "early_slice"])
def test_nan_fails_the_whole_request_that_caused_it_and_no_other(kind, mixes, rest):
    rig = fake_rig(kind, slots=8, poison=POISON, mixes=mixes)
    healthy = {"logit_bias": {POISON: -100}}
    before = [rig.ask(words(30, seed), 50, **healthy) for seed in (1, 2)]
    rig.step(3)
    prompts = (TokenIds((14,)), TokenIds((15, POISON, *words(rest, 5))), TokenIds((16,)))
    doomed = rig.ask([], 50, prompts=prompts, **healthy)
    after = rig.ask(words(5, 3), 50, **healthy)
    rig.finish()
    assert doomed.failure.code == "invalid_logits"
    assert not doomed.done
    assert rig.computed < 1000
    assert len(rig.batches[-20]) == 3
    assert_right(*before, after, rig.answer(words(5, 4), **healthy))


def test_nan_left_behind_by_a_cancelled_prompt_fails_nobody():
    rig = fake_rig(poison=POISON)
    leaver = rig.ask([POISON, *words(200, 1)])
    rig.step()
    rig.scheduler.cancel(leaver.id)
    assert_right(rig.answer(words(5, 2), logit_bias={POISON: -100}))


def test_a_model_that_always_computes_nan_fails_every_request():
    rig = fake_rig(poison=POISON)
    records = [rig.ask([POISON, *words(30, seed)], n=2) for seed in range(6)]
    rig.finish()
    assert [record.failure.code for record in records] == ["invalid_logits"] * 6


def test_timings_split_a_request_into_queue_prefill_and_decode(monkeypatch):
    rig = fake_rig(slots=1, batch_tokens=10)
    rig.ask(words(5, 1), 7)
    record = rig.ask(words(30, 2), 5)
    record.sequences[0].group.arrived = 0
    monkeypatch.setattr("tokenrig.inference.sequence.time.monotonic", lambda: len(rig.batches))
    rig.finish()
    timings = record.reply.usage.timings
    assert (timings.queue_ms, timings.prefill_ms, timings.decode_ms) == (7000, 3000, 4000)


def test_a_seed_repeats_a_reply_and_no_seed_does_not():
    rig = fake_rig()
    replies = [rig.answer(words(5, 0), 20, seed=seed).texts[0] for seed in (1, 1, -1, None, None)]
    assert replies[0] == replies[1]
    assert len(set(replies)) == 4
