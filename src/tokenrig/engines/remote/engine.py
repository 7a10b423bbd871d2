"""The `openai` and `azure` engines, which serve a model of any server with OpenAI's API."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.chat_format.tool_formats import any_version
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.events import Event, Vectors
from tokenrig.core.large_requests import off_loop_if_large
from tokenrig.core.requests import Conversation, Embedding, Generation, Prompt
from tokenrig.engines.engine import EventStream, Launch
from tokenrig.engines.remote.connection import ConnectionPool, Upstream
from tokenrig.engines.remote.request import RemoteRequest
from tokenrig.engines.remote.settings import configured
from tokenrig.engines.remote.tool_prompt import ParsedStream, ToolPrompter
from tokenrig.engines.stream import Head
from tokenrig.protocol import urls
from tokenrig.protocol.upstream.bodies import Fields, embedding_body, generation_body
from tokenrig.protocol.upstream.embeddings import read_vectors
from tokenrig.protocol.upstream.failures import bad_reply
from tokenrig.protocol.upstream.negotiation import Negotiation, ProviderQuirks
from tokenrig.protocol.upstream.reader import ReplyReader
from tokenrig.protocol.upstream.refusal_fixes import NEWER_LIMIT, OLDER_LIMIT

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")

log = logging.getLogger("tokenrig")

# What was learnt of a remote is forgotten after so many seconds. Providers change, and a request
# may have passed at its second try by chance.
_MEMORY_S = 3600
# Each change is logged once. Clients influence the texts, so the set of them needs a bound.
_MAX_LOGGED = 64


class RemoteStream:
    """Reads the remote only on demand, so a slow client slows it and nothing piles up here."""

    _reader: ReplyReader

    def __init__(
        self,
        remote_request: RemoteRequest,
        request: Generation,
        pool: ConnectionPool,
        negotiation: Negotiation,
        on_taken: Callable[[Negotiation], None],
    ) -> None:
        """`on_taken` is called at the first events, since a refusal may follow a status of 200."""
        self._on_taken = on_taken
        self._negotiation = negotiation
        self._remote_request = remote_request
        self._request = request
        self._pool = pool
        self._first: list[Event] = []
        self._begun = False

    @property
    def head(self) -> Head:
        return Head(headers=self._remote_request.headers, unmet=self._negotiation.unmet)

    async def start(self) -> None:
        """A reply that comes whole is read here, so that an error in it still has its status."""
        if not (await self._open() and self._request.streamed):
            self._first = await anext(self)

    def __aiter__(self) -> "RemoteStream":
        return self

    async def __anext__(self) -> list[Event]:
        if self._first:
            first, self._first = self._first, []
            return first
        while True:
            reader = self._reader
            while not reader.ended:
                try:
                    events = reader.feed(await self._remote_request.read())
                except TokenrigError as error:
                    reader.ended, reader.error = True, error
                    break
                if events:
                    self._remote_request.release()
                    if not self._begun:
                        self._begun = True
                        self._on_taken(self._negotiation)
                    if reader.ended:
                        self.close()
                    return events
            if reader.error is None:
                raise StopAsyncIteration
            if self._begun:
                raise reader.error
            await self._remote_request.wait_to_retry(reader.error)
            await self._open()

    def close(self) -> None:
        self._remote_request.close(complete=self._reader.ended and self._reader.error is None)

    async def _open(self) -> bool:
        streamed = (await self._remote_request.open()).startswith(_STREAM_TYPES)
        secrets, most = self._pool.secrets, self._pool.upstream.event_bytes
        self._reader = ReplyReader(
            self._request, secrets, streamed=streamed, event_bytes=most, extras=True
        )
        return streamed


async def start(launch: Launch) -> "RemoteEngine":
    """Nothing is sent until there is a request."""
    settings = launch.settings
    upstream = configured(launch.name, settings, os.environ)
    if settings.tool_format == "auto":
        return RemoteEngine(upstream)
    format, opened = any_version(settings.tool_format), settings.reasoning_opened
    return ToolPromptEngine(upstream, ToolPrompter(launch.name, format, reasoning_opened=opened))


class RemoteEngine:
    """It must be used only on the event loop of its first request."""

    activity = None

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.info = EngineInfo(upstream.engine, upstream.task)
        self.pool = ConnectionPool(upstream)
        self._known = self._quirks = ProviderQuirks.of(
            upstream.address,
            upstream.model,
            upstream.reasoning_model,
            azure=upstream.engine == "azure",
        )
        self._forget_at = 0.0
        self._logged: set[str] = set()

    def resident_bytes(self) -> int:
        return 0

    def use_threads(self, count: int) -> None:
        pass

    async def generate(self, request: Generation) -> EventStream:
        route, body = await off_loop_if_large(lambda: generation_body(request, self.upstream.model))
        named_newer = request.newer_limit_name and route == urls.CHAT and OLDER_LIMIT in body
        if named_newer and self._known.both_limits:
            body[NEWER_LIMIT] = body.pop(OLDER_LIMIT)
        negotiation = await self._negotiation(route, body, request.preferences)
        with self._posting(route, negotiation, request.trace) as remote_request:
            stream = RemoteStream(remote_request, request, self.pool, negotiation, self._learn)
            await stream.start()
        return stream

    async def embed(self, request: Embedding) -> Vectors:
        body = await off_loop_if_large(lambda: embedding_body(request, self.upstream.model))
        negotiation = await self._negotiation(urls.EMBEDDINGS, body)
        with self._posting(urls.EMBEDDINGS, negotiation, request.trace) as remote_request:
            reply = await remote_request.whole()
        remote_request.close()
        vectors = read_vectors(reply, request, self.pool.secrets)
        self._learn(negotiation)
        return msgspec.structs.replace(vectors, headers=remote_request.headers)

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
        with contextlib.closing(
            RemoteRequest(self.pool, method, address.url(path), data, {})
        ) as sent:
            return await sent.whole()

    async def close(self, cause: TokenrigError | None = None) -> None:
        """What is in flight fails with `cause`, or else with `Unavailable`."""
        await self.pool.close(cause)

    async def _negotiation(
        self, route: str, body: Fields, preferences: tuple[str, ...] = ()
    ) -> Negotiation:
        if (now := time.monotonic()) >= self._forget_at:
            self._quirks, self._forget_at = self._known, now + _MEMORY_S
        return await off_loop_if_large(lambda: Negotiation(self._quirks, route, body, preferences))

    def _learn(self, negotiation: Negotiation) -> None:
        self._quirks = negotiation.learnt(self._quirks)
        level = logging.WARNING if negotiation.retries else logging.INFO
        for change in negotiation.changes:
            if change not in self._logged and len(self._logged) < _MAX_LOGGED:
                self._logged.add(change)
                log.log(level, "So that %s takes a request, %s.", self.upstream.name, change)

    @contextlib.contextmanager
    def _posting(
        self, route: str, negotiation: Negotiation, trace: Mapping[str, str]
    ) -> Iterator[RemoteRequest]:
        """Yields a request that the caller must close, unless an exception has closed it here."""

        async def respell(refusal: TokenrigError) -> bytes | TokenrigError:
            again = await off_loop_if_large(lambda: negotiation.retry_after(refusal))
            return _encode(negotiation.body) if again else negotiation.error

        url, body = self.upstream.address.url(route), negotiation.body
        remote_request = RemoteRequest(
            self.pool, "POST", url, _encode(body), trace, streamed="stream" in body, respell=respell
        )
        try:
            yield remote_request
        except BaseException:
            remote_request.close()
            raise

    def _no_tokenizer(self) -> InvalidInput:
        return InvalidInput(
            f"The {self.info.name} engine can't tokenize: OpenAI's API has no route for it. "
            "The usage in a reply counts its tokens.",
            param="model",
            code="unsupported_model",
        )


class ToolPromptEngine(RemoteEngine):
    """A remote with a `tool_format`: tools go into its prompt, and calls come from its text."""

    def __init__(self, upstream: Upstream, tool_prompter: ToolPrompter) -> None:
        super().__init__(upstream)
        self._tool_prompter = tool_prompter

    async def generate(self, request: Generation) -> EventStream:
        if not isinstance(chat := request.prompts[0], Conversation):
            return await super().generate(request)
        plain, expected = await off_loop_if_large(lambda: self._tool_prompter.plain(request, chat))
        return ParsedStream(await super().generate(plain), expected, request.choices, request.stop)


def _encode(body: Fields) -> bytes:
    try:
        return msgspec.json.encode(body)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"The request can't be written as JSON: {error}.") from None
