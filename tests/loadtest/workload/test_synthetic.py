import pytest
import tiktoken
import tokenizers

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.tokenizer import Tokenizer
from tokenrig.loadtest.workload.synthetic import WORDS, SyntheticPrompts


def prompts(count, level=0, seed=1, length=8, words=WORDS):
    source = SyntheticPrompts(words, seed, levels=3)
    return [source.text(level, place, length, length) for place in range(count)]


@pytest.mark.parametrize(("count", "opening"), [(150, 1), (5000, 2)])
def test_no_two_prompts_of_a_run_open_alike(count, opening):
    texts = [prompt for level in range(3) for prompt in prompts(count, level)]
    assert len({tuple(text.split()[:opening]) for text in texts}) == 3 * count


def test_a_seed_repeats_its_prompts_and_another_seed_does_not():
    assert prompts(50, seed=1) == prompts(50, seed=1)
    first, second = ({tuple(p.split()[:2]) for p in prompts(50, seed=s)} for s in (1, 2))
    assert not first & second


def test_a_prefix_is_new_for_each_level_and_run():
    sources = [SyntheticPrompts(WORDS, seed, levels=2) for seed in (1, 2)]
    prefixes = [source.prefix(level, 20).split() for source in sources for level in (0, 1)]
    assert len({prefix[0] for prefix in prefixes}) == 4
    assert set(map(len, prefixes)) == {20}


def test_a_range_gives_every_length_in_it():
    source = SyntheticPrompts(WORDS, 1, 1)
    assert {len(source.text(0, place, 5, 9).split()) for place in range(200)} == {5, 6, 7, 8, 9}


def test_a_traces_blocks_are_shared_as_its_ids_are():
    source = SyntheticPrompts(WORDS, 1, 1)
    first, second = source.blocks([7, 8, 9], 600), source.blocks([7, -3], 1024)
    assert [len(block.split()) for block in first] == [512, 88]
    assert first[0] == second[0]
    assert first[1].split()[0] != second[1].split()[0]


def trained_tokenizer(folder, vocabulary_size):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [f"{word} {word}" for word in WORDS]
    tokenizer.train_from_iterator(texts, vocabulary_size, min_frequency=1, show_progress=False)
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(str(folder))


def test_the_length_is_exact_with_a_tokenizer_that_splits_many_words(tmp_path):
    tokenizer = trained_tokenizer(tmp_path, 1500)
    assert tokenizer.count(prompts(1, length=100)[0]) > 100
    exact = prompts(20, length=100, words=tokenizer.single_tokens(WORDS))
    assert {tokenizer.count(prompt) for prompt in exact} == {100}


def test_a_tokenizer_that_splits_every_word_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="--prompt"):
        trained_tokenizer(tmp_path, 256).single_tokens(WORDS)


def test_an_encoding_of_tiktoken_counts_and_special_tokens_are_plain_text(monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"ab": 256}
    encoding = tiktoken.Encoding(
        "o200k_base", pat_str=r"\S+|\s", mergeable_ranks=ranks, special_tokens={"<e>": 257}
    )
    monkeypatch.setitem(tiktoken.registry.ENCODINGS, "o200k_base", encoding)
    assert [Tokenizer(name).count("ab c<e>") for name in ("o200k_base", "gpt-4o")] == [6, 6]
