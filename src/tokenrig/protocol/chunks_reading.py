"""What reads a reply as chunks, whichever API it is in."""

from typing import Annotated, Any

import msgspec

from tokenrig.protocol.chunks import Chunk, read_chunk

Count = Annotated[int, msgspec.Meta(ge=-(2**53), le=2**53)] | None
NOTHING = Chunk()
BLANK = Chunk(blank=True)
WITHHELD = Chunk(reasoning_withheld=True)
# A tokenrig server's reply has this header if a fallback made it.
FALLBACK_HEADER = "x-tokenrig-fallback"


class ChunkReader:
    """For one reply, of chat or text completions. The other APIs' readers derive from it."""

    # The event without which a stream is not whole, in an API that has no `[DONE]`.
    last_event: str | None = None
    ended = False
    _begun = False

    def read(self, data: bytes) -> Chunk:
        """`data` is the data of one event other than `[DONE]`, or the body of a reply."""
        chunk = read_chunk(data, begun=self._begun)
        self._begun = self._begun or bool(chunk.text or chunk.reasoning or chunk.tool_calls)
        return chunk


class Typed(msgspec.Struct):
    """An event or a whole reply, of an API whose events name their type."""

    type: str = ""
    object: Any = None
    error: Any = None
    timings: Any = None
    model: Any = None

    @property
    def is_error(self) -> bool:
        return bool(self.error) or self.type == "error" or self.object == "error"


def counted(count: int | None) -> int | None:
    return None if count is None or count < 0 else count
