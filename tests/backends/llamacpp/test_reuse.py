"""On each kind of cache that llama.cpp has, reuse and batching change no logit."""

import contextlib
import random

import numpy as np
import pytest

from tests.inference.rig import Rig, words
from tests.support.tiny_gguf import KINDS, write_tiny_gguf
from tokenrig.backends.backend import Slice
from tokenrig.backends.llamacpp.backend import LlamaBackend, LlamaModel
from tokenrig.config.settings import ModelSettings

# Logits have a spread of about 1. The shape of a batch can tip a rounding to f16.
TOLERANCE = 0.01
EXACT = {"cache_type": "f32", "flash_attention": False}


class Trial:
    def __init__(self, kind, model, stack):
        self.kind, self._model, self._stack = kind, model, stack
        self._fresh = self._backend(slots=1, prefix_cache=False, batch_tokens=2048)

    def rig(self, *, slots=4, batch_tokens=64, **options):
        """With these defaults a sliding window's pool has 256 cells."""
        backend = self._backend(slots=slots, batch_tokens=batch_tokens, **options)
        reuse = options.get("prefix_cache", True)
        return Rig(backend, backend.context, slots=slots, batch_tokens=batch_tokens, reuse=reuse)

    def error(self, *records):
        """The largest difference from the logits of the same tokens, computed alone from empty."""
        differences = []
        for record in records:
            assert record.done
            for sequence, rows in zip(record.sequences, record.logits, strict=True):
                start = 0
                for end, row in enumerate(rows, len(sequence.tokens) - len(rows)):
                    [alone] = self._fresh.forward(
                        [Slice(0, start, sequence.tokens[start:end], True)]
                    )
                    differences.append(np.abs(row - alone).max())
                    start = end
                self._fresh.truncate(0, 0)
        return np.max(differences)

    def _backend(self, **options):
        settings = ModelSettings("tiny", **{"cache_tokens": 2048} | EXACT | options)
        backend = LlamaBackend(self._model, settings, threads=1)
        return self._stack.enter_context(contextlib.closing(backend))


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    path = write_tiny_gguf(tmp_path_factory.mktemp("tiny") / "model.gguf", request.param)
    model = LlamaModel(path, ModelSettings(path), with_vocabulary=False)
    yield request.param, model
    model.close()


@pytest.fixture
def trial(model):
    with contextlib.ExitStack() as stack:
        yield Trial(*model, stack)


def test_only_plain_attention_counts_as_rewindable(trial):
    assert trial.rig().backend.rewinds == (trial.kind == "plain")


def test_reuse_on_and_off_give_the_same_logits(trial):
    turns = [words(100, 0), words(100, 0) + words(30, 1), words(100, 0) + words(30, 2)]
    on, off = (
        [rig.answer(prompt, 1) for prompt in turns]
        for rig in (trial.rig(), trial.rig(prefix_cache=False))
    )
    assert [record.cached > 0 for record in on + off] == [False, True, True, False, False, False]
    for reused, computed in zip(on, off, strict=True):
        np.testing.assert_allclose(reused.logits, computed.logits, atol=TOLERANCE)


def test_the_next_turn(trial):
    rig = trial.rig()
    first = rig.answer(words(600, 0), 10)
    second = rig.answer(first.tokens + words(30, 1))
    assert second.cached == 609
    assert trial.error(first, second) < TOLERANCE


def test_the_next_turn_without_the_long_reply_before_it(trial):
    rig = trial.rig()
    first = rig.answer(words(100, 0), 400)
    second = rig.answer(words(96, 0) + words(30, 1))
    assert second.cached >= 92
    assert trial.error(first, second) < TOLERANCE


def test_diverging_in_the_middle(trial):
    rig = trial.rig()
    rig.answer(words(700, 0))
    second, third = (rig.answer(words(100, 0) + words(3 + 20 * seed, seed)) for seed in (1, 2))
    assert (second.cached, third.cached) == (100 if trial.kind == "plain" else 0, 100)
    assert trial.error(second, third) < TOLERANCE


@pytest.mark.parametrize("model", ["window"], indirect=True)
def test_a_window_can_be_rewound_as_far_as_it_claims(trial):
    rig = trial.rig()
    first = rig.answer(words(700, 0), 1)
    shortest = rig.backend.shortest(rig.batches[0][0].seq_id, 700)
    assert 400 < shortest < 690
    second = rig.answer([*first.tokens[:shortest], 5])
    assert second.cached == shortest
    assert trial.error(second) < TOLERANCE


@pytest.mark.parametrize("model", ["window"], indirect=True)
def test_the_comparison_catches_a_naive_reuse_of_a_window(trial):
    rig = trial.rig()
    rig.backend.rewinds, rig.backend.shortest = True, lambda seq_id, length: 0
    rig.answer(words(700, 0))
    second = rig.answer(words(100, 0) + words(3, 1))
    assert second.cached == 100
    assert trial.error(second) > 10 * TOLERANCE


def test_the_comparison_catches_one_wrong_token_far_back(trial):
    record = trial.rig().answer(words(60, 0))
    # Nothing in this hybrid looks further back than its window.
    record.tokens[48 if trial.kind == "hybrid_window" else 20] = 5
    assert trial.error(record) > 2 * TOLERANCE


def test_an_identical_prompt(trial):
    rig = trial.rig()
    first, again = rig.answer(words(150, 0)), rig.answer(words(150, 0))
    assert again.cached >= 142
    assert trial.error(first, again) < TOLERANCE


@pytest.mark.parametrize("mixes", [False, True])
def test_arriving_together(trial, mixes):
    rig = trial.rig()
    rig.backend.mixes = mixes
    records = [rig.ask(words(100, 0) + words(20 + seed, seed), 8) for seed in range(1, 5)]
    rig.finish()
    assert [record.cached for record in records] == [0, 100, 100, 100]
    assert trial.error(*records) < TOLERANCE


def test_decoding_beside_a_long_prompt_that_is_cancelled_and_sent_again(trial):
    rig = trial.rig()
    talker, leaver = rig.ask(words(5, 1), 30), rig.ask(words(700, 2))
    rig.step(5)
    assert (len(talker.logits[0]), len(leaver.logits[0])) == (5, 0)
    rig.scheduler.cancel(leaver.id)
    again = rig.answer(words(700, 2))
    assert again.cached == leaver.sequences[0].computed > 300
    assert trial.error(talker, again) < TOLERANCE


def test_choices_in_waves(trial):
    rig = trial.rig()
    record = rig.answer(words(150, 0), 6, n=10)
    assert rig.computed <= 150 + 10 * (8 + 6)
    assert trial.error(record) < TOLERANCE


def test_choices_of_a_prompt_longer_than_the_window_pool(trial):
    rig = trial.rig()
    assert trial.error(rig.answer(words(600, 0), 20, n=3)) < TOLERANCE


def test_preemption(trial):
    rig = trial.rig(cache_tokens=256)
    records = [rig.ask(words(30, 0) + words(10, seed), 120) for seed in range(1, 5)]
    rig.finish()
    assert rig.preempted
    assert trial.error(*records) < TOLERANCE


def test_a_reply_can_fill_the_whole_cache(trial):
    record = trial.rig(cache_tokens=256).answer(words(200, 0), None, n=2)
    assert record.reply.usage.output_tokens == 2 * 56
    assert trial.error(record) < TOLERANCE


@pytest.mark.parametrize(
    "shape",
    [
        {"slots": 256, "batch_tokens": 8, "cache_tokens": 4096},
        {"slots": 3, "batch_tokens": 1, "cache_tokens": 16},
        {"slots": 256, "cache_tokens": 16},
        {"slots": 1, "batch_tokens": 4096, "cache_tokens": 100},
    ],
    ids=str,
)
def test_extreme_settings(trial, shape):
    rig = trial.rig(**shape)
    records = [rig.ask(words(10, 0), 3, n=shape["slots"]), rig.ask(words(12, 1), 3)]
    rig.finish()
    assert trial.error(*records) < TOLERANCE


@pytest.mark.parametrize("seed", range(3))
def test_a_random_crowd(trial, seed):
    chance = random.Random(seed)
    rig = trial.rig(cache_tokens=768, batch_tokens=chance.choice([20, 64]))
    rig.backend.mixes = seed % 2 == 1
    history = []
    for _ in range(14):
        start = history[: chance.choice([0, 40, 150, len(history) - 3, len(history)])][:400]
        prompt = start + words(chance.choice([1, 20, 150]), chance.randrange(50))
        rig.ask(prompt, chance.choice([1, 10, 60]), n=chance.choice([1, 1, 3]))
        rig.step(chance.choice([0, 2, 30]))
        history = chance.choice(rig.records).tokens
    rig.finish()
    assert any(record.cached for record in rig.records)
    assert trial.error(*rig.records) < TOLERANCE
