"""Which replica takes a request, by load and cached prefix, and when a lost one restarts."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tokenrig.core.requests import Generation, RawText, TokenIds

# Computing this many characters again is taken to cost as much as one more sequence beside it.
_CHARACTERS_A_SEQUENCE = 1024
# However long a prefix is, a popular one must spill over to the other replicas.
MOST_AHEAD = 4
_LONGEST_PAUSE_S = 30

CHARACTERS_A_TOKEN = 4
_BLOCK = 128
# Hashing pauses every stream, and this much is enough to tell conversations apart.
_MOST_BLOCKS = 2048
# What a template puts around a message.
_FRAME = 16


class Offer(NamedTuple):
    """A replica that is serving, as one request finds it."""

    # Sequences that it has been given and has not finished.
    load: int
    slots: int
    # Characters at the start of the prompt that it is thought to have in its cache.
    held: int = 0
    # Higher if it was chosen more recently.
    turn: int = 0


def choose(offers: Sequence[Offer]) -> int:
    """The index of the least loaded, unless one that is a little busier holds more of the prompt.

    No request waits for a slot while the least loaded has one free. Equals take turns.
    """
    least = min(offers, key=lambda offer: (offer.load, -offer.held))

    def is_worth_it(offer: Offer) -> bool:
        if offer.load > least.load and offer.load >= offer.slots and least.load < least.slots:
            return False
        saved = (offer.held - least.held) // _CHARACTERS_A_SEQUENCE
        return offer.load - least.load <= min(saved, MOST_AHEAD)

    worthy = (index for index, offer in enumerate(offers) if is_worth_it(offer))
    return min(worthy, key=lambda i: (-offers[i].held, offers[i].load, offers[i].turn))


def pause_s(failures: int) -> float:
    """Returns the back-off before a restart, after that many losses or failed starts in a row."""
    return 0 if failures <= 1 else min(1 << min(failures - 2, 16), _LONGEST_PAUSE_S)


class Block(NamedTuple):
    # The hash of the prompt from its start to this block's end.
    digest: int
    # Characters in this block, and up to its end.
    size: int
    end: int


def blocks_of(request: Generation) -> list[Block]:
    """Splits the first prompt into hashed blocks. Prompts share the blocks of a common prefix."""
    blocks, digest, end = [], 0, 0
    for piece, size in itertools.islice(_pieces(request), _MOST_BLOCKS):
        digest, end = hash((digest, piece)), end + size
        blocks.append(Block(digest, size, end))
    return blocks


def _pieces(request: Generation) -> Iterator[tuple[Hashable, int]]:
    prompt = request.prompts[0]
    if isinstance(prompt, RawText):
        yield from _cut(prompt.text)
    elif isinstance(prompt, TokenIds):
        yield from _cut(prompt.ids, CHARACTERS_A_TOKEN)
    else:
        # Templates put tools near the start, so other tools are another prefix.
        for tool in request.tools:
            yield from _cut(repr(tool))
        for message in prompt.messages:
            yield message.role, _FRAME
            yield from _cut(message.content)
            for call in message.tool_calls:
                yield from _cut(call.name + call.arguments)


def _cut(whole: str | tuple[int, ...], width: int = 1) -> Iterator[tuple[Hashable, int]]:
    step = _BLOCK // width
    for start in range(0, len(whole), step):
        piece = whole[start : start + step]
        yield piece, width * len(piece)


class Prefixes:
    """The blocks that one worker was given most recently, up to `capacity` characters."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._sizes: OrderedDict[int, int] = OrderedDict()

    def held(self, blocks: Sequence[Block]) -> int:
        """Returns the length in characters of the prompt's prefix that the worker is thought to
        have.
        """
        count = bisect.bisect_left(blocks, True, key=lambda block: block.digest not in self._sizes)
        return blocks[count - 1].end if count else 0

    def add(self, blocks: Sequence[Block]) -> None:
        # Backwards, so that no block is forgotten before those that follow it.
        for digest, size, _ in reversed(blocks):
            self._room += self._sizes.pop(digest, 0) - size
            self._sizes[digest] = size
        while self._room < 0:
            self._room += self._sizes.popitem(last=False)[1]
