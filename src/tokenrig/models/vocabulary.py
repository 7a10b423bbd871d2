"""What the rest of the system needs from a tokenizer, whichever library is behind it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole, before the text around it is split."""

    id: int
    special: bool
    strips_left: bool = False
    strips_right: bool = False


class Vocabulary(Protocol):
    size: int
    added: Mapping[str, AddedToken]
    end_ids: frozenset[int]
    named_tokens: Mapping[str, str]
    chat_template: str | None
    # The template named tool_use, if the model has one beside its usual one.
    tool_template: str | None

    def encode(self, text: str, *, add_start: bool) -> list[int]:
        """Tokenizes `text`, and recognises special tokens in it.

        `add_start` adds the tokens that the model expects around a text, such as BOS.
        """

    def encode_plain(self, text: str, *, first: bool) -> list[int]:
        """Tokenizes `text`, and treats special tokens in it as plain text.

        Unless `first` is set, it is tokenized as if it followed a special token.
        """

    def piece(self, token: int) -> bytes:
        """The token's bytes, which need not be whole characters. Empty for an unassigned id."""
