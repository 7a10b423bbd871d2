"""How the simulated server behaves."""

import msgspec

MOST_TOKENS = 1_000_000


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    ttft_s: float
    gap_s: float
    # For requests that name no length.
    tokens: int
    slots: int | None
    rpm: int | None
    tpm: int | None
