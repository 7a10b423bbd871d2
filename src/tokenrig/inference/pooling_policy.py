"""Which inputs share the next forward pass."""

from collections.abc import Iterable, Iterator

# Padding that costs less than another pass would: so many tokens, and a share of the real ones.
_FREE_PADDING, _PADDING_SHARE = 32, 0.2


def fill_pass(
    requests: Iterable[Iterable[int]], *, slots: int, batch_tokens: int, pads: bool
) -> Iterator[int]:
    """How many of its next inputs each request gives, from their lengths. It may end early.

    The first request's first input always goes, however long.
    """
    count = total = longest = 0
    for lengths in requests:
        before = count
        for length in lengths:
            real = total + length
            cost = max(longest, length) * (count + 1) if pads else real
            wasteful = cost - real > _FREE_PADDING + _PADDING_SHARE * real
            if count and (count == slots or cost > batch_tokens or wasteful):
                break
            count, total, longest = count + 1, real, max(longest, length)
        yield count - before
        if count == slots or total >= batch_tokens:
            return
