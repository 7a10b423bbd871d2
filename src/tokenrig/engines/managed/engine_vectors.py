"""Embeddings from a program, as a local engine gives them."""

import math
import re
import struct

from tokenrig.core.capabilities import check_dimensions
from tokenrig.core.errors import InvalidInput, TokenrigError

_TOO_LONG = re.compile(r"too large to process|max(imum)? context (size|length)|context size")


def shortened(row: bytes, dimensions: int | None) -> bytes:
    """llama-server ignores `dimensions`, and vLLM takes it only for some models."""
    width = len(row) // 4
    if dimensions is None or dimensions == width:
        return row
    check_dimensions(dimensions, width)
    whole = struct.unpack(f"<{width}f", row)
    kept = whole[:dimensions]
    normalized = math.isclose(math.hypot(*whole), 1, abs_tol=0.01)
    length = (math.hypot(*kept) or 1) if normalized else 1
    return struct.pack(f"<{dimensions}f", *(value / length for value in kept))


def explained(error: TokenrigError, context: int) -> TokenrigError:
    """llama-server's own words for a long input are a 500 that asks for a larger batch."""
    if error.status not in (400, 500) or not _TOO_LONG.search(error.message):
        return error
    return InvalidInput(
        f"This model's maximum context length is {context} tokens, and an input has more. "
        "Split it, or serve the model with a larger --context if it has one.",
        param="input",
        code="context_length_exceeded",
    )
