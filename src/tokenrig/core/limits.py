"""Bounds on what one client can ask of the server: the `[limits]` table of the configuration."""

from typing import Annotated

import msgspec

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    body_bytes: Positive = 32 * 2**20
    # The ceiling keeps everything that walks a request recursively inside Python's stack.
    json_depth: Annotated[int, msgspec.Meta(ge=1, le=256)] = 64
    choices: Positive = 128
    # Prompts times `n`, for a text completion with several prompts.
    total_choices: Positive = 2048
    stop_strings: Count = 16
    top_logprobs: Count = 20
    tools: Count = 1024
    embedding_inputs: Positive = 2048
    # In characters for /tokenize, and in tokens for /detokenize. Other long prompts wait while
    # either one runs.
    tokenize_length: Positive = 2**22
    waiting_requests: Count = 1024
    # The number of strings, keys, arrays and objects in a body. Every stream waits while they are
    # parsed.
    json_items: Positive = 2**20
    # The request line and headers.
    header_bytes: Positive = 2**16
    # The bytes that all requests together may hold, as estimated in `request_memory.py`.
    request_memory: Positive = 2 * 2**30
    # How long a client may take to send its headers, or go without sending or reading.
    client_seconds: Annotated[float, msgspec.Meta(gt=0, le=10**9)] = 120
