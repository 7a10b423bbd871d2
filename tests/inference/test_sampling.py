import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenrig.backends.backend import MASS_BLOCK, SummarizedLogits, Summary
from tokenrig.core.errors import TokenrigError
from tokenrig.core.requests import Sampling
from tokenrig.inference.sampling import Sampler, largest, logprobs

# Large enough for the paths that avoid a full sort, and no multiple of their block sizes.
SIZE = 3001
DRAWS = 1000
FILTERS = [
    {},
    {"temperature": 0.3},
    {"temperature": 2},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 1000},
    {"top_k": 2**31 - 1},
    {"top_p": 0},
    {"top_p": 0.5},
    {"top_p": 0.995},
    {"min_p": 0.05},
    {"min_p": 1},
    {"top_k": 10, "top_p": 0.7},
    {"top_k": 100, "min_p": 0.2},
    {"top_p": 0.9, "min_p": 0.1, "temperature": 1.5},
    {"top_k": 40, "top_p": 0.95, "temperature": 0.8},
]


class Dice:
    """Rolls what the test says."""

    def __init__(self, rolls):
        self.random = iter(rolls).__next__


def some_logits(size=SIZE, spread=3):
    return np.random.default_rng(1).normal(0, spread, size).astype(np.float32)


def sampler(*, bias=None, prompt=(), chance=None, **options):
    return Sampler(Sampling(**options), bias or {}, prompt, chance or random.Random(0))


def naive_summary(logits, request):
    exact = np.asarray(logits, float) - logits.max()
    masses = None
    if request.temperature:
        starts = range(0, len(logits), MASS_BLOCK)
        masses = np.add.reduceat(np.exp(exact / request.temperature), starts).astype(np.float32)
    ranked = np.argsort(-exact, kind="stable")[: request.ranked].tolist()
    normalizer = np.exp(exact).sum() if request.normalizer else None
    return Summary(ranked, float(logits.max()), masses, normalizer)


def as_given(logits, one, summarized):
    """As a backend hands a row to this sampler."""
    if summarized:
        summary = naive_summary(logits, one.summary_request(None))
        logits = logits.view(SummarizedLogits)
        logits.summary = summary
    return logits


def greedy_run(logits, length, **options):
    one = sampler(temperature=0, **options)
    return [one.choose(logits) for _ in range(length)]


def naive_probabilities(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    ranked = sorted(enumerate(logits.tolist()), key=lambda pair: -pair[1])[: top_k or None]
    weights = {token: math.exp((logit - ranked[0][1]) / temperature) for token, logit in ranked}
    kept, covered, total = np.zeros(len(logits)), 0, sum(weights.values())
    for token, weight in weights.items():
        if weight < min_p or (covered and covered >= top_p * total):
            break
        kept[token] = weight
        covered += weight
    return kept / covered


def naive_greedy_run(logits, length, prompt=(), bias=None, **penalties):
    reply = []
    for _ in range(length):
        scores = []
        for token, score in enumerate(logits.tolist()):
            score += (bias or {}).get(token, 0)
            if token in prompt or token in reply:
                score *= penalties.get("repetition_penalty", 1) ** (-1 if score > 0 else 1)
            score -= penalties.get("frequency_penalty", 0) * reply.count(token)
            scores.append(score - penalties.get("presence_penalty", 0) * (token in reply))
        reply.append(scores.index(max(scores)))
    return reply


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("size", [50, SIZE])
@pytest.mark.parametrize("summarized", [False, True])
def test_tokens_are_drawn_as_often_as_a_naive_sampler_would(options, size, summarized):
    logits, chance = some_logits(size), random.Random(0)
    expected = naive_probabilities(logits, **options)
    one = sampler(**options, chance=chance)
    logits = as_given(logits, one, summarized)
    drawn = np.bincount([one.choose(logits) for _ in range(DRAWS)], minlength=size)
    assert not drawn[expected == 0].any()
    mean = DRAWS * expected
    assert np.all(np.abs(drawn - mean) <= 4 * np.sqrt(mean * (1 - expected)) + 3)


@pytest.mark.parametrize("options", [o for o in FILTERS if "top_p" in o or "top_k" in o], ids=str)
@pytest.mark.parametrize("spread", [0.1, 3])
@pytest.mark.parametrize("summarized", [False, True])
def test_the_cut_falls_on_exactly_the_right_token(options, spread, summarized):
    logits = some_logits(spread=spread)
    expected = naive_probabilities(logits, **options)
    kept = expected.nonzero()[0]
    last = kept[-1] if options.get("top_k", 0) > SIZE else kept[expected[kept].argmin()]
    one = sampler(**options, chance=Dice([1 - 2**-53] * 2))
    assert one.choose(as_given(logits, one, summarized)) == last


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_the_naive_filters_agree_with_transformers(options):
    import torch
    import transformers

    warpers = {
        "temperature": lambda value: transformers.TemperatureLogitsWarper(float(value)),
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.from_numpy(some_logits()).double()[None]
    for name in filter(options.__contains__, warpers):
        scores = warpers[name](options[name])(None, scores)
    expected = naive_probabilities(some_logits(), **options)
    np.testing.assert_allclose(scores.softmax(-1)[0], expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("shift", [0, -20], ids=["positive", "negative"])
@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 0.7},
        {"frequency_penalty": -0.7, "presence_penalty": 2},
        {"presence_penalty": 1.5},
        {"repetition_penalty": 1.9},
        {"bias": {7: 100, 8: -100}},
        {"bias": {3: 9, 9: 12}, "repetition_penalty": 1.5, "frequency_penalty": 0.3},
    ],
    ids=str,
)
def test_penalties_and_bias_follow_their_definitions(options, shift):
    logits = some_logits(60) + shift
    prompt = [3, int(logits.argsort()[-2])]
    chosen = greedy_run(logits, 25, prompt=prompt, **options)
    assert chosen == naive_greedy_run(logits, 25, prompt, **options)
    assert chosen != greedy_run(logits, 25)


def test_bias_and_repetition_penalty_combine_as_in_transformers():
    import torch
    import transformers

    logits, tokens, bias = some_logits(60), [3, 4], {3: 9.0, 9: 12.0}
    chosen = greedy_run(logits, 12, prompt=tokens, bias=bias, repetition_penalty=1.3)
    for _ in chosen:
        ids, scores = torch.tensor([tokens]), torch.from_numpy(logits)[None]
        scores = transformers.SequenceBiasLogitsProcessor({(t,): bias[t] for t in bias})(
            ids, scores
        )
        tokens.append(int(transformers.RepetitionPenaltyLogitsProcessor(1.3)(ids, scores).argmax()))
    assert chosen == tokens[2:]


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("roll", [0, 1 - 2**-53])
def test_an_impossible_token_is_never_drawn(options, roll):
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[[700, 1500]] = [1, 2]
    assert sampler(**options, chance=Dice([roll] * 2)).choose(logits) in (700, 1500)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-5])
def test_a_temperature_near_zero_is_greedy(temperature):
    logits = some_logits()
    assert sampler(temperature=temperature).choose(logits) == logits.argmax()


def test_a_seed_fixes_the_draws_and_another_changes_them():
    def run(seed):
        one = sampler(chance=random.Random(seed))
        return [one.choose(some_logits()) for _ in range(20)]

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5, "bias": {1: 5}, "min_p": 0.1}])
def test_choosing_leaves_the_logits_for_logprobs_to_read(options):
    logits = some_logits()
    sampler(**options).choose(logits)
    assert np.array_equal(logits, some_logits())


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 5, "bias": {1: 5}}])
def test_one_invalid_logit_is_an_error_not_a_token(value, options):
    logits = some_logits()
    logits[2000] = value
    with pytest.raises(TokenrigError, match="NaN or infinite"):
        sampler(**options).choose(logits)


@settings(deadline=None, derandomize=True)
@given(
    size=st.sampled_from([1, 30, 2047, 2048, 9001]),
    count=st.integers(1, 700),
    distinct=st.sampled_from([1, 5, 10**6]),
    ascending=st.booleans(),
)
def test_the_largest_values_are_those_of_a_full_sort(size, count, distinct, ascending):
    values = np.random.default_rng(count).integers(0, distinct, size).astype(np.float32)
    if ascending:
        values.sort()
    assert largest(values, count).tolist() == (-values).argsort(kind="stable")[:count].tolist()


@pytest.mark.parametrize("shift", [0, 1000])
def test_logprobs_are_the_log_softmax(shift):
    logits = some_logits() + shift
    exact = logits.astype(np.float64) - np.logaddexp.reduce(logits.astype(np.float64))
    tokens = [5, *(-logits).argsort()[:3]]
    assert logprobs(logits, 5, 3) == [(t, pytest.approx(exact[t], abs=1e-4)) for t in tokens]


def test_logprobs_are_finite():
    logits = np.array([-np.inf, 0, -1e30], np.float32)
    assert logprobs(logits, 0, 20) == [(0, -9999), (1, 0), (2, -9999), (0, -9999)]
