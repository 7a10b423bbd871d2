"""How one reply is fetched from a program, and how much of its cache that may take."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any, Literal

import msgspec

from tokenrig.core.errors import Overloaded, TokenrigError
from tokenrig.engines.managed.client import OTHER_VERSION, Client
from tokenrig.engines.managed.gbnf import remainder
from tokenrig.protocol import sse
from tokenrig.protocol.upstream.bodies import Fields
from tokenrig.protocol.upstream.failures import bad_reply, read_error

# Gives the tokens of a text that stands in the middle of a prompt.
Encode = Callable[[Client, str], Awaitable[list[int]]]

_OVERFLOW = "Context size has been exceeded"
_MAX_OVERFLOWS = 3


class Reply:
    """A reply that is fetched with one request."""

    def __init__(self, route: str, body: Fields, cache_tokens: int) -> None:
        self._route = route
        self._body = body
        # The most cache tokens that its next request can take.
        self.cache_tokens = cache_tokens

    async def chunks(self, client: Client, trace: Mapping[str, str]) -> AsyncGenerator[bytes]:
        """The chunks of its next request, in OpenAI's format. The reply's last one is empty."""
        async with contextlib.aclosing(client.chunks(self._route, self._body, trace)) as chunks:
            async for chunk in chunks:
                yield chunk
        yield b""


class _Timings(msgspec.Struct):
    cache_n: int | None = None


class _Chunk(msgspec.Struct):
    content: str = ""
    # A token that ends in the middle of a character gets no chunk, and is only counted.
    tokens: list[int] = []
    tokens_predicted: int = 0
    completion_probabilities: msgspec.Raw = msgspec.Raw(b"null")
    timings: _Timings | None = None
    stop: bool = False
    stop_type: Literal["none", "eos", "word", "limit"] = "none"
    error: Any = None


_DECODER = msgspec.json.Decoder(_Chunk)


class ReplyInParts(Reply):
    """Fetched from llama-server's own completion route, which tells the ids of its tokens.

    When its cache overflows, llama-server fails every request in progress. Keeping room for the
    longest reply possible would serve one user at a time. So a request asks for no more than room
    was kept for, and the next one continues the reply, from the cache if that still holds it.
    """

    def __init__(self, body: Fields, first_part: int, encode: Encode) -> None:
        self._limit: int = body["max_tokens"]
        self._first_part = first_part
        self._encode = encode
        # The reply so far. A string stands for tokens whose ids were not told.
        self._pieces: list[int | str] = []
        self._texts: list[str] = []
        self._written = 0
        self._cached: int | None = None
        self._overflows = 0
        super().__init__("/completion", body, len(body["prompt"]) + self._next_part())

    async def chunks(self, client: Client, trace: Mapping[str, str]) -> AsyncGenerator[bytes]:
        body = await self._next_body(client)
        try:
            async with contextlib.aclosing(self._part(client, body, trace)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except TokenrigError as error:
            # The room of a cancelled request is given away before llama-server has freed it.
            self._overflows += 1
            if not _is_overflow(error) or self._overflows > _MAX_OVERFLOWS:
                raise
        self.cache_tokens = len(self._body["prompt"]) + self._written + self._next_part()

    def _next_part(self) -> int:
        """Each part doubles the reply, so the work stays linear even if the cache never matches."""
        return min(max(self._first_part, self._written), self._limit - self._written)

    async def _next_body(self, client: Client) -> Fields:
        body: Fields = self._body | {"timings_per_token": True}
        # Its last chunk would otherwise repeat the whole prompt and grammar.
        body["response_fields"] = _Chunk.__struct_fields__
        if "logprobs" in body:
            body["n_probs"] = body.pop("logprobs")
        if self._written:
            texts = {piece for piece in self._pieces if isinstance(piece, str)}
            spelt = {text: await self._encode(client, text) for text in texts}
            rows = (spelt[piece] if isinstance(piece, str) else [piece] for piece in self._pieces)
            self._pieces = [token for row in rows for token in row]
            body["prompt"] = [*body["prompt"], *self._pieces]
            if "seed" in body:
                body["seed"] += self._written
            if "grammar" in body:
                text = "".join(self._texts)
                body["grammar"] = await asyncio.to_thread(remainder, body["grammar"], text)
        # Text that was tokenized again can have more tokens than the model wrote.
        room = self.cache_tokens - len(body["prompt"])
        body["max_tokens"] = max(min(self._next_part(), room), 1)
        return body

    async def _part(
        self, client: Client, body: Fields, trace: Mapping[str, str]
    ) -> AsyncGenerator[bytes]:
        before = self._written
        # The tokens that have shown no text yet, or None if one of them was not told. It holds
        # back what may begin a stop string, and that is lost at the part's end and written again.
        unshown: list[int] | None = []
        async with contextlib.aclosing(client.chunks(self._route, body, trace)) as chunks:
            async for data in chunks:
                chunk = _decoded(data, client)
                if chunk.timings is not None and not before:
                    self._cached = chunk.timings.cache_n
                count = before + chunk.tokens_predicted - self._written
                self._written += count
                if unshown is not None:
                    unshown = unshown + chunk.tokens if len(chunk.tokens) == count else None
                if chunk.content:
                    self._pieces += unshown or [chunk.content]
                    self._texts.append(chunk.content)
                    unshown = []
                if chunk.content or not chunk.stop:
                    logprobs = {"content": chunk.completion_probabilities}
                    yield self._openai({"text": chunk.content, "logprobs": logprobs})
                if chunk.stop:
                    cut = chunk.stop_type == "limit"
                    filled = chunk.tokens_predicted >= body["max_tokens"]
                    if not (cut and filled and self._written < self._limit):
                        yield self._openai({"finish_reason": "length" if cut else "stop"})
                        yield self._usage()
                        yield sse.DONE
                    return
        yield b""

    def _openai(self, choice: Fields) -> bytes:
        timings = {"predicted_n": self._written, "cache_n": self._cached}
        return msgspec.json.encode({"choices": [choice], "timings": timings})

    def _usage(self) -> bytes:
        usage = {
            "prompt_tokens": len(self._body["prompt"]),
            "completion_tokens": self._written,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
        return msgspec.json.encode({"usage": usage})


def explained(error: TokenrigError) -> TokenrigError:
    if not _is_overflow(error):
        return error
    return Overloaded("llama-server's cache overflowed. Try again, or raise cache_tokens.")


def _is_overflow(error: TokenrigError) -> bool:
    return error.status == 500 and _OVERFLOW in error.message


def _decoded(data: bytes, client: Client) -> _Chunk:
    try:
        chunk = _DECODER.decode(data)
    except msgspec.DecodeError as error:
        fault = f"This llama-server did not answer as expected ({error})."
        raise bad_reply(f"{fault} {OTHER_VERSION}") from None
    if chunk.error is not None:
        raise read_error(None, data, client.pool.secrets)
    return chunk
