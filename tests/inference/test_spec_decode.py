"""Speculation changes how many passes a reply takes, and nothing else."""

import contextlib
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inference.rig import Rig, fake_rig, words
from tests.support.server import Server
from tests.support.smol import SMOL
from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.backends.backend import Cost
from tokenrig.backends.llamacpp.backend import LlamaBackend, LlamaModel
from tokenrig.config.settings import ModelSettings
from tokenrig.core.requests import Generation, Sampling, TokenIds
from tokenrig.inference.sampling import GrammarFailed

# Mostly one token, so that many drafts are right, and now and then another or the end.
HABIT = {10: 100, 11: 97.5, 2: 96.5}
POISON = 63

requests = st.builds(
    Generation,
    prompts=st.tuples(
        st.builds(TokenIds, st.lists(st.sampled_from([10, 10, 11]), min_size=1, max_size=30))
    ),
    sampling=st.builds(
        Sampling,
        max_tokens=st.sampled_from([1, 2, 3, 17, 60, None]),
        temperature=st.sampled_from([0, 0.5, 1]),
        top_k=st.sampled_from([None, 2]),
        frequency_penalty=st.sampled_from([None, 0.02]),
    ),
    n=st.sampled_from([1, 1, 3]),
    seed=st.integers(0, 9),
    logit_bias=st.just(HABIT),
    stop=st.sampled_from([(), ("11,11,",), ("10," * 12,)]),
    top_logprobs=st.sampled_from([None, 2]),
    ignore_eos=st.booleans(),
)


def habitual(rig, prompt=(10,) * 20, max_tokens=60, **options):
    return rig.ask(prompt, max_tokens, logit_bias={10: 100}, **options)


def test_any_workload_gets_the_replies_that_it_gets_without_drafts():
    seen = set()

    @settings(max_examples=60)
    @given(
        workload=st.lists(
            st.tuples(requests, st.sampled_from([0, 2, 9]), st.sampled_from([0, 0, 0, 1])),
            min_size=1,
            max_size=5,
        ),
        slots=st.integers(1, 4),
        capacity=st.sampled_from([40, 90, 200]),
        batch_tokens=st.sampled_from([1, 5, 64]),
        mixes=st.booleans(),
    )
    def check(workload, capacity, **shape):
        rig = fake_rig(speculation=True, capacity=capacity, **shape)

        def step():
            before = len(rig.batches), len(rig.preempted)
            rig.step()
            assert rig.cache.used == rig.backend.used
            assert all(rig.backend.length(s.seq_id) == s.computed for s in rig.scheduler.running)
            if any(piece.earlier for batch in rig.batches[before[0] :] for piece in batch):
                assert len(rig.preempted) == before[1]

        for request, pause, cancels in workload:
            record = rig.submit(request)
            for _ in range(pause):
                step()
            if cancels:
                rig.scheduler.cancel(record.id)
        while rig.scheduler.busy:
            step()
        for record, (request, _, cancels) in zip(rig.records, workload, strict=True):
            alone = fake_rig(capacity=capacity, slots=1, reuse=False)
            expected = alone.submit(request)
            alone.finish()
            assert all(map(str.startswith, expected.texts, record.texts))
            if not cancels:
                assert record.reply.choices == expected.reply.choices
                assert record.reply.usage.output_tokens == expected.reply.usage.output_tokens
        assert rig.cache.make_room(capacity)
        assert rig.backend.used == 0
        activity = rig.scheduler.activity
        if 0 < activity.accepted < activity.drafted:
            seen.add(bool(rig.preempted))

    check()
    assert len(seen) == 2, "drafts must be both right and wrong, with and without preemption"


def test_right_drafts_save_passes_and_stay_for_the_next_turn():
    rig = fake_rig(speculation=True)
    first = habitual(rig)
    rig.finish()
    activity = rig.scheduler.activity
    assert activity.drafted == activity.accepted == 60 - len(rig.batches) > 45
    assert rig.answer([*first.tokens, 5]).cached == 79


def test_a_request_that_runs_alone_is_always_cut_into_the_same_passes():
    rig = fake_rig(speculation=True, slots=1, reuse=False)
    passes = []
    for seed in (1, 2, 1):
        rig.batches.clear()
        rig.answer([10] * 20, 60, logit_bias=HABIT, seed=seed)
        passes.append([(piece.tokens, piece.earlier) for [piece] in rig.batches])
    assert passes[0] == passes[2] != passes[1]
    assert any(drafted for _, drafted in passes[0])


@pytest.mark.parametrize("kind", ["recurrent", "window"])
def test_a_cache_that_cannot_be_rewound_gets_no_drafts(kind):
    rig = fake_rig(kind, speculation=True)
    record = habitual(rig)
    rig.finish()
    assert record.done
    assert rig.scheduler.activity.drafted == 0


def test_nobody_drafts_while_a_prompt_is_read():
    rig = fake_rig(speculation=True)
    habitual(rig, max_tokens=200)
    rig.step(3)
    drafted = rig.scheduler.activity.drafted
    rig.ask(words(300, 1))
    rig.step(4)
    assert rig.scheduler.activity.drafted == drafted > 0


def test_nan_from_a_wrong_draft_fails_nobody():
    rig = fake_rig(speculation=True, mixes=True)
    forward, prompt = rig.backend.forward, (*range(20, 40), 10, POISON, *range(20, 40))

    def spoilt_by_drafting_it(batch):
        rows = forward(batch)
        if any(piece.earlier and POISON in piece.tokens for piece in batch):
            for row in rows:
                row[:] = np.nan
        return rows

    rig.backend.forward = spoilt_by_drafting_it
    records = [habitual(rig, prompt[skipped:], 9) for skipped in (1, 30)]
    rig.finish()
    assert not any(record.sequences[0].may_draft for record in records)
    assert [record.texts for record in records] == [["10," * 9]] * 2


@pytest.mark.parametrize("fault", ["nan", "grammar"])
def test_a_fault_at_a_later_draft_keeps_the_tokens_before_it(fault):
    rig = fake_rig(speculation=True)
    record = habitual(rig)
    sampler, calls = record.sequences[0].sampler, iter(range(100))
    choose = sampler.choose

    def fails_at_the_fourth(logits):
        if next(calls) != 3:
            return choose(logits)
        if fault == "grammar":
            raise GrammarFailed("too complex")
        return choose(logits * np.nan)

    sampler.choose = fails_at_the_fourth
    rig.finish()
    assert rig.batches[1][0].earlier > 3
    assert record.texts == ["10," * (60 if fault == "nan" else 3)]
    assert (record.failure is None) == (fault == "nan")
    assert rig.cache.used == rig.backend.used


def test_llamacpp_takes_drafts_from_every_sequence_at_once(tmp_path):
    path = write_tiny_gguf(tmp_path / "model.gguf", "plain")
    exact = {"cache_type": "f32", "flash_attention": False, "prefix_cache": False}
    options = ModelSettings(path, slots=3, cache_tokens=512, speculation=True, **exact)
    logits = []
    with contextlib.closing(LlamaModel(path, options, with_vocabulary=False)) as model:
        for speculation in (False, True):
            with contextlib.closing(LlamaBackend(model, options, 1)) as backend:
                backend.cost = Cost(100, 101)
                rig = Rig(backend, 512, slots=3, batch_tokens=64, speculation=speculation)
                records = [habitual(rig, (11 + n, *[10] * 20), 40) for n in range(3)]
                rig.finish()
                logits.append([record.logits for record in records])
    assert max(sum(piece.earlier for piece in batch) for batch in rig.batches) == 30
    np.testing.assert_allclose(*logits, atol=0.01)


LETTER = (
    "Fix the grammar mistakes in the following text:\n\nThank you for the parcel that you sent on "
    "Monday, but two of the six cups was broken when we opened the box. Could you please sends us "
    "two new cups before the end of the month?"
)
QUOTE = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The real model with and without speculation, set so that rounding changes no token."""
    window = write_tiny_gguf(tmp_path_factory.mktemp("tiny") / "model.gguf", "window")
    exact = (
        f'source = "{SMOL}"\nweights = "f16"\ncache_type = "f32"\nflash_attention = false\n'
        "slots = 2\ncache_tokens = 512\n"
    )
    config = (
        f"[models.plain]\n{exact}[models.speculating]\n{exact}speculation = true\n"
        f'[models.window]\nsource = "{window}"\nspeculation = true\ncache_tokens = 512\n'
        'engine = "llamacpp"\n'
    )
    with Server("plain", "speculating", "window", config=config) as server:
        yield server


def counts(server, model):
    text = server.ask("/metrics").body.decode()
    pattern = r'tokenrig_{}_tokens_total{{model="{}"}} (\d+)'
    return np.array(
        [int(re.search(pattern.format(n, model), text)[1]) for n in ("drafted", "accepted")]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "logprobs": True},
        {"temperature": 0.5, "seed": 1, "presence_penalty": 0.1},
        {"temperature": 0, "response_format": {"type": "json_object", "schema": QUOTE}},
    ],
    ids=["greedy", "seeded", "grammar"],
)
def test_the_real_model_streams_the_same_chunks(pair, options):
    def chunks(model):
        body = {"model": model, "messages": [{"role": "user", "content": LETTER}], "stream": True}
        answer = pair.ask("/v1/chat/completions", body | {"max_tokens": 44} | options)
        choices = [json.loads(event)["choices"][0] for event in answer.events[:-1]]
        scores = [(choice.pop("logprobs", None) or {}).get("content", []) for choice in choices]
        return choices, [entry["logprob"] for entries in scores for entry in entries]

    before = counts(pair, "speculating")
    (plain, expected), (speculating, logprobs) = chunks("plain"), chunks("speculating")
    drafted, accepted = counts(pair, "speculating") - before
    assert speculating == plain
    assert logprobs == pytest.approx(expected, abs=0.02)
    assert accepted > 0
    # The quotation that the grammar gets is exact.
    assert accepted < drafted or "response_format" in options
    assert not counts(pair, "plain").any()


def test_the_log_says_when_a_model_cannot_speculate(pair):
    assert re.findall(r"(\w+): no speculation", pair.log) == ["window"]
