import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenrig.backends.engine_info import Activity
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.core.requests import Conversation, Embedding, RawText, TokenIds
from tokenrig.inference.messages import Progress
from tokenrig.inference.pooling import EmbeddingBatcher

START, END, POISON, FAULT = 1, 2, 3, 4


class FakeEncoder:
    """A vector is its input's length, sum and last token."""

    vocabulary_size, context, width = 200, 100, 3

    def __init__(self, pads, normalized):
        self.pads, self.normalized = pads, normalized
        self.passes, self.texts_read, self.broken = [], 0, False

    def read(self, texts):
        self.texts_read += len(texts)
        return [[START, *text.encode(), END] for text in texts]

    def embed(self, inputs):
        self.passes.append([len(tokens) for tokens in inputs])
        if self.broken or any(FAULT in tokens for tokens in inputs):
            raise RuntimeError("out of memory")
        rows = np.array([[len(tokens), sum(tokens), tokens[-1]] for tokens in inputs], np.float32)
        return rows * np.nan if any(POISON in tokens for tokens in inputs) else rows


class Rig:
    def __init__(self, *, pads=True, normalized=False, **settings):
        self.encoder, self.activities, self.ends = FakeEncoder(pads, normalized), [], {}
        self.batcher = EmbeddingBatcher(self.encoder, ModelSettings("m", **settings), self._receive)

    def _receive(self, report):
        if isinstance(report, Progress):
            self.activities.append(report.activity)
        else:
            assert report.id not in self.ends
            self.ends[report.id] = report

    def add(self, id, inputs, dimensions=None):
        items = (RawText(i) if isinstance(i, str) else TokenIds(tuple(i)) for i in inputs)
        self.batcher.add(id, Embedding(tuple(items), dimensions))

    def finish(self):
        while self.batcher.busy:
            self.batcher.step()

    def rows(self, id):
        return [np.frombuffer(row, "<f4").tolist() for row in self.ends[id].vectors.rows]

    def ask(self, inputs, dimensions=None):
        self.add(0, inputs, dimensions)
        self.finish()
        return self.ends[0]


@given(
    st.lists(st.lists(st.integers(1, 100), min_size=1, max_size=80), min_size=1, max_size=5),
    st.booleans(),
    st.integers(1, 8),
    st.integers(1, 300),
)
def test_every_input_gets_its_own_vector_within_the_limits(requests, pads, slots, batch_tokens):
    rig = Rig(pads=pads, slots=slots, batch_tokens=batch_tokens)
    for id, lengths in enumerate(requests):
        rig.add(id, [[10 + id] * (length - 1) + [10 + i] for i, length in enumerate(lengths)])
        rig.batcher.step()
    rig.finish()
    for id, lengths in enumerate(requests):
        wanted = [[n, (10 + id) * (n - 1) + 10 + i, 10 + i] for i, n in enumerate(lengths)]
        assert rig.rows(id) == wanted
        assert rig.ends[id].vectors.input_tokens == sum(lengths)
    for lengths in rig.encoder.passes:
        cost = len(lengths) * max(lengths) if pads else sum(lengths)
        assert len(lengths) == 1 or (len(lengths) <= slots and cost <= batch_tokens)
    assert len(rig.activities) > len(rig.encoder.passes)
    assert rig.activities[-1] == Activity()


def test_requests_that_arrive_together_share_a_pass():
    rig = Rig(slots=8)
    for id in range(10):
        rig.add(id, ["abc"])
    rig.finish()
    assert rig.encoder.passes == [[5] * 8, [5] * 2]
    assert rig.activities == [Activity(8, 2), Activity(0, 2), Activity(2, 0), Activity()]


@pytest.mark.parametrize(
    ("pads", "passes"), [(True, [[90] * 2, [3] * 2]), (False, [[90, 90, 3, 3]])]
)
def test_long_and_short_inputs_are_kept_apart_where_padding_costs(pads, passes):
    rig = Rig(pads=pads)
    rig.ask([[9] * length for length in (90, 3, 90, 3)])
    assert rig.encoder.passes == passes


@pytest.mark.parametrize("head_start", [0, 40])
def test_a_small_request_is_not_held_up_by_a_huge_one(head_start):
    rig = Rig()
    rig.add(1, ["x" * 90] * 2048)
    for _ in range(head_start):
        rig.batcher.step()
    rig.add(2, ["a"])
    rig.batcher.step()
    rig.batcher.step()
    assert list(rig.ends) == [2]
    assert head_start or rig.encoder.texts_read < 200


def test_short_texts_are_not_padded_to_a_huge_one_as_they_are_read():
    rig = Rig(truncate=True)
    rig.add(0, ["a"] * 63 + ["x" * 12_000])
    before = rig.encoder.texts_read
    rig.batcher.step()
    assert rig.encoder.texts_read - before == 63
    rig.finish()
    assert [row[0] for row in rig.rows(0)] == [3] * 63 + [100]


def test_a_huge_request_is_not_starved_by_small_ones():
    rig = Rig(slots=1)
    rig.add(0, ["abc"] * 10)
    for id in range(1, 100):
        rig.add(id, ["a"])
        rig.batcher.step()
        rig.batcher.step()
    assert len(rig.rows(0)) == 10


def test_a_cancelled_request_takes_no_more_passes():
    rig = Rig(slots=1)
    rig.add(1, ["a"] * 10)
    rig.batcher.step()
    rig.batcher.cancel(1)
    rig.finish()
    assert (len(rig.encoder.passes), rig.ends, rig.activities[-1]) == (1, {}, Activity())


@pytest.mark.parametrize(("normalized", "row"), [(False, [3, 4]), (True, [0.6, 0.8])])
def test_dimensions_cuts_and_keeps_a_unit_length(normalized, row):
    rig = Rig(normalized=normalized)
    rig.ask([[1, 1, 2]], dimensions=2)
    assert rig.rows(0) == [pytest.approx(row)]


@pytest.mark.parametrize(
    ("last", "dimensions", "words", "code"),
    [
        ("a", 4, "at most 3", None),
        ([5, 200], None, "Input 70 holds the token id 200", None),
        ("a" * 99, None, "100 tokens, and input 70 has 101 tokens", "context_length_exceeded"),
        ([5] * 101, None, "input 70 has 101 tokens", "context_length_exceeded"),
        ("a" * 20_000, None, "input 70 has 20000 characters", "context_length_exceeded"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_input_is_named_before_any_is_computed(last, dimensions, words, code):
    rig = Rig()
    failure = rig.ask(["a" * 98] * 70 + [last], dimensions).failure
    assert (failure.status, failure.code, rig.encoder.passes) == (400, code, [])
    assert words in failure.message


def test_truncating_keeps_the_end_token_of_an_input_that_has_one():
    rig = Rig(truncate=True)
    answer = rig.ask(["a" * 20_000, [5] * 150 + [END], [5] * 150 + [6]])
    assert rig.rows(0) == [[100, START + 98 * 97 + END, END], [100, 497, END], [100, 500, 5]]
    assert answer.vectors.input_tokens == 300


@pytest.mark.parametrize(("token", "words"), [(POISON, "not finite"), (FAULT, "out of memory")])
def test_an_input_that_the_model_fails_on_costs_only_its_own_request(token, words):
    rig = Rig()
    rig.add(1, [[5], [token], [5]])
    rig.add(2, [[6]])
    rig.finish()
    assert rig.ends[1].failure.status == 500
    assert "input 1" in rig.ends[1].failure.message
    assert words in rig.ends[1].failure.message
    assert rig.rows(2) == [[1, 6, 6]]


def test_a_model_that_fails_on_everything_ends_the_worker():
    rig = Rig()
    rig.encoder.broken = True
    with pytest.raises(Unavailable, match="out of memory"):
        rig.ask(["a"])


def test_a_conversation_is_not_tokenized():
    with pytest.raises(InvalidInput, match="no conversations"):
        Rig().batcher.reader.tokenize(Conversation(()), add_start=True)
