"""Random workloads on a cramped cache: whatever the company, a request gets what it gets alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.inference.rig import fake_rig, words
from tests.support.fake_backend import KINDS

# Few enough paragraphs that prompts often begin alike, and part at any depth.
paragraphs = st.builds(words, st.sampled_from([1, 3, 9, 20, 45]), st.integers(0, 2))
arrivals = st.fixed_dictionaries(
    {
        "pause": st.sampled_from([0, 0, 1, 3, 20]),
        "continues": st.none() | st.integers(0, 9),
        "text": st.lists(paragraphs, min_size=1, max_size=4),
        "max_tokens": st.sampled_from([1, 2, 10, 40, None]),
        "n": st.sampled_from([1, 1, 2, 5]),
        "cancels": st.sampled_from([None] * 12 + [0, 1, 2]),
    }
)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    workload=st.lists(arrivals, min_size=2, max_size=8),
    slots=st.integers(1, 5),
    spare_seqs=st.sampled_from([0, 1, 8]),
    capacity=st.sampled_from([16, 70, 150, 300]),
    batch_tokens=st.sampled_from([1, 2, 7, 32, 512]),
    mixes=st.booleans(),
)
def test_company_changes_no_reply(kind, workload, slots, spare_seqs, capacity, batch_tokens, mixes):
    shape = {"slots": slots, "capacity": capacity, "batch_tokens": batch_tokens}
    rig = fake_rig(kind, max_seqs=slots + spare_seqs, mixes=mixes, **shape)
    asked, cancelled = [], set()

    def advance_the_oldest():
        """Whoever has run longest keeps its place, and moves once room has been made."""
        oldest = rig.scheduler.running[:1]
        before = [sequence.computed for sequence in oldest]
        for _ in range(2 * rig.backend.max_seqs + 1):
            rig.step()
            assert rig.cache.used == rig.backend.used
            assert len(rig.scheduler.running) <= slots
            assert not any(sequence in rig.scheduler.waiting for sequence in oldest)
            if not oldest or oldest[0].computed > before[0]:
                return
        raise AssertionError("The oldest sequence is stuck.")

    for arrival in workload:
        history = []
        if asked and arrival["continues"] is not None:
            history = rig.records[arrival["continues"] % len(asked)].tokens
        prompt = [*history, *(token for part in arrival["text"] for token in part)][: capacity - 1]
        asked.append((prompt, arrival["max_tokens"], {"n": arrival["n"], "seed": len(asked)}))
        rig.ask(prompt, arrival["max_tokens"], **asked[-1][2])
        for _ in range(arrival["pause"]):
            advance_the_oldest()
        if arrival["cancels"] is not None:
            cancelled.add(id := max(0, len(asked) - 1 - arrival["cancels"]))
            rig.scheduler.cancel(id)
    for _ in range(sum(len(record.sequences) for record in rig.records) * (capacity + 1)):
        if rig.scheduler.busy:
            advance_the_oldest()
    assert not rig.scheduler.busy

    for record, (prompt, max_tokens, options) in zip(rig.records, asked, strict=True):
        alone = fake_rig(capacity=capacity, slots=1, batch_tokens=512, reuse=False)
        expected = alone.answer(prompt, max_tokens, **options)
        assert record.failure is None
        if record.id in cancelled:
            assert all(map(str.startswith, expected.texts, record.texts))
        else:
            assert record.texts == expected.texts
            assert record.reply.usage.output_tokens == expected.reply.usage.output_tokens
            assert record.cached < len(prompt) == record.reply.usage.input_tokens
    assert rig.cache.make_room(capacity)
    assert rig.backend.used == 0
