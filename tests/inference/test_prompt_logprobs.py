"""A prompt's scores are the model's, whatever is cached, shared or preempted on the way."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inference.rig import fake_rig, words
from tests.support.fake_backend import KINDS, true_logits
from tokenrig.backends.backend import MAX_PROMPT_LOGITS
from tokenrig.core.errors import InvalidInput


def check(record, prompt, top):
    for choice in record.reply.choices:
        first, *rest = choice.logprobs[: len(prompt)]
        assert math.isnan(first.chosen.logprob)
        assert len(rest) == len(prompt) - 1
        for place, entry in enumerate(rest, 1):
            logits = true_logits(prompt[:place])
            truth = logits - np.log(np.exp(logits).sum())
            assert entry.chosen.logprob == pytest.approx(truth[prompt[place]], abs=1e-5)
            likeliest = sorted(truth, reverse=True)[:top]
            assert [other.logprob for other in entry.top] == pytest.approx(likeliest, abs=1e-5)
        for entry in choice.logprobs:
            assert choice.text.startswith(entry.chosen.token, entry.offset)


ASKS = st.tuples(
    st.integers(0, 40),
    st.integers(1, 12),
    st.sampled_from([None, 0, 2]),
    st.fixed_dictionaries({"n": st.integers(1, 2), "prompt_only": st.booleans()}),
    st.integers(0, 3),
)


@settings(max_examples=60)
@given(
    st.sampled_from(KINDS), st.booleans(), st.sampled_from([64, 512]), st.lists(ASKS, max_size=6)
)
def test_scores_are_right_in_any_company(kind, reuse, capacity, asks):
    rig = fake_rig(kind, reuse=reuse, capacity=capacity, batch_tokens=16, speculation=True)
    scored = []
    for shared, own, top, options, steps in asks:
        prompt = words(40, 1)[:shared] + words(own, 2 + own % 2)
        record = rig.ask(prompt, 6, echo=top is not None, top_logprobs=top, **options)
        scored += [] if top is None else [(record, prompt, top)]
        rig.step(steps)
    rig.finish()
    for record, prompt, top in scored:
        assert record.done
        check(record, prompt, top)


def test_a_cached_prefix_is_computed_again_only_if_its_scores_are_unknown():
    rig, context = fake_rig(), words(50, 1)
    rig.answer(context)
    prompts = [context + words(3, seed) for seed in (2, 3, 4)]
    records = [rig.ask(prompt, echo=True, top_logprobs=1) for prompt in prompts]
    rig.finish()
    more = rig.answer(prompts[0], echo=True, top_logprobs=2)
    assert [record.cached for record in (*records, more)] == [0, 49, 49, 0]
    check(records[2], prompts[2], 1)


def test_a_pass_holds_few_rows_of_logits_and_a_prompt_may_fill_the_context():
    rig, options = fake_rig(batch_tokens=512, capacity=600), {"echo": True, "top_logprobs": 0}
    records = [rig.ask(words(n, n), prompt_only=True, **options) for n in (290, 291, 600)]
    rig.finish()
    assert max(sum(piece.rows for piece in batch) for batch in rig.batches) == MAX_PROMPT_LOGITS
    (choice,) = records[-1].reply.choices
    assert (len(choice.logprobs), choice.finish.reason) == (600, "length")
    assert records[-1].reply.usage.output_tokens == 0
    with pytest.raises(InvalidInput, match="context length is 600"):
        rig.ask(words(601, 1), prompt_only=True, **options)


def test_after_an_echo_the_end_token_has_its_entry():
    """lm-evaluation-harness leaves the last entry out of its sum, unseen."""
    options = {"echo": True, "top_logprobs": 1, "ignore_eos": False, "logit_bias": {2: 100}}
    record = fake_rig().answer([10, 11], 1, **options)
    (choice,) = record.reply.choices
    assert [entry.chosen.token for entry in choice.logprobs] == ["10,", "11,", "2,"]
    assert (choice.text, choice.finish.reason) == ("10,11,", "stop")
