"""The `openai` and `azure` engines, and the way to any other server that speaks their API."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Conversation, Embedding, Generation, Prompt
from tokenrig.dialects.formats import any_version
from tokenrig.engines.engine import EngineInfo, EventStream, Launch
from tokenrig.engines.parsed import ParsedStream
from tokenrig.engines.remote.exchange import Exchange
from tokenrig.engines.remote.link import Link
from tokenrig.engines.remote.providers import OPENAI, configured
from tokenrig.engines.remote.stream import RemoteStream
from tokenrig.engines.remote.taught import Teacher
from tokenrig.engines.remote.upstream import Upstream
from tokenrig.wire import urls
from tokenrig.wire.upstream.bodies import Fields, embedding_body, generation_body
from tokenrig.wire.upstream.dialect import Dialect
from tokenrig.wire.upstream.failures import bad_reply
from tokenrig.wire.upstream.vectors import read_vectors


async def start(launch: Launch) -> "RemoteEngine":
    """Nothing is sent until there is a request."""
    settings = launch.settings
    upstream = configured(launch.name, settings, os.environ)
    if settings.tool_format == "auto":
        return RemoteEngine(upstream)
    format, opened = any_version(settings.tool_format), settings.reasoning_opened
    return TaughtEngine(upstream, Teacher(launch.name, format, reasoning_opened=opened))


class RemoteEngine:
    """It belongs to the event loop of its first request."""

    activity = None

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.info = EngineInfo(upstream.engine, upstream.task)
        self.link = Link(upstream)
        known = upstream.engine == "azure" or upstream.address.host == OPENAI.host
        self._dialect = Dialect.of(upstream.model, upstream.reasoning_model, both_limits=known)

    def resident_bytes(self) -> int:
        return 0

    def use_threads(self, count: int) -> None:
        pass

    async def generate(self, request: Generation) -> EventStream:
        route, body = generation_body(request, self.upstream.model)
        with self._posting(route, body, request.trace, request.newer_limit_name) as exchange:
            stream = RemoteStream(exchange, request, self.link)
            await stream.start()
        return stream

    async def embed(self, request: Embedding) -> Vectors:
        body = embedding_body(request, self.upstream.model)
        with self._posting(urls.EMBEDDINGS, body, request.trace) as exchange:
            reply = await exchange.whole()
        exchange.close()
        return read_vectors(reply, request, self.link.secrets)

    async def tokenize(
        self, prompt: Prompt, *, add_start: bool, request: Generation | None = None
    ) -> list[int]:
        raise self._no_tokenizer()

    async def detokenize(self, tokens: tuple[int, ...]) -> str:
        raise self._no_tokenizer()

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """`fetch` for a reply in JSON. An empty one gives None."""
        reply = await self.fetch(method, path, body)
        try:
            return msgspec.json.decode(reply) if reply.strip() else None
        except (ValueError, RecursionError):
            raise bad_reply(f"The answer of {self.upstream.name} is not JSON.") from None

    async def fetch(self, method: str, path: str, body: object = None) -> bytes:
        """Any other route, with the same retries and errors.

        `path` is already quoted. It is under the base ("models"), or at the root ("/health").
        """
        address = self.upstream.address
        if path.startswith("/"):
            # A proxy may serve the whole server under a prefix.
            root = address.base.removesuffix("/v1") if address.base.endswith("/v1") else ""
            address, path = msgspec.structs.replace(address, base=root), path[1:]
        data = None if body is None else msgspec.json.encode(body)
        with contextlib.closing(Exchange(self.link, method, address.url(path), data, {})) as sent:
            return await sent.whole()

    async def close(self, cause: TokenrigError | None = None) -> None:
        """What is in flight fails with `cause`, or else with `Unavailable`."""
        await self.link.close(cause)

    @contextlib.contextmanager
    def _posting(
        self, route: str, body: Fields, trace: Mapping[str, str], newer_limit_name: bool = False
    ) -> Iterator[Exchange]:
        """A failure closes the exchange. A success keeps the spelling that led to it."""
        first = dialect = self._dialect

        def spelt() -> Fields:
            return dialect.spell(route, body, newer_limit_name=newer_limit_name)

        def respell(refusal: TokenrigError) -> bytes | None:
            nonlocal dialect
            if (other := dialect.after(spelt(), refusal)) is None:
                return None
            dialect = other
            return _encode(spelt())

        url, streamed = self.upstream.address.url(route), "stream" in body
        exchange = Exchange(
            self.link, "POST", url, _encode(spelt()), trace, streamed=streamed, respell=respell
        )
        try:
            yield exchange
        except BaseException:
            exchange.close()
            raise
        if dialect is not first:
            self._dialect = dialect

    def _no_tokenizer(self) -> InvalidInput:
        return InvalidInput(
            f"The {self.info.name} engine can't tokenize: OpenAI's API has no route for it. "
            "The usage in a reply counts its tokens.",
            param="model",
            code="unsupported_model",
        )


class TaughtEngine(RemoteEngine):
    """A remote with a `tool_format`."""

    def __init__(self, upstream: Upstream, teacher: Teacher) -> None:
        super().__init__(upstream)
        self._teacher = teacher

    async def generate(self, request: Generation) -> EventStream:
        if not isinstance(chat := request.prompts[0], Conversation):
            return await super().generate(request)
        plain, expected = self._teacher.plain(request, chat)
        return ParsedStream(await super().generate(plain), expected, request.choices, request.stop)


def _encode(body: Fields) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The request can't be written as JSON: {error}.") from None
