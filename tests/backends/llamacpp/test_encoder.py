import contextlib

import gguf
import numpy as np
import pytest

from tests.support.tiny_gguf import BERT_CONTEXT, KINDS, write_tiny_encoder, write_tiny_gguf
from tokenrig.backends.llamacpp.backend import LlamaModel, LlamaVocabulary
from tokenrig.backends.llamacpp.encoder import LlamaEncoder, is_for_embedding
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput

_CHANCE = np.random.default_rng(0)
INPUTS = [_CHANCE.integers(10, 190, length).tolist() for length in (40, 1, 23, 2, 7)]
POISON = 5


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def load(closing):
    return lambda path: closing(LlamaModel(path, ModelSettings(path), with_vocabulary=True))


@pytest.fixture
def start(closing, load):
    def start(path, budget=None, **options):
        model, settings = load(path), ModelSettings(path, **options)
        return closing(
            LlamaEncoder(model, LlamaVocabulary(model), settings, 1, budget or MemoryBudget())
        )

    return start


def cosines(first, second):
    first, second = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (first, second))
    return (first * second).sum(axis=1)


def alone(encoder, inputs):
    return np.vstack([encoder.embed([tokens]) for tokens in inputs])


def test_the_task_is_read_from_the_metadata(tmp_path, load):
    assert is_for_embedding(load(write_tiny_encoder(tmp_path / "a", pooling=None)))
    assert not is_for_embedding(load(write_tiny_gguf(tmp_path / "b", "plain")))
    for pooling, embeds in ((0, False), (3, True)):
        path = write_tiny_gguf(tmp_path / str(pooling), "plain", settings={"pooling_type": pooling})
        assert is_for_embedding(load(path)) == embeds


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
@pytest.mark.parametrize("kind", ["bert", "both ways", *KINDS])
def test_a_vector_does_not_depend_on_its_batch_or_its_slices(tmp_path, start, kind, pooling):
    if kind == "bert":
        path = write_tiny_encoder(tmp_path / "m")
    elif kind == "both ways":
        path = write_tiny_gguf(tmp_path / "m", "plain", settings={"attention.causal": False})
    else:
        path = write_tiny_gguf(tmp_path / "m", kind)
    options = {"pooling": pooling, "context": 128, "slots": 5}
    whole, sliced = start(path, **options), start(path, batch_tokens=8, **options)
    wanted = alone(whole, INPUTS)
    assert cosines(whole.embed(INPUTS), wanted).min() > 0.9999
    assert cosines(alone(sliced, INPUTS), wanted).min() > 0.9999
    assert cosines(wanted[1:], wanted[:-1]).max() < 0.99


def test_a_decoders_poolings_agree_with_each_other(tmp_path, start):
    path = write_tiny_gguf(tmp_path / "m", "plain")
    tokens, last = INPUTS[-1], start(path)
    assert last.pooling == "last"
    each = alone(last, [tokens[:end] for end in range(1, len(tokens) + 1)])
    mean, first = (start(path, pooling=name).embed([tokens]) for name in ("mean", "cls"))
    assert cosines(mean, each.mean(axis=0, keepdims=True)) > 0.9999
    assert cosines(first, each[:1]) > 0.9999
    assert cosines(first, mean) < 0.99


def test_the_pooling_setting_replaces_the_files(tmp_path, start):
    by_mean = write_tiny_encoder(tmp_path / "a")
    by_first = start(write_tiny_encoder(tmp_path / "b", pooling=gguf.PoolingType.CLS)).embed(INPUTS)
    assert cosines(start(by_mean, pooling="cls").embed(INPUTS), by_first).min() > 0.9999
    assert cosines(start(by_mean).embed(INPUTS), by_first)[0] < 0.99


@pytest.mark.parametrize("kind", ["bert", "plain"])
def test_the_fullest_passes_run(tmp_path, start, kind):
    path = (
        write_tiny_encoder(tmp_path / "m")
        if kind == "bert"
        else write_tiny_gguf(tmp_path / "m", kind)
    )
    encoder = start(path, slots=256, batch_tokens=300, context=BERT_CONTEXT)
    highest = encoder.vocabulary_size - 1
    for inputs in ([[0]] * 256, [[highest] * BERT_CONTEXT] * 2 + [[0] * 44]):
        assert np.isfinite(encoder.embed(inputs)).all()


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_nan_is_not_left_behind_in_the_cache(tmp_path, start, kind):
    encoder = start(write_tiny_gguf(tmp_path / "m", kind, poison=POISON))
    assert np.isnan(encoder.embed([[POISON] * 50])).all()
    assert np.isfinite(encoder.embed([[10, 11]])).all()


def test_texts_are_read_with_the_tokens_around_them(tmp_path, start):
    encoder = start(write_tiny_encoder(tmp_path / "m"))
    (tokens,) = encoder.read(["ab c"])
    assert tokens == [2, *encoder.read_bare("ab c"), 3]
    assert encoder.write(tokens[1:-1]) == "ab c"
    assert encoder.read(["\0 \U0010ffff\u0301", "\u200b"])[1] == [2, 3]


def test_memory_is_claimed_for_the_longest_input(tmp_path, start):
    claims, path = [], write_tiny_gguf(tmp_path / "m", "plain")
    budget = MemoryBudget(ask=lambda size, on_gpu: claims.append(size))
    for context in (1024, 2048):
        start(path, budget, context=context)
    assert claims[1] - claims[0] == 1024 * 2 * 2 * 32 * 2


@pytest.mark.parametrize(
    ("pooling", "options", "words"),
    [
        (gguf.PoolingType.RANK, {"pooling": "mean"}, "reranker"),
        (None, {}, "set pooling"),
        (gguf.PoolingType.MEAN, {"context": BERT_CONTEXT + 1}, "Lower --context"),
    ],
)
def test_what_can_give_no_true_vectors_is_refused(tmp_path, start, pooling, options, words):
    with pytest.raises(InvalidInput, match=words):
        start(write_tiny_encoder(tmp_path / "m", pooling=pooling), **options)
