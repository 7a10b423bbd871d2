import pytest

from tests.support import tiny_transformers as tiny
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary


@pytest.mark.parametrize("make", [tiny.byte_level_tokenizer, tiny.sentencepiece_tokenizer])
def test_every_byte_has_a_piece_and_unassigned_ids_have_none(tmp_path, make):
    vocabulary = HuggingFaceVocabulary(tiny.save_tokenizer(tmp_path, make()))
    pieces = {vocabulary.piece(token) for token in range(vocabulary.size)}
    assert pieces >= {b" the", b"<s>", *(bytes([byte]) for byte in range(256))}
    assert {vocabulary.piece(vocabulary.size + beyond) for beyond in range(3)} == {b""}


def test_an_added_sentencepiece_word_decodes_with_its_space(tmp_path):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.add_tokens(["▁added"])
    vocabulary = HuggingFaceVocabulary(tiny.save_tokenizer(tmp_path, tokenizer))
    assert vocabulary.piece(tokenizer.token_to_id("▁added")) == b" added"


def test_tokens_that_only_the_settings_list_get_transformers_ids(tmp_path):
    size = tiny.byte_level_tokenizer().get_vocab_size()
    listed = {
        size + 1: {"content": "<b>", "lstrip": True},
        size: {"content": "<a>", "special": True},
    }
    tiny.save_tokenizer(tmp_path, added_tokens_decoder=listed, pad_token="<pad>")
    vocabulary, text = HuggingFaceVocabulary(tmp_path), "the <a> the <b> <pad>"
    assert vocabulary.encode(text, add_start=True) == tiny.reference_tokenizer(tmp_path).encode(
        text
    )
    assert [vocabulary.added[t].special for t in ("<a>", "<b>", "<pad>")] == [True, False, True]


def test_padding_and_truncation_saved_from_training_are_ignored(tmp_path):
    tokenizer = tiny.byte_level_tokenizer()
    whole = tokenizer.encode("said hello to the user").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    vocabulary = HuggingFaceVocabulary(tiny.save_tokenizer(tmp_path, tokenizer))
    assert vocabulary.encode("said hello to the user", add_start=True) == whole


def test_the_tokenizers_end_token_joins_the_configurations(llama):
    tiny.save_tokenizer(llama, eos_token="<|turn|>")
    assert HuggingFaceVocabulary(llama).end_ids == {2, 3}
