"""The `Vocabulary` for a model's tokenizer.json, built on the tokenizers library."""

import contextlib
import re
import secrets
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
import tokenizers

from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_text
from tokenrig.models.gguf_file import GgufFile
from tokenrig.models.gguf_vocabulary import write_tokenizer
from tokenrig.models.tokenizer_config import TokenizerDescription, read_description
from tokenrig.models.vocabulary import AddedToken

# A token that occurs in no real text. Text after it is tokenized as in the middle of a prompt.
_ANCHOR = f"\ufdd0{secrets.token_hex(16)}\ufdd0"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + place: byte for place, byte in enumerate(hidden)}


_BYTES = _byte_alphabet()


class HuggingFaceVocabulary:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        description = read_description(folder)
        source = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise InvalidInput(f"Cannot read {path}: {error}. Fetch the model again.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._add_missing_tokens(description)
        special = {*description.named_tokens.values(), *description.other_special_tokens}
        self.added: Mapping[str, AddedToken] = {
            t.content: AddedToken(i, t.special or t.content in special, t.lstrip, t.rstrip)
            for i, t in self._tokenizer.get_added_tokens_decoder().items()
        }
        self.size: int = self._tokenizer.get_vocab_size()
        self.chat_template = description.chat_template
        self.tool_template = description.tool_template
        self.named_tokens: Mapping[str, str] = description.named_tokens
        end = self.added.get(description.named_tokens.get("eos_token", ""))
        self.end_ids = description.end_ids | ({end.id} if end else set())

        self._byte_level = "ByteLevel" in repr(self._tokenizer.decoder)
        # WordPiece marks every piece of a word but the first. The oldest BPE marks the last piece.
        self._continues: str | None = None
        if isinstance(self._tokenizer.decoder, tokenizers.decoders.WordPiece):
            self._continues = self._tokenizer.decoder.prefix
        self._space = getattr(self._tokenizer.decoder, "suffix", None) or "▁"
        # The tokens whose text needs no decoding. SentencePiece's non-special added tokens do need
        # it, since they encode spaces and bytes like its other tokens.
        self._literal = {
            token.id: text
            for text, token in self.added.items()
            if token.special or self._byte_level
        }
        self._tokenizer.add_tokens([tokenizers.AddedToken(_ANCHOR, normalized=False)])
        self._anchor = self._tokenizer.token_to_id(_ANCHOR)
        self._turn, self._encoding = threading.Condition(), 0

    @classmethod
    def from_gguf(cls, file: GgufFile) -> "HuggingFaceVocabulary":
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(file, Path(folder))
            return cls(Path(folder))

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        with self._mode(plain=False):
            return self._ids(text, add_start)

    def encode_plain(self, text: str, *, first: bool) -> list[int]:
        with self._mode(plain=True):
            ids = self._ids(text if first else _ANCHOR + text, add_start=False)
        return [token for token in ids if token != self._anchor]

    def piece(self, token: int) -> bytes:
        if token in self._literal:
            return self._literal[token].encode()
        text: str = (token != self._anchor and self._tokenizer.id_to_token(token)) or ""
        if self._byte_level:
            return text.translate(_BYTES).encode("latin-1", errors="replace")
        if byte := _BYTE_TOKEN.fullmatch(text):
            return bytes.fromhex(byte[1])
        if text and (prefix := self._continues):
            text = text.removeprefix(prefix) if text.startswith(prefix) else f" {text}"
        return text.replace(self._space, " ").encode()

    @contextlib.contextmanager
    def _mode(self, *, plain: bool) -> Iterator[None]:
        """Sets whether special tokens are encoded as plain text, for the duration of the block.

        That is a switch on the shared tokenizer, and a second tokenizer would double the memory. So
        threads encode concurrently only while they need the same setting.
        """
        tokenizer = self._tokenizer
        with self._turn:
            while tokenizer.encode_special_tokens != plain:
                if self._encoding:
                    self._turn.wait()
                else:
                    tokenizer.encode_special_tokens = plain
            self._encoding += 1
        try:
            yield
        finally:
            with self._turn:
                self._encoding -= 1
                self._turn.notify_all()

    def _ids(self, text: str, add_start: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL, so decoding goes on meanwhile.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_start)
        return list(encoding.ids)

    def _add_missing_tokens(self, description: TokenizerDescription) -> None:
        """Adds, as transformers does, the tokens that only tokenizer_config.json lists."""
        known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        for token in description.added_tokens:
            if token.content not in known:
                given = {k: v for k, v in msgspec.structs.asdict(token).items() if v is not None}
                self._tokenizer.add_tokens([tokenizers.AddedToken(**given)])
                known.add(token.content)
        named = [*description.named_tokens.values(), *description.other_special_tokens]
        self._tokenizer.add_special_tokens([text for text in named if text not in known])
