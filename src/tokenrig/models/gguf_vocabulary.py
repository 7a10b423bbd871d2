"""Turns a GGUF file's vocabulary back into the files of a Hugging Face tokenizer."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import TypeVar

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from tokenrig.core.errors import CannotRun
from tokenrig.models.gguf_file import Array, GgufFile, damaged

T = TypeVar("T")


class _TokenType(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_SPECIAL = (_TokenType.UNKNOWN, _TokenType.CONTROL)
# These are matched whole, before the text around them is split.
_ADDED = (*_SPECIAL, _TokenType.USER_DEFINED)


@dataclass(frozen=True)
class _PreTokenizer:
    """What a byte-level tokenizer does besides merging. A GGUF file holds only a name for it."""

    # Each pattern splits the pieces that the one before it left.
    patterns: tuple[str, ...]
    nfc: bool = False
    # Whether a word that is a token is taken whole, even if no merges lead to it.
    ignore_merges: bool = False
    # Applies where the file has no add_bos_token.
    add_bos: bool = False


_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:{_CONTRACTIONS})|{_BEFORE_WORD}\p{{L}}+"
_CASED_WORDS = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+|{_BEFORE_WORD}{_UPPER}+{_LOWER}*"
_DIGIT = r"\p{N}"
_CJK = r"[\x{0800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"


def _tiktoken_pattern(words: str, numbers: str, after_symbols: str = r"\r\n") -> str:
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|\s*[\r\n]+|{_SPACES}"


_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"
_GPT4 = _tiktoken_pattern(_WORDS, r"\p{N}{1,3}")
_QWEN = _tiktoken_pattern(_WORDS, _DIGIT)
_TEKKEN = _tiktoken_pattern(_CASED_WORDS, _DIGIT, after_symbols=r"\r\n/")

# By the value of tokenizer.ggml.pre.
_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        ("gpt-2", "phi-2"): _PreTokenizer((_GPT2,)),
        ("mpt", "olmo"): _PreTokenizer((_GPT2,), nfc=True),
        ("smollm", "starcoder", "refact"): _PreTokenizer((_DIGIT, _GPT2)),
        ("llama-bpe", "llama3", "llama-v3"): _PreTokenizer(
            (_GPT4,), ignore_merges=True, add_bos=True
        ),
        ("dbrx", "smaug-bpe"): _PreTokenizer((_GPT4,)),
        ("qwen2", "deepseek-r1-qwen"): _PreTokenizer((_QWEN,), nfc=True),
        ("tekken", "pixtral"): _PreTokenizer((_TEKKEN,), ignore_merges=True, add_bos=True),
        ("deepseek-coder",): _PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    }.items()
    for name in names
}
# Options under tokenizer.ggml that change the text before it is split, in ways that we don't.
_UNSUPPORTED_OPTIONS = (
    "remove_extra_whitespaces",
    "precompiled_charsmap",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)

# A file assigns a role to a token with the key tokenizer.ggml.ROLE_token_id.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Roles whose tokens a chat template can use, and what it calls them.
_TEMPLATE_NAMES = {"bos": "bos", "eos": "eos", "padding": "pad", "unknown": "unk"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# The format misspells "separator".
_WORDPIECE_IDS = {"unknown": 100, "bos": 101, "seperator": 102}
# A GGUF file can name only a few end tokens, and many models have more, so these end a reply too.
_END_TEXTS = {
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]", "<EOT>", "[EOT]"),
    *("<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
    # Code models write these where a file ends.
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"),
}


def write_tokenizer(file: GgufFile, folder: Path) -> None:
    """Writes what `HuggingFaceVocabulary` loads into `folder`, which must exist.

    Raises CannotRun for a kind of tokenizer that we can't reproduce, and InvalidInput for a
    vocabulary that contradicts itself. Trailing tokens that only pad the model's table are left
    out, as they are in the original tokenizer.
    """
    keys = _Keys(file)
    if is_wordpiece(file):
        tokens = _read_tokens(keys, _WORDPIECE_IDS, _unmark_word_start)
        tokenizer = _wordpiece(keys, tokens)
    elif (pre_tokenizer := _choose_pre_tokenizer(keys)) is None:
        tokens = _read_tokens(keys, _SENTENCEPIECE_IDS)
        tokenizer = _sentencepiece(keys, tokens)
        tokenizer.post_processor = _post_processor(keys, tokens, add_bos=True)
    else:
        tokens = _read_tokens(keys, {})
        tokenizer = _byte_level(keys, tokens, pre_tokenizer)
        tokenizer.post_processor = _post_processor(keys, tokens, pre_tokenizer.add_bos)
    tokenizer.add_tokens(_added_tokens(keys, tokens))

    companions = {
        "tokenizer_config.json": _tokenizer_config(keys, tokens),
        "generation_config.json": {"eos_token_id": tokens.end_ids},
    }
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    for name, content in companions.items():
        (folder / name).write_bytes(msgspec.json.encode(content))


def is_wordpiece(file: GgufFile) -> bool:
    """llama.cpp's own WordPiece loses letters of Korean and Hindi, so ours takes its place."""
    return file.metadata.get("tokenizer.ggml.model") == "bert"


def normalizes_to_nfc(file: GgufFile) -> bool:
    """Whether the original tokenizer composes accents first. Only newer files say so."""
    keys = _Keys(file)
    known = _PRE_TOKENIZERS.get(keys.value("pre", str, "default"))
    return keys.value("normalizer.nfc", bool, known is not None and known.nfc)


class _Keys:
    """The file's metadata under tokenizer.ggml, with each value's type checked."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.path = file.path

    def get(self, name: str) -> object:
        return self.file.metadata.get(f"tokenizer.ggml.{name}")

    def value(self, name: str, kind: type[T], default: T, prefix: str = "tokenizer.ggml.") -> T:
        value = self.file.metadata.get(prefix + name, default)
        if type(value) is not kind:
            raise damaged(self.path, f"{prefix}{name} is not of the type {kind.__name__}")
        return value

    def array(self, name: str, kind: type[T], length: int | None = None) -> list[T]:
        value = self.get(name)
        try:
            items = value.read() if isinstance(value, Array) else value
            checked: list[T] = msgspec.convert(items, list[kind])  # type: ignore[valid-type]
        except msgspec.ValidationError:
            cause = "is missing" if value is None else f"is not a list of {kind.__name__}"
            raise damaged(self.path, f"tokenizer.ggml.{name} {cause}") from None
        if length is not None and len(checked) != length:
            cause = f"has {len(checked)} entries for {length} tokens"
            raise damaged(self.path, f"tokenizer.ggml.{name} {cause}")
        return checked


@dataclass(frozen=True)
class _Tokens:
    # Both lists are by id, and include any padding at the end. `ids` doesn't.
    texts: list[str]
    types: list[int]
    ids: dict[str, int]
    roles: dict[str, int]
    end_ids: list[int]


def _choose_pre_tokenizer(keys: _Keys) -> _PreTokenizer | None:
    """Returns None for SentencePiece, which doesn't split text into words."""
    model, name = keys.value("model", str, "none"), keys.value("pre", str, "default")
    if model in ("none", "no_vocab"):
        raise CannotRun(f"{keys.path} has no tokenizer. Serve the model that it was made from.")
    if model not in ("gpt2", "llama"):
        raise _unsupported(keys, f"tokenizer.ggml.model = {model!r}")
    for option in _UNSUPPORTED_OPTIONS:
        if keys.get(option):
            raise _unsupported(keys, f"tokenizer.ggml.{option}")
    if model == "llama":
        return None
    if name not in _PRE_TOKENIZERS:
        raise _unsupported(keys, f"tokenizer.ggml.pre = {name!r}")
    return _PRE_TOKENIZERS[name]


def _unsupported(keys: _Keys, feature: str) -> CannotRun:
    return CannotRun(
        f"{keys.path} has a tokenizer with {feature}, which this engine can't reproduce. "
        "Use the llamacpp engine, or serve the model's safetensors."
    )


def _read_tokens(
    keys: _Keys, default_roles: dict[str, int], respell: Callable[[str], str] = str
) -> _Tokens:
    """`respell` gives a normal token the text that it has in the original."""
    texts = keys.array("tokens", str)
    if not texts:
        raise damaged(keys.path, "its list of tokens is empty")
    table = keys.file.tensors.get("token_embd.weight")
    if table is not None and len(texts) > table.shape[0]:
        cause = f"it has {len(texts)} tokens, and token_embd.weight only {table.shape[0]} rows"
        raise damaged(keys.path, cause)
    types: list[int] = [_TokenType.NORMAL] * len(texts)
    if keys.get("token_type") is not None:
        types = keys.array("token_type", int, len(texts))
    if unknown := set(types) - set(_TokenType):
        raise damaged(keys.path, f"a token has the unknown type {min(unknown)}")
    roles = _read_roles(keys, default_roles, len(texts))

    end_ids = {roles[role] for role in _END_ROLES if role in roles}
    for token, text in enumerate(texts):
        if not text:
            texts[token], types[token] = f"[empty {token}]", _TokenType.UNUSED
        # Where </s> is no control token, as in Qwen and Gemma, it is HTML's closing tag.
        elif text in _END_TEXTS or (text == "</s>" and types[token] in _SPECIAL):
            end_ids.add(token)
    # Some converters mark a control token as normal. Others assign a role to plain text, such as
    # "!" for padding, which must stay text. Only real control tokens are in brackets.
    for token in end_ids | set(roles.values()):
        if len(texts[token]) > 2 and texts[token][0] + texts[token][-1] in ("<>", "[]"):
            types[token] = _TokenType.CONTROL

    for token, kind in enumerate(types):
        if kind not in (*_SPECIAL, _TokenType.UNUSED):
            texts[token] = respell(texts[token])

    size = len(texts)
    while size > 1 and types[size - 1] == _TokenType.UNUSED:
        size -= 1
    ids = {text: token for token, text in enumerate(texts[:size])}
    if len(ids) < size:
        repeated = Counter(texts[:size]).most_common(1)[0][0]
        raise _unsupported(keys, f"the token {repeated[:60]!r} twice")
    return _Tokens(texts, types, ids, roles, sorted(end_ids))


def _read_roles(keys: _Keys, defaults: dict[str, int], count: int) -> dict[str, int]:
    roles = {role: token for role, token in defaults.items() if token < count}
    for role in (*_TEMPLATE_NAMES, *_END_ROLES, *defaults):
        token = keys.value(f"{role}_token_id", int, -1)
        # Older converters wrote "none" as -1, signed or not.
        if token in (-1, 2**32 - 1):
            continue
        if not 0 <= token < count:
            cause = f"tokenizer.ggml.{role}_token_id is {token}, and it has {count} tokens"
            raise damaged(keys.path, cause)
        roles[role] = token
    return roles


def _byte_level(keys: _Keys, tokens: _Tokens, pre_tokenizer: _PreTokenizer) -> Tokenizer:
    merges, ids = [], tokens.ids
    for merge in keys.array("merges", str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise _unsupported(keys, f"the merge {merge[:60]!r}, of a token that it lacks")
        merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre_tokenizer.ignore_merges))
    if normalizes_to_nfc(keys.file):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _unmark_word_start(text: str) -> str:
    """GGUF marks the piece that starts a word, whereas WordPiece marks the other pieces."""
    return text[1:] if text.startswith("▁") else f"##{text}"


def _wordpiece(keys: _Keys, tokens: _Tokens) -> Tokenizer:
    for role in _WORDPIECE_IDS:
        if role not in tokens.roles or tokens.texts[tokens.roles[role]] not in tokens.ids:
            raise damaged(keys.path, f"tokenizer.ggml.{role}_token_id is missing or unused")
    unknown, start, end = ((tokens.texts[tokens.roles[r]], tokens.roles[r]) for r in _WORDPIECE_IDS)
    tokenizer = Tokenizer(models.WordPiece(tokens.ids, unk_token=unknown[0]))
    # Older files don't say, but only a tokenizer that keeps case has words with a capital.
    has_capitals = any(text[1:].islower() and "A" <= text[0] <= "Z" for text in tokens.ids)
    lowercase = keys.value("normalizer.lowercase", bool, not has_capitals)
    strip_accents = keys.value("normalizer.strip_accents", bool, lowercase)
    tokenizer.normalizer = normalizers.BertNormalizer(
        strip_accents=strip_accents, lowercase=lowercase
    )
    tokenizer.pre_tokenizer = pre.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(end, start)
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _sentencepiece(keys: _Keys, tokens: _Tokens) -> Tokenizer:
    unknown = tokens.texts[tokens.roles["unknown"]]
    if unknown not in tokens.ids:
        raise damaged(keys.path, "tokenizer.ggml.unknown_token_id names an unused token")
    merges = _merges_from_scores(keys, tokens)
    model = models.BPE(tokens.ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.value("add_space_prefix", bool, True):
        normalizing.append(normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(left=1))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_from_scores(keys: _Keys, tokens: _Tokens) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score.

    So every way to cut a token into two others is a merge, ranked by that token's score.
    """
    if keys.get("scores") is None:
        raise _unsupported(keys, "no scores")
    scores = keys.array("scores", float, len(tokens.texts))
    if any(map(math.isnan, scores)):
        raise damaged(keys.path, "a token's score is not a number")
    pieces = {
        text: scores[token]
        for text, token in tokens.ids.items()
        if tokens.types[token] in (_TokenType.NORMAL, _TokenType.USER_DEFINED)
    }
    if len(pieces) > 1 and len(set(pieces.values())) == 1:
        # The converter didn't know the scores, and with them the order of the merges is lost.
        raise _unsupported(keys, "the same score for every token")
    # Runs of spaces share one score, and SentencePiece then extends the leftmost run before it
    # starts another. Ranking longer tokens first has the same effect.
    ranked = sorted(pieces, key=lambda text: (-pieces[text], -len(text)))
    lengths = set(map(len, pieces))
    return [
        (text[:cut], text[cut:])
        for text in ranked
        for cut in range(len(text) - 1, 0, -1)
        if cut in lengths and text[:cut] in pieces and text[cut:] in pieces
    ]


def _added_tokens(keys: _Keys, tokens: _Tokens) -> list[AddedToken]:
    # Phi-3's special tokens strip the whitespace after them. The file doesn't record that, so we go
    # by the model's name.
    is_phi3 = "phi3" in str(keys.file.metadata.get("general.name")).lower().replace("-", "")
    return [
        AddedToken(
            text,
            special=kind in _SPECIAL,
            normalized=False,
            rstrip=is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for text, kind in zip(tokens.texts, tokens.types, strict=True)
        if kind in _ADDED
    ]


def _post_processor(keys: _Keys, tokens: _Tokens, add_bos: bool) -> processors.TemplateProcessing:
    """Puts the start and end tokens around a text, if the model expects them."""
    added = []
    for role, default in (("bos", add_bos), ("eos", False)):
        if keys.value(f"add_{role}_token", bool, default):
            if role not in tokens.roles:
                cause = f"it adds a {role} token, and has no tokenizer.ggml.{role}_token_id"
                raise damaged(keys.path, cause)
            token = tokens.roles[role]
            added.append({"id": role, "ids": [token], "tokens": [tokens.texts[token]]})
    present = {"$A", *(entry["id"] for entry in added)}
    template = [part for part in ("bos", "$A", "eos") if part in present]
    return processors.TemplateProcessing(single=template, special_tokens=added)


def _tokenizer_config(keys: _Keys, tokens: _Tokens) -> dict[str, object]:
    config: dict[str, object] = {}
    for role, name in _TEMPLATE_NAMES.items():
        # Any token that is named here becomes special, so plain text tokens are left out.
        if role in tokens.roles and tokens.types[tokens.roles[role]] in _ADDED:
            config[f"{name}_token"] = tokens.texts[tokens.roles[role]]
    config["chat_template"] = [
        {"name": name, "template": keys.value(key, str, "", prefix="tokenizer.")}
        for name, key in (("default", "chat_template"), ("tool_use", "chat_template.tool_use"))
    ]
    return config
