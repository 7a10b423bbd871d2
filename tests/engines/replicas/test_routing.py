from hypothesis import given
from hypothesis import strategies as st

from tokenrig.core.requests import Conversation, Generation, Message, RawText, TokenIds, Tool
from tokenrig.engines.replicas.routing import (
    MOST_AHEAD,
    Offer,
    Prefixes,
    blocks_of,
    choose,
    pause_s,
)

OFFERS = st.builds(Offer, st.integers(0, 12), st.just(8), st.integers(0, 9000), st.integers(0, 9))


def chat(*contents, **more):
    messages = tuple(Message("user", content) for content in contents)
    return blocks_of(Generation((Conversation(messages),), **more))


def text(prompt):
    return blocks_of(Generation((RawText(prompt),)))


@given(st.lists(OFFERS, min_size=1, max_size=5))
def test_a_busier_replica_is_chosen_only_for_its_prefix_and_within_bounds(offers):
    chosen, least = offers[choose(offers)], min(offer.load for offer in offers)
    assert chosen.load <= least + MOST_AHEAD
    assert chosen.load < chosen.slots or least >= chosen.slots
    rivals = [offer.held for offer in offers if offer.load == least]
    assert chosen.held > max(rivals) if chosen.load > least else chosen.held == max(rivals)


def test_a_long_prefix_is_worth_a_little_load_and_a_short_one_none():
    assert choose([Offer(0, 8), Offer(2, 8, held=3000)]) == 1
    assert choose([Offer(0, 8), Offer(1, 8, held=100)]) == 0
    assert choose([Offer(1, 8), Offer(1, 8, held=100)]) == 1
    assert choose([Offer(0, 8, held=3000), Offer(2, 8, held=3100)]) == 0


def test_equals_take_turns():
    assert choose([Offer(0, 8, turn=5), Offer(0, 8, turn=3), Offer(0, 8, turn=4)]) == 1


def test_pauses_double_up_to_a_limit():
    assert [pause_s(n) for n in (1, 2, 3, 4, 7, 10**6)] == [0, 1, 2, 4, 30, 30]


@given(st.integers(0, 700), st.text(min_size=1, max_size=5))
def test_what_is_held_is_the_common_prefix_to_within_a_block(length, ending):
    prefixes = Prefixes(10**6)
    prefixes.add(text("a" * length + "b" + ending))
    assert length - 128 < prefixes.held(text("a" * length + "c" + ending)) <= length


def test_a_conversations_next_turn_is_held_unless_its_start_differs():
    prefixes, first = Prefixes(10**6), chat("a" * 300, "b")
    prefixes.add(first)
    assert prefixes.held(chat("a" * 300, "b", "c")) == first[-1].end
    assert prefixes.held(chat("c" * 300, "b")) < 128
    assert prefixes.held(chat("a" * 300, "b", tools=(Tool("f"),))) == 0


def test_token_ids_are_recognized_too():
    prefixes = Prefixes(10**6)
    prefixes.add(blocks_of(Generation((TokenIds(tuple(range(100))),))))
    assert prefixes.held(blocks_of(Generation((TokenIds(tuple(range(70))),)))) == 4 * 64


def test_the_end_of_the_oldest_prompt_is_forgotten_first():
    prefixes, prompts = Prefixes(5 * 128), [text(letter * 2 * 128) for letter in "abc"]
    for index in (0, 1, 0, 2):
        prefixes.add(prompts[index])
    assert [prefixes.held(prompt) for prompt in prompts] == [256, 128, 256]
