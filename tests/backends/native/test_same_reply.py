"""Over the real scheduler, nothing but a request itself decides its tokens and its logits' bits."""

import functools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.native.models import SHAPES, all_logits, native, same_bits
from tests.inference.rig import Rig, words
from tests.support.smol import SMOL
from tokenrig.backends.backend import Slice

# Few enough paragraphs that prompts often begin alike, and part anywhere in a page or a span.
paragraphs = st.builds(words, st.sampled_from([1, 5, 31, 64, 130, 200]), st.integers(0, 1))
arrivals = st.fixed_dictionaries(
    {
        "pause": st.sampled_from([0, 0, 1, 3, 20]),
        "continues": st.none() | st.integers(0, 9),
        "text": st.lists(paragraphs, min_size=1, max_size=3),
        "max_tokens": st.sampled_from([1, 8, 60]),
        "n": st.sampled_from([1, 1, 3]),
        "temperature": st.sampled_from([0, 1]),
        "scored": st.sampled_from([False, False, False, True]),
        "threads": st.sampled_from([None, None, 1, 2, 7]),
    }
)


def observed(record):
    choices = [(choice.text, choice.logprobs) for choice in record.reply.choices]
    return choices, [np.array(rows).tobytes() for rows in record.logits]


@pytest.mark.parametrize("architecture", SHAPES)
def test_company_changes_no_bit_of_a_reply(tiny_models, architecture):
    model, happened = tiny_models[architecture], Counter()

    @functools.cache
    def alone(prompt, max_tokens, capacity, options):
        with native(model, cache_tokens=capacity, batch_tokens=1024) as backend:
            rig = Rig(backend, capacity, slots=1, batch_tokens=1024, reuse=False)
            return observed(rig.answer(prompt, max_tokens, **dict(options)))

    @settings(max_examples=30)
    @given(
        workload=st.lists(arrivals, min_size=2, max_size=6),
        slots=st.sampled_from([2, 3, 8]),
        capacity=st.sampled_from([100, 330, 1024]),
        batch_tokens=st.sampled_from([7, 33, 100, 512]),
        speculation=st.booleans(),
    )
    def check(workload, slots, capacity, batch_tokens, speculation):
        shape = {"slots": slots, "batch_tokens": batch_tokens}
        with native(model, threads=7, cache_tokens=capacity, **shape) as backend:
            backend.use_threads(2)
            rig, asked = Rig(backend, capacity, speculation=speculation, **shape), []
            for arrival in workload:
                prompt = [token for part in arrival["text"] for token in part]
                if asked and arrival["continues"] is not None:
                    prompt = rig.records[arrival["continues"] % len(asked)].tokens + prompt
                options = {key: arrival[key] for key in ("n", "temperature")}
                options |= {"seed": len(asked), "top_logprobs": 2, "echo": arrival["scored"]}
                asked.append((tuple(prompt[: capacity - 20]), arrival["max_tokens"], options))
                rig.ask(*asked[-1][:2], **options)
                if arrival["threads"]:
                    backend.use_threads(arrival["threads"])
                for _ in range(arrival["pause"]):
                    rig.step(rig.scheduler.busy)
            rig.finish()
        for record, (prompt, max_tokens, options) in zip(rig.records, asked, strict=True):
            assert record.failure is None
            assert observed(record) == alone(prompt, max_tokens, capacity, tuple(options.items()))
        activity = rig.scheduler.activity
        happened["preemption"] += len(rig.preempted)
        happened["prefix reuse"] += sum(record.cached for record in rig.records)
        happened["accepted draft"] += activity.accepted
        happened["rejected draft"] += activity.drafted - activity.accepted

    check()
    assert all(happened.values()), happened


def test_the_real_model_gives_the_same_bits_whole_and_token_by_token_in_company(smol):
    tokens = np.random.default_rng(0).integers(40000, size=160).tolist()
    with native(SMOL, threads=2) as backend:
        whole = all_logits(backend, tokens)
        backend.copy(0, 1, 135)
        backend.use_threads(1)
        for place in range(135, 160):
            other = Slice(2, 3 * (place - 135), tokens[:3], place % 2 == 0)
            rows = backend.forward([other, Slice(1, place, [tokens[place]], True)])
            assert same_bits(rows[-1], whole[place])


@pytest.mark.parametrize("architecture", SHAPES)
def test_64_threads_share_out_one_tokens_attention(tiny_models, architecture):
    tokens = words(700, 0)
    with native(tiny_models[architecture], threads=64) as backend:
        backend.use_threads(1)
        whole = all_logits(backend, tokens)
        backend.copy(0, 1, 690)
        backend.use_threads(64)
        for place in range(690, 700):
            assert same_bits(
                backend.forward([Slice(1, place, [tokens[place]], True)])[0], whole[place]
            )
