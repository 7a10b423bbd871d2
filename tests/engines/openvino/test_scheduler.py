"""The real pipeline, on a tiny model."""

import math
import random
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.tiny_transformers import save_model, transformers_logits
from tokenrig.config.settings import ModelSettings
from tokenrig.core.events import Finish, Logprobs, Usage
from tokenrig.core.requests import Generation, Sampling, TokenIds
from tokenrig.engines.openvino.pipeline import NanSign, Pipeline
from tokenrig.engines.openvino.scheduler import PipelineScheduler
from tokenrig.inference.messages import Failed
from tokenrig.inference.sampling import Sampler, logprobs
from tokenrig.inference.sequence import create_sequences
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.openvino.prepare import prepare_graph
from tokenrig.models.openvino.shape import read_shape
from tokenrig.models.tokenizer import PromptTokenizer

PROMPT = (5, 9, 40, 7)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


class Rig:
    def __init__(self, folder, cache_tokens=256, graph=None, **settings):
        graph = graph or Path(prepare_graph(str(folder), "f32", lambda _: None).graph)
        settings = ModelSettings("tiny", weights="f32", cache_type="f32", **settings)
        self.tokenizer = PromptTokenizer(
            HuggingFaceVocabulary(folder), None, read_shape(graph).vocabulary
        )
        self.pipeline = Pipeline(graph, settings, 1, cache_tokens)
        self.scheduler = PipelineScheduler(self.pipeline, settings, self._receive)
        self.events, self.failures, self.requests = defaultdict(list), [], 0

    def _receive(self, report):
        if isinstance(report, Failed):
            self.failures.append(report.id)
        else:
            for id, events in report.events:
                self.events[id] += events

    def submit(self, prompt=PROMPT, n=1, seed=None, scored=True, **sampling):
        self.requests += 1
        options = Sampling(**{"temperature": 0} | sampling)
        prompts = (TokenIds(tuple(prompt)),)
        top = 0 if scored else None
        request = Generation(prompts, options, n, seed=seed, ignore_eos=True, top_logprobs=top)
        sequences = create_sequences(self.requests, request, self.tokenizer, 256)
        self.scheduler.add(sequences)
        return sequences

    def finish(self):
        for _ in range(5000):
            if not self.scheduler.busy:
                return
            self.scheduler.step()
        pytest.fail("The pipeline never came to rest.")


def assert_greedy(folder, tokens, prompt, **penalties):
    sampler = Sampler(Sampling(temperature=0, **penalties), {}, prompt, random.Random())
    rows = transformers_logits(folder, tokens)[len(prompt) - 1 : -1]
    assert tokens[len(prompt) :] == [sampler.choose(row) for row in rows]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_full_cache_cuts_and_drops_nobody(folder, prefix_cache):
    rig = Rig(folder, prefix_cache=prefix_cache, batch_tokens=48)
    chance = random.Random(1)
    prompts = [[chance.randrange(3, 200) for _ in range(n)] for n in (5, 20, 9, 200, 70, 255, 3)]
    sequences = [rig.submit(prompt)[0] for prompt in prompts]
    rig.finish()
    assert not rig.failures
    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert len(sequence.tokens) == 256
        assert_greedy(folder, sequence.tokens, prompt)


def test_choices_that_share_a_prompt_wait_for_it_and_are_all_right(folder):
    rig = Rig(folder, cache_tokens=1024)
    prompt = list(range(10, 110))
    choices = rig.submit(prompt, n=4, max_tokens=8, temperature=1, seed=1)
    rig.scheduler.step()
    assert rig.scheduler.activity[:2] == (1, 3)
    rig.scheduler.step()
    assert rig.scheduler.activity.running == 4
    # Three blocks are shared, and each has at most one of its own.
    assert rig.scheduler.activity.cached_tokens <= 7 * 32
    # These part from the first choice inside a block that it is still filling.
    choices += [rig.submit(prompt + end, max_tokens=8)[0] for end in ([], [4], [4, 5])]
    rig.finish()
    scores = [e for id in (1, 2, 3, 4) for e in rig.events[id] if isinstance(e, Logprobs)]
    expected = []
    for tokens in (choice.tokens for choice in choices):
        rows = zip(transformers_logits(folder, tokens)[-9:-1], tokens[-8:], strict=True)
        expected += [logprobs(row, token, 0)[0][1] for row, token in rows]
    assert sorted(e.chosen.logprob for e in scores) == pytest.approx(sorted(expected), abs=1e-3)
    usage = rig.events[1][-1]
    assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == (100, 32, None)


def test_cancelling_frees_the_slot_and_the_cache(folder):
    rig = Rig(folder, slots=1)
    (first,) = rig.submit(range(10, 210))
    rig.submit(range(20, 220), max_tokens=3)
    rig.scheduler.step()
    assert rig.scheduler.activity[:2] == (1, 1)
    rig.scheduler.cancel(1)
    rig.finish()
    assert first.output.count == 1
    assert [type(event) for event in rig.events[2][-2:]] == [Finish, Usage]


def test_a_request_that_the_pipeline_refuses_fails_alone(folder):
    rig = Rig(folder)
    rig.submit(max_tokens=3)
    rig.submit(frequency_penalty=9)
    rig.submit(max_tokens=3)
    rig.finish()
    assert (rig.failures, sorted(rig.events)) == ([2], [1, 3])


def test_penalties_mean_what_they_do_at_openai_where_logits_are_negative(tmp_path):
    from safetensors.numpy import load_file, save_file

    weights = load_file(save_model(tmp_path) / "model.safetensors")
    weights["model.embed_tokens.weight"][:, 0] = 5
    weights["model.norm.weight"][0] = 1
    weights["lm_head.weight"][:, 0] = -5
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert transformers_logits(tmp_path, list(PROMPT)).max() < 0
    rig, penalties = Rig(tmp_path), {"frequency_penalty": 0.3, "presence_penalty": 0.5}
    (sequence,) = rig.submit(max_tokens=40, **penalties)
    rig.finish()
    assert_greedy(tmp_path, sequence.tokens, PROMPT, **penalties)


def test_a_seed_gives_the_same_reply_in_any_company(folder):
    rig, options = Rig(folder), {"temperature": 1, "max_tokens": 12}
    alone = rig.submit(seed=7, n=2, **options)
    rig.finish()
    others = rig.submit(n=2, **options)
    again = rig.submit(seed=7, n=2, **options)
    rig.finish()
    assert [s.tokens for s in alone] == [s.tokens for s in again]
    assert len({tuple(s.tokens) for s in alone + others}) == 4


def test_tokens_are_drawn_with_the_odds_of_our_own_sampler(folder):
    rig, logits = Rig(folder, 4096), transformers_logits(folder, list(PROMPT))[-1]
    for options in (
        {"temperature": 0.3},
        {"temperature": 0.7, "top_k": 8, "top_p": 0.6},
        {"temperature": 0.5, "top_p": 0.5, "min_p": 0.2},
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "min_p": 1},
    ):
        sequences = rig.submit(n=600, seed=1, max_tokens=1, **options)
        rig.finish()
        drawn = Counter(sequence.tokens[-1] for sequence in sequences)
        sampler = Sampler(Sampling(**options), {}, PROMPT, random.Random(1))
        expected = Counter(sampler.choose(logits) for _ in range(6000))
        for token in drawn | expected:
            mean = expected[token] / 10
            assert abs(drawn[token] - mean) <= 4 * math.sqrt(mean) + 2, options


@pytest.fixture(scope="module")
def poisoned(folder, tmp_path_factory):
    """A rig whose token 11 has an embedding of NaN. The converter would refuse that."""
    made = prepare_graph(str(folder), "f32", lambda _: None).graph
    graph = shutil.copytree(made, tmp_path_factory.mktemp("poisoned") / "graph")
    row = load_file(folder / "model.safetensors")["model.embed_tokens.weight"][11]
    (weights,) = graph.glob("*.bin")
    nan = np.full_like(row, np.nan).tobytes()
    weights.write_bytes(weights.read_bytes().replace(row.tobytes(), nan))
    return Rig(folder, graph=graph)


@pytest.mark.parametrize("scored", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 4])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0, "presence_penalty": 1},
        {},
        {"top_k": 1},
        {"top_k": 2},
        {"top_k": 1000, "min_p": 0.1},
        {"top_k": 3, "min_p": 0.1},
        {"top_p": 0.8, "min_p": 0.1},
        {"top_p": 0.9},
        {"top_k": 20, "top_p": 0.8},
        {"min_p": 0.1},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_nan_fails_its_own_request_and_no_other(poisoned, sampling, max_tokens, scored):
    options = {"temperature": 0.7, "max_tokens": max_tokens, "scored": scored, "seed": 1} | sampling
    poisoned.failures.clear()
    poisoned.submit((5, 11, 9), **options)
    poisoned.submit((5, 9, 8), **options)
    poisoned.finish()
    assert poisoned.failures == [poisoned.requests - 1]
    assert poisoned.events[poisoned.requests][-1].output_tokens == max_tokens


def test_a_sound_token_that_looks_like_nans_is_kept(folder, monkeypatch):
    rig = Rig(folder)
    expected = rig.submit(max_tokens=7)
    rig.finish()
    monkeypatch.setattr(NanSign, "matches", lambda sign, *_: not sign.conclusive)
    doubted = rig.submit(max_tokens=7, temperature=1, min_p=0.999)
    rig.finish()
    assert (doubted[0].tokens, rig.failures) == (expected[0].tokens, [])
