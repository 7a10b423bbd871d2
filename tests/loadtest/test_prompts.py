from itertools import islice

import pytest
import tokenizers

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.plan import Synthetic
from tokenrig.loadtest.prompts import SyntheticPrompts
from tokenrig.loadtest.tokenizer import Tokenizer
from tokenrig.loadtest.words import WORDS


def prompts(count, level=0, seed=1, length=8, prefix=0, words=WORDS):
    source = SyntheticPrompts(Synthetic(length, prefix), words, seed, levels=3)
    return list(islice(source.for_level(level), count))


@pytest.mark.parametrize(("count", "opening"), [(250, 1), (5000, 2)])
def test_no_two_prompts_of_a_run_open_alike(count, opening):
    texts = [prompt.text for level in range(3) for prompt in prompts(count, level)]
    assert len({tuple(text.split()[:opening]) for text in texts}) == 3 * count


def test_a_seed_repeats_its_prompts_and_another_seed_does_not():
    assert prompts(50, seed=1) == prompts(50, seed=1)
    first, second = ({tuple(p.text.split()[:2]) for p in prompts(50, seed=s)} for s in (1, 2))
    assert not first & second


def test_a_prefix_is_part_of_the_length_and_is_new_for_each_level_and_run():
    levels = [prompts(5, level, seed, 30, 20) for seed in (1, 2) for level in (0, 1)]
    assert [len({prompt.prefix for prompt in level}) for level in levels] == [1] * 4
    assert len({level[0].prefix.split()[0] for level in levels}) == 4
    assert {(len(p.prefix.split()), len(p.text.split())) for p in levels[0]} == {(20, 10)}


def trained_tokenizer(folder, vocabulary_size):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts = [f"{word} {word}" for word in WORDS]
    tokenizer.train_from_iterator(texts, vocabulary_size, min_frequency=1, show_progress=False)
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(str(folder))


def test_the_length_is_exact_with_a_tokenizer_that_splits_many_words(tmp_path):
    tokenizer = trained_tokenizer(tmp_path, 1500)
    assert tokenizer.count(prompts(1, length=100)[0].text) > 100
    exact = prompts(20, length=100, words=tokenizer.single_tokens(WORDS))
    assert {tokenizer.count(prompt.text) for prompt in exact} == {100}


def test_a_tokenizer_that_splits_every_word_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="--prompt"):
        trained_tokenizer(tmp_path, 256).single_tokens(WORDS)
