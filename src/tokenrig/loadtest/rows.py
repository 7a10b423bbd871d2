"""The common form of prompts from any source: a dataset, a trace, one text or random words."""

from typing import Any, Literal

import msgspec

Endpoint = Literal["chat", "completions", "embeddings", "responses", "messages"]
# The endpoints that take a conversation.
CONVERSING: tuple[Endpoint, ...] = ("chat", "responses", "messages")

# The tokens that one of a trace's `hash_ids` stands for, unless the trace shows otherwise.
BLOCK_TOKENS = 512


class Turn(msgspec.Struct, frozen=True, array_like=True):
    """One request. Its messages follow those of earlier turns, and the server's replies to them."""

    # In OpenAI's format. For completions and embeddings: user or system messages of plain text.
    messages: list[dict[str, Any]] = []
    max_tokens: int | None = None
    # For a trace that holds lengths and no text: a synthetic prompt of this length is sent.
    input_tokens: int | None = None
    # Synthetic prompts share a prefix for as long as their block ids are the same.
    blocks: tuple[int, ...] = ()
    block_tokens: int = BLOCK_TOKENS


class Row(msgspec.Struct, frozen=True, array_like=True):
    """A single request, or a conversation."""

    turns: tuple[Turn, ...]
    # More fields for each request, such as `tools`. A `prompt` or `input` that is not plain text
    # goes here, with a turn that has no messages. Never `model`, `stream` or a token limit.
    fields: dict[str, Any] = {}
    # In a trace: when to send it, in seconds from any origin.
    at_s: float | None = None
