"""A guess at what each replica has cached. The server has no tokenizer, so it goes by text."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from tokenrig.core.requests import Generation, RawText, TokenIds

CHARACTERS_A_TOKEN = 4
_BLOCK = 128
# Hashing pauses every stream, and this much is enough to tell conversations apart.
_MOST_BLOCKS = 2048
# What a template puts around a message.
_FRAME = 16


class Block(NamedTuple):
    # Of the prompt from its start to this block's end.
    digest: int
    # Characters in this block, and up to its end.
    size: int
    end: int


def blocks_of(request: Generation) -> list[Block]:
    """Of its first prompt. Two prompts share the blocks that lie within their common prefix."""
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
        """Characters, from the start."""
        count = bisect.bisect_left(blocks, True, key=lambda block: block.digest not in self._sizes)
        return blocks[count - 1].end if count else 0

    def add(self, blocks: Sequence[Block]) -> None:
        # Backwards, so that no block is forgotten before those that follow it.
        for digest, size, _ in reversed(blocks):
            self._room += self._sizes.pop(digest, 0) - size
            self._sizes[digest] = size
        while self._room < 0:
            self._room += self._sizes.popitem(last=False)[1]
