"""The vocabulary that a converted file carries for other programs."""

import pytest
from tokenizers import processors

from tests.support import tiny_transformers as tiny
from tokenrig.backends.llamacpp.backend import LlamaVocabulary
from tokenrig.core.errors import InvalidInput
from tokenrig.models.prepare import prepare

TEXT = "<|turn|>user\nthen 12345 more,  the other's 满 hello\n\n</s> said"
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize("adds_start", [False, True])
@pytest.mark.parametrize(
    "pattern", [None, WORDS % r"\p{N}", WORDS % r"\p{N}{1,3}"], ids=["gpt-2", "qwen2", "llama3"]
)
def test_llamacpp_tokenizes_as_the_original_does(llama, pattern, adds_start):
    tokenizer = tiny.byte_level_tokenizer(pattern)
    if adds_start:
        start = [("<s>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tiny.save_tokenizer(llama, tokenizer)
    with tiny.loaded(prepare(str(llama)).gguf, with_vocabulary=True) as model:
        vocabulary = LlamaVocabulary(model)
        assert vocabulary.encode(TEXT, add_start=True) == tokenizer.encode(TEXT).ids
        assert vocabulary.size == tiny.VOCABULARY_SIZE
        assert vocabulary.chat_template == tiny.TEMPLATE
        assert vocabulary.end_ids == {2}


@pytest.mark.parametrize(
    "make", [tiny.sentencepiece_tokenizer, lambda: tiny.byte_level_tokenizer(r"\w+")]
)
def test_a_tokenizer_that_llamacpp_would_get_wrong_is_left_out(llama, make):
    files = prepare(str(tiny.save_tokenizer(llama, make())), "f16")
    with tiny.loaded(files.gguf, with_vocabulary=True) as model:  # noqa: SIM117
        with pytest.raises(InvalidInput, match="no tokenizer"):
            LlamaVocabulary(model)
    assert tiny.llamacpp_logits(files.gguf, [1]).shape == (1, tiny.VOCABULARY_SIZE)
