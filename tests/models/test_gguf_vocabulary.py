import json
import random
import unicodedata
from pathlib import Path

import gguf
import pytest
from tokenizers import pre_tokenizers

from tests.support import tiny_gguf
from tests.support.tiny_transformers import loaded
from tokenrig.backends.llamacpp.backend import LlamaVocabulary
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.models.gguf_file import GgufFile, Tensor, read_gguf
from tokenrig.models.gguf_vocabulary import write_tokenizer
from tokenrig.models.huggingface_vocabulary import HuggingFaceVocabulary
from tokenrig.models.locate import locate

Type = gguf.TokenType
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
FRAGMENTS = [" ", "   ", "\n", "\r\n", "\t", "a", "b", "ab", "The", "'S", "'ll", "12345", "é", "满"]
FRAGMENTS += ["🦙", "...", "/", "²", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def texts():
    chance = random.Random(0)
    return ["", *("".join(chance.choices(FRAGMENTS, k=8)) for _ in range(300))]


def byte_level(pre="gpt-2", merges=(), extra=None, **keys):
    """Keys for the bytes, the results of `merges`, and `extra`, which maps tokens to types."""
    tokens = dict.fromkeys([*BYTES, *(merge.replace(" ", "") for merge in merges)], Type.NORMAL)
    tokens |= extra or {}
    lists = {"tokens": list(tokens), "token_type": list(map(int, tokens.values()))}
    return {"model": "gpt2", "pre": pre, "merges": list(merges)} | lists | keys


def sentencepiece(scores=None, extra=None, **keys):
    scores = scores or {"▁": -3.0, "a": -2.0, "▁a": -1.0}
    tokens = {"<unk>": Type.UNKNOWN, "<s>": Type.CONTROL, "</s>": Type.CONTROL}
    tokens |= {f"<0x{byte:02X}>": Type.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(scores, Type.NORMAL) | (extra or {})
    lists = {"tokens": list(tokens), "token_type": list(map(int, tokens.values()))}
    return {"model": "llama", "scores": [scores.get(text, 0.0) for text in tokens]} | lists | keys


@pytest.fixture
def load(tmp_path):
    def load(keys, other_keys=None):
        metadata = {f"tokenizer.ggml.{k}": value for k, value in keys.items() if value is not None}
        table = Tensor("token_embd.weight", "F32", (300, 8), "m.gguf", 0, 0)
        file = GgufFile("m.gguf", ["m.gguf"], metadata | (other_keys or {}), {table.name: table})
        write_tokenizer(file, tmp_path)
        return HuggingFaceVocabulary(tmp_path)

    return load


def pieces(vocabulary, text):
    tokens = vocabulary.encode(text, add_start=True)
    return [vocabulary.piece(token).decode(errors="replace") for token in tokens]


def assert_same(ours, theirs):
    for name in ("size", "added", "end_ids", "chat_template", "tool_template"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert list(map(ours.piece, range(ours.size))) == list(map(theirs.piece, range(ours.size)))
    for text in texts():
        assert ours.encode(text, add_start=True) == theirs.encode(text, add_start=True)
        assert ours.encode_plain(text, first=False) == theirs.encode_plain(text, first=False)


def test_the_real_model_tokenizes_as_its_original_tokenizer_does(smol, tmp_path):
    write_tokenizer(read_gguf(smol.gguf), tmp_path)
    ours, original = HuggingFaceVocabulary(tmp_path), HuggingFaceVocabulary(Path(smol.original))
    # In a GGUF file these end a reply by their names, as they do in llama.cpp.
    original.end_ids |= {original.added[text].id for text in ("<|endoftext|>", "<reponame>")}
    assert_same(ours, original)
    assert ours.named_tokens.items() <= original.named_tokens.items()


@pytest.mark.parametrize("keys", [{}, {"normalizer.lowercase": True}])
def test_wordpiece_tokenizes_as_minilms_original_does(keys):
    folder = Path(locate("sentence-transformers/all-MiniLM-L6-v2", "safetensors").folder)
    original = HuggingFaceVocabulary(folder)
    words = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    types = [int(Type.CONTROL if word in original.added else Type.NORMAL) for word in words]
    # As llama.cpp's converter writes them.
    marked = [w if w in original.added else w[2:] if w[:2] == "##" else f"▁{w}" for w in words]
    keys = keys | {"model": "bert", "tokens": marked, "token_type": types}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    ours = HuggingFaceVocabulary.from_gguf(GgufFile("m.gguf", ["m.gguf"], metadata, {}))
    for text in ("안녕하세요, 반갑습니다", "नमस्ते दुनिया", "Crème [SEP] が", "a" * 150, *texts()):
        assert ours.encode(text, add_start=True) == original.encode(text, add_start=True)


@pytest.mark.parametrize(("word", "expected"), [("▁Cafe", "Cafe|s"), ("▁cafe", "cafe|s")])
def test_wordpiece_keeps_case_if_its_vocabulary_does(load, word, expected):
    keys = {"model": "bert", "tokens": ["[UNK]", "[CLS]", "[SEP]", word, "s"]}
    keys |= {"unknown_token_id": 0, "bos_token_id": 1, "seperator_token_id": 2}
    assert "|".join(pieces(load(keys), "Cafes")) == f"[CLS]| {expected}|[SEP]"


def test_sentencepiece_tokenizes_as_llamacpp_does(tmp_path):
    path = tiny_gguf.write_tiny_gguf(tmp_path / "m.gguf", "plain")
    write_tokenizer(read_gguf(path), tmp_path)
    with loaded(path, with_vocabulary=True) as model:
        assert_same(HuggingFaceVocabulary(tmp_path), LlamaVocabulary(model))


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "aB|'|S| 1234|!/|\n"),
        ("smollm", "aB|'|S| |1|2|3|4|!/|\n"),
        ("llama-bpe", "aB|'S| |123|4|!/\n"),
        ("qwen2", "aB|'S| |1|2|3|4|!/\n"),
        ("tekken", "a|B|'S| |1|2|3|4|!/\n"),
        ("deepseek-coder", "aB|'|S| |1|2|3|4|!/|\n"),
    ],
)
def test_each_pre_tokenizer_splits_words_in_its_own_way(load, pre, expected):
    # These merges would join the whole text, so only the pre-tokenizer keeps pieces apart.
    merges = ["a B", "' S", "1 2", "12 3", "123 4", "Ġ 1234", "! /", "!/ Ċ", "aB 'S", "4 !/Ċ"]
    vocabulary = load(byte_level(pre, merges, add_bos_token=False))
    assert "|".join(pieces(vocabulary, "aB'S 1234!/\n")) == expected


@pytest.mark.parametrize(("pre", "composes"), [("qwen2", True), ("gpt-2", False)])
def test_qwen_composes_accents(load, pre, composes):
    vocabulary = load(byte_level(pre))
    forms = [unicodedata.normalize(form, "é") for form in ("NFC", "NFD")]
    composed, decomposed = (vocabulary.encode(text, add_start=False) for text in forms)
    assert (composed == decomposed) == composes


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["<s>", "ab"]), ("dbrx", ["a", "b"])])
def test_llama_3_adds_a_start_and_takes_whole_words_without_merges(load, pre, expected):
    keys = byte_level(pre, extra={"<s>": Type.CONTROL, "ab": Type.NORMAL}, bos_token_id=256)
    assert pieces(load(keys), "ab") == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["<s>", " a"]),
        ({"add_bos_token": False, "add_eos_token": True}, [" a", "</s>"]),
        ({"add_space_prefix": False}, ["<s>", "a"]),
    ],
)
def test_the_file_says_what_goes_around_a_text(load, keys, expected):
    assert pieces(load(sentencepiece(**keys)), "a") == expected


@pytest.mark.parametrize(("score", "expected"), [(-1.0, ["ab", "c"]), (-3.0, ["a", "bc"])])
def test_the_higher_score_is_merged_first(load, score, expected):
    scores = dict.fromkeys("abc", -9.0) | {"ab": score, "bc": -2.0}
    assert pieces(load(sentencepiece(scores, add_space_prefix=False)), "abc")[1:] == expected


def test_runs_of_spaces_with_one_score_grow_from_the_left(load):
    scores = {"a": -1.0} | {"▁" * length: -9.0 for length in (1, 2, 3)}
    assert pieces(load(sentencepiece(scores)), " " * 6)[1:] == ["   ", "   ", " "]


def test_user_defined_tokens_are_matched_whole_and_are_not_special(load):
    extra = dict.fromkeys(["  ", "<b>"], Type.USER_DEFINED)
    vocabulary = load(sentencepiece(extra=extra, add_space_prefix=False))
    assert pieces(vocabulary, "<b>   a")[1:] == ["<b>", "  ", " a"]
    assert not vocabulary.added["<b>"].special


def test_phi_3s_markers_swallow_the_space_after_them(load):
    keys = sentencepiece(extra={"<|user|>": Type.CONTROL})
    vocabulary = load(keys, {"general.name": "Phi-3.5 Mini"})
    assert pieces(vocabulary, "<|user|>\na") == ["<s>", "<|user|>", " a"]


def test_end_tokens_are_found_by_role_and_by_text(load):
    extra = dict.fromkeys(["<a>", "<b>", "<c>", "<d>"], Type.CONTROL)
    extra |= {"<|im_end|>": Type.NORMAL, "</s>": Type.NORMAL}
    vocabulary = load(byte_level(extra=extra, eos_token_id=256, eot_token_id=257, eom_token_id=258))
    assert vocabulary.end_ids == {256, 257, 258, 260}
    assert vocabulary.added["<|im_end|>"].special
    assert "</s>" not in vocabulary.added


def test_plain_text_with_a_role_stays_text(load):
    vocabulary = load(byte_level(padding_token_id=BYTES.index("!"), unknown_token_id=2**32 - 1))
    assert not vocabulary.added
    assert not vocabulary.named_tokens


def test_padding_at_the_end_has_no_text(load):
    vocabulary = load(
        byte_level(extra={"<x>": Type.CONTROL, "[PAD]1": Type.UNUSED, "": Type.NORMAL})
    )
    assert vocabulary.size == 257
    assert [vocabulary.piece(token) for token in (256, 257, 258)] == [b"<x>", b"", b""]


@pytest.mark.parametrize("usual", ["usual\r\n", None])
def test_both_chat_templates_are_kept(load, usual):
    templates = {"tokenizer.chat_template.tool_use": "tools"}
    templates |= {"tokenizer.chat_template": usual} if usual else {}
    vocabulary = load(byte_level(), templates)
    assert (vocabulary.chat_template, vocabulary.tool_template) == (usual, "tools")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "no tokenizer"),
        ({"model": "none"}, "no tokenizer"),
        ({"model": "t5"}, "model = 't5'.*llamacpp engine"),
        (byte_level("falcon"), "pre = 'falcon'"),
        (byte_level(None), "pre = 'default'"),
        (sentencepiece(remove_extra_whitespaces=True), "remove_extra_whitespaces"),
        (sentencepiece() | {"scores": None}, "no scores"),
        (sentencepiece(dict.fromkeys(["a", "b", "ab"], -1000.0)), "same score"),
        (byte_level(tokens=["a"] * 256), "token 'a' twice"),
        (byte_level() | {"merges": ["a b"]}, "merge 'a b'"),
        (byte_level() | {"merges": ["a"]}, "merge 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_reproduce_is_left_to_another_engine(load, keys, cause):
    with pytest.raises(CannotRun, match=cause):
        load(keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (byte_level(model=3), "model is not of the type str"),
        (byte_level(tokens=None), "tokens is missing"),
        (byte_level(tokens=[]), "tokens is empty"),
        (byte_level(tokens=[1, 2]), "tokens is not a list of str"),
        (byte_level(tokens=list(map(str, range(301)))), "301 tokens.*only 300 rows"),
        (byte_level(token_type=[1]), "1 entries for 256 tokens"),
        (byte_level(token_type=[9] * 256), "unknown type 9"),
        (byte_level(eos_token_id=256), "eos_token_id is 256"),
        (byte_level(bos_token_id=1.0), "bos_token_id is not of the type int"),
        (byte_level(add_bos_token=True), "no tokenizer.ggml.bos_token_id"),
        (byte_level() | {"merges": None}, "merges is missing"),
        (sentencepiece() | {"scores": [0.0]}, "scores has 1 entries"),
        (sentencepiece({"a": float("nan")}), "not a number"),
        (sentencepiece(extra={"x": Type.UNUSED}, unknown_token_id=262), "names an unused token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_inconsistent_vocabulary_is_an_error(load, keys, cause):
    with pytest.raises(InvalidInput, match=f"m.gguf is damaged: .*{cause}.*again") as caught:
        load(keys)
    assert not isinstance(caught.value, CannotRun)


def test_a_token_that_is_not_utf_8_is_an_error(tmp_path):
    path = Path(tiny_gguf.write_tiny_gguf(tmp_path / "m.gguf", "plain"))
    path.write_bytes(path.read_bytes().replace(b"<0x41>", b"<0x4\xff>"))
    with pytest.raises(InvalidInput, match="tokens holds text that is not UTF-8"):
        write_tokenizer(read_gguf(str(path)), tmp_path)


def test_changed_bytes_are_refused_or_leave_a_tokenizer_that_works(tmp_path):
    path = Path(tiny_gguf.write_tiny_gguf(tmp_path / "m.gguf", "plain"))
    whole, chance, accepted = path.read_bytes(), random.Random(0), 0
    start, end = whole.index(b"tokenizer.ggml"), whole.index(b"token_embd")
    for _ in range(500):
        data = bytearray(whole)
        data[chance.randrange(start, end)] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        try:
            write_tokenizer(read_gguf(str(path)), tmp_path)
        except InvalidInput:
            continue
        tokens = HuggingFaceVocabulary(tmp_path).encode("<s>ab a 满", add_start=True)
        assert max(tokens) < len(tiny_gguf.TOKENS)
        accepted += 1
    assert 50 < accepted < 450
