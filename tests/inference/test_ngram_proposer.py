"""What is drafted, and how many of the drafts a pass is given."""

from hypothesis import given
from hypothesis import strategies as st

from tokenrig.backends.backend import Cost
from tokenrig.inference.ngram_proposer import NgramProposer
from tokenrig.inference.spec_decode import allot, least_chance

TEXT = list(range(100, 300))
SURE = [0.99**ahead for ahead in range(1, 16)]
COST = Cost(8, 9)


class Watched(list):
    reads = 0

    def __getitem__(self, place):
        found = super().__getitem__(place)
        self.reads += len(found) if isinstance(place, slice) else 1
        return found


def follow(prompt, reply, least=0.0):
    """The draft after each token of the reply."""
    tokens, proposer, drafts = list(prompt), NgramProposer(len(prompt)), []
    for token in reply:
        tokens.append(token)
        drafts.append(proposer.propose(tokens, 8, least))
    return drafts


def test_a_copy_is_followed_and_found_again_after_a_change():
    drafts = follow(TEXT, [*TEXT[:20], 7, *TEXT[21:30]])
    assert [draft.tokens for draft in drafts[19:23]] == [TEXT[20:28], [], [], TEXT[23:31]]


def test_the_longer_match_beats_the_later_one():
    prompt = [*TEXT[:50], 1, 2, 3, 4, 5, 6, *TEXT[50:], 3, 4, 9, 9]
    assert follow(prompt, [1, 2, 3, 4])[-1].tokens[:2] == [5, 6]


def test_a_repetition_is_drafted_beyond_what_exists():
    assert follow([1, 2, 3], [1, 2])[-1].tokens == [3, 1, 2, 3, 1, 2, 3, 1]


def test_hits_lengthen_the_drafts_and_misses_end_them():
    lengths = [len(draft.tokens) for draft in follow(TEXT, TEXT[:80], least=0.5)]
    assert lengths[1] == 0 < lengths[8] < lengths[-1] == 8
    fragments = [token for start in range(10, 190, 4) for token in TEXT[start : start + 2]]
    drafts = follow(TEXT, fragments, least=0.2)
    assert any(draft.tokens for draft in drafts[:8])
    assert not any(draft.tokens for draft in drafts[-40:])


def test_a_token_costs_the_same_after_a_long_prompt():
    tokens = Watched(range(100_000))
    proposer = NgramProposer(len(tokens))
    proposer.propose(tokens, 8, 0)
    for token in range(500, 540):
        tokens.reads = 0
        tokens.append(token)
        draft = proposer.propose(tokens, 8, 0)
        assert tokens.reads < 100
    assert draft.tokens == list(range(540, 548))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=50), max_size=8))
def test_a_draft_followed_the_same_two_tokens_before(parts):
    tokens, proposer = [], NgramProposer(0)
    for part in parts:
        tokens += part
        draft = proposer.propose(tokens, 5, 0)
        assert draft.chances == sorted(draft.chances, reverse=True)
        if draft.tokens:
            assert bytes([*tokens[-2:], draft.tokens[0]]) in bytes(tokens)


def test_the_fuller_the_batch_the_surer_a_draft_must_be():
    likely = [0.8**ahead for ahead in range(1, 16)]
    each = [allot([likely] * users, Cost(4, 5), 32, evenly=True)[0] for users in (1, 4, 32)]
    assert each[0] > each[1] > each[2] == 0


def test_a_few_drafts_are_not_worth_leaving_a_faster_kernel():
    assert allot([[0.8]], Cost(3, 4), 32, evenly=True) == [1]
    assert allot([[0.8]], Cost(3, 2), 32, evenly=True) == [0]
    assert allot([SURE], Cost(3, 2), 32, evenly=True) == [15]


def test_only_an_uneven_pass_can_favour_one_sequence():
    assert allot([SURE, []], COST, 10, evenly=False) == [10, 0]
    assert allot([SURE, []], COST, 10, evenly=True) == [0, 0]
    assert allot([SURE, SURE], COST, 11, evenly=True) == [5, 5]


@given(
    st.lists(st.lists(st.floats(0, 1), max_size=6), min_size=1, max_size=6),
    st.sampled_from([Cost(0, 1), Cost(3, 2), COST]),
    st.integers(-2, 20),
    st.booleans(),
)
def test_drafts_fit_and_are_expected_to_pay(chances, cost, spare, evenly):
    chances = [sorted(own, reverse=True) for own in chances]
    counts = allot(chances, cost, spare, evenly=evenly)
    taken = [chance for own, count in zip(chances, counts, strict=True) for chance in own[:count]]
    assert len(taken) == sum(counts) <= max(spare, 0)
    users = len(chances)
    assert (users + sum(taken)) / cost.of(users + len(taken)) >= least_chance(users, cost)
