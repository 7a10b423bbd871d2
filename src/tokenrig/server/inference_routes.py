"""The inference routes: chat, completions, responses, messages, embeddings and tokenizing."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tokenrig.config.settings import Settings
from tokenrig.core.errors import OF_THE_REQUEST, TokenrigError
from tokenrig.core.large_requests import off_loop_if_large
from tokenrig.core.request_memory import CURRENT, token_weight
from tokenrig.core.requests import Generation, Prompt, RawText, TokenIds
from tokenrig.protocol.anthropic.reply import (
    MessagesEncoder,
    MessagesError,
    MessagesEvent,
    MessagesReply,
    TokenCounted,
)
from tokenrig.protocol.anthropic.request import MessagesRequest
from tokenrig.protocol.chat import ChatChoice, ChatChunkChoice, ChatRequest, chat_encoder
from tokenrig.protocol.completions import CompletionEncoder, CompletionRequest, TextChoice
from tokenrig.protocol.embeddings import EmbeddingList, EmbeddingRequest, encode_vectors
from tokenrig.protocol.options import GenerationBody, SampledBody, check_limit
from tokenrig.protocol.replies import Completion, Encoder
from tokenrig.protocol.responses.encoder import ResponseEncoder
from tokenrig.protocol.responses.request import ResponseRequest
from tokenrig.protocol.responses.shapes import ResponseEvent, ResponseObject
from tokenrig.protocol.tokens import Detokenized, DetokenizeRequest, Tokenized, TokenizeRequest
from tokenrig.runtime.runtime import Answer, Runtime
from tokenrig.server.body_reader import BodyReader
from tokenrig.server.endpoint import Endpoint
from tokenrig.server.request_record import RequestRecord, record_of
from tokenrig.server.responses import (
    MESSAGES_PATH,
    DeferredResponse,
    StreamedResponse,
    WholeResponse,
    json_response,
    piecewise_response,
    with_headers,
)

# The memory of a waiting choice: its sampler and parser, or its task for a managed program.
_CHOICE_BYTES = 8192
# An estimate for English. If it is too high, the reply's memory is still charged as it comes.
_BYTES_A_TOKEN = 4

log = logging.getLogger("tokenrig")

T = TypeVar("T")

B = TypeVar("B", bound=SampledBody)


def reserve_choices(request: Generation) -> None:
    memory = CURRENT.get()
    if request.choices > 1:
        # Each has a copy of the grammar, which is about as large as its schemas.
        grammar = len(
            msgspec.json.encode((request.tools, request.response_format, request.allowed_replies))
        )
        memory.take((request.choices - 1) * (_CHOICE_BYTES + grammar), "Ask for fewer choices")
    if request.echo and request.top_logprobs is not None:
        # A prompt's scores cost no work for its later choices, so they would all come at once.
        tokens = request.n * sum(map(_tokens_in, request.prompts))
        remedy = "Echo fewer prompts or choices, with fewer logprobs"
        memory.check(tokens * token_weight(request.top_logprobs), remedy)


def _tokens_in(prompt: Prompt) -> int:
    if isinstance(prompt, RawText):
        return len(prompt.text.encode()) // _BYTES_A_TOKEN
    return len(prompt.ids) if isinstance(prompt, TokenIds) else 0


class DroppedOptions:
    """Retries a request without the optional preferences that its model refuses, and logs them."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    async def attempt(
        self,
        work: Callable[[Generation], Awaitable[T]],
        model: str,
        body: SampledBody,
        request: Generation,
    ) -> T:
        """Only the model knows which of the body's preferences it lacks, so each is tried first."""
        dropped = body.left_out()
        while True:
            try:
                result = await work(request)
                break
            except TokenrigError as error:
                said = f"{error.param} {error.message}" if error.status in OF_THE_REQUEST else ""
                asked = (name for name in body.preferences if getattr(request, name) is not None)
                if (refused := next((name for name in asked if name in said), None)) is None:
                    body.translate(error)
                    raise
                request = msgspec.structs.replace(request, **{refused: None})
                dropped = [*dropped, f"the {refused.replace('_', ' ')}"]
        for what in dropped:
            if (model, what) not in self._logged:
                self._logged.add((model, what))
                log.warning("%s answers without %s that requests ask for.", model, what)
        return result


class InferenceRoutes:
    def __init__(self, runtime: Runtime, settings: Settings, reader: BodyReader) -> None:
        self._runtime = runtime
        self._settings = settings
        self._read = reader.read
        self._dropped_options = DroppedOptions()

    def endpoints(self) -> list[Endpoint]:
        chat, chat_chunk = Completion[ChatChoice], Completion[ChatChunkChoice]
        text = Completion[TextChoice]
        anthropic = partial(Endpoint, body=MessagesRequest, error=MessagesError)
        return [
            Endpoint("/v1/chat/completions", self.chat, chat, ChatRequest, chat_chunk),
            Endpoint("/v1/completions", self.complete, text, CompletionRequest, text),
            Endpoint("/v1/responses", self.respond, ResponseObject, ResponseRequest, ResponseEvent),
            anthropic(MESSAGES_PATH, self.message, MessagesReply, chunk=MessagesEvent),
            anthropic(f"{MESSAGES_PATH}/count_tokens", self.count_tokens, TokenCounted),
            Endpoint("/v1/embeddings", self.embed, EmbeddingList, EmbeddingRequest),
            Endpoint("/tokenize", self.tokenize, Tokenized, TokenizeRequest),
            Endpoint("/detokenize", self.detokenize, Detokenized, DetokenizeRequest),
        ]

    async def chat(self, request: Request) -> Response:
        """Reply to a conversation."""
        return await self._generate(request, ChatRequest, _with_usage(chat_encoder))

    async def complete(self, request: Request) -> Response:
        """Continue one or more texts."""
        return await self._generate(request, CompletionRequest, _with_usage(CompletionEncoder))

    async def respond(self, request: Request) -> Response:
        """Reply to input items, as OpenAI's Responses API does. Nothing is stored."""
        return await self._generate(request, ResponseRequest, ResponseEncoder)

    async def message(self, request: Request) -> Response:
        """Reply to a conversation, as Anthropic's Messages API does."""
        return await self._generate(
            request, MessagesRequest, lambda model, asked, _: MessagesEncoder(model, asked)
        )

    async def count_tokens(self, request: Request) -> Response:
        """Count the tokens that a request to /v1/messages would be read as."""
        body, _ = await self._read(request, MessagesRequest)
        limits = self._settings.limits
        asked = await off_loop_if_large(lambda: body.counted(limits))
        name, _record = self._resolve(request, body.model)
        size = await off_loop_if_large(lambda: len(msgspec.json.encode(asked)))
        check_limit("messages", size, limits, "tokenize_length")

        async def count(asked: Generation) -> Response:
            tokens, _ = await self._runtime.tokenize(name, asked, add_start=True)
            return json_response(TokenCounted(len(tokens)))

        return DeferredResponse(partial(self._dropped_options.attempt, count, name, body, asked))

    async def embed(self, request: Request) -> Response:
        """Give a vector for each text."""
        body, extra = await self._read(request, EmbeddingRequest)
        name, record = self._resolve(request, body.model)
        embedding = await off_loop_if_large(lambda: body.embedding(self._settings.limits, extra))
        record.prompts = embedding.inputs

        async def embed() -> Response:
            traced = msgspec.structs.replace(embedding, trace=record.trace)
            served, vectors = await self._runtime.embed(name, traced)
            CURRENT.get().take(sum(map(len, vectors.rows)), "Send fewer inputs")
            record.embedded(served, vectors)
            shown = record.fallback or body.model or name
            response = piecewise_response(encode_vectors(shown, vectors, body.encoding_format))
            return with_headers(response, vectors.headers)

        return DeferredResponse(embed)

    async def tokenize(self, request: Request) -> Response:
        """Give the token ids that a prompt or a conversation would be read as."""
        body, _ = await self._read(request, TokenizeRequest)
        asked = await off_loop_if_large(lambda: body.generation(self._settings.limits))
        add_start = body.add_special_tokens
        name, _record = self._resolve(request, body.model)

        async def tokenize() -> Response:
            tokens, context = await self._runtime.tokenize(name, asked, add_start=add_start)
            return json_response(Tokenized(tokens, len(tokens), context))

        return DeferredResponse(tokenize)

    async def detokenize(self, request: Request) -> Response:
        """Give the text of token ids."""
        body, _ = await self._read(request, DetokenizeRequest)
        check_limit("tokens", len(body.tokens), self._settings.limits, "tokenize_length")
        name, _record = self._resolve(request, body.model)

        async def detokenize() -> Response:
            return json_response(Detokenized(await self._runtime.detokenize(name, body.tokens)))

        return DeferredResponse(detokenize)

    def _resolve(self, request: Request, model: str | None) -> tuple[str, RequestRecord]:
        record = record_of(request.scope)
        record.model = self._runtime.model_registry.resolve(model)
        return record.model, record

    async def _generate(
        self, request: Request, shape: type[B], encoding: Callable[[str, Generation, B], Encoder]
    ) -> Response:
        body, extra = await self._read(request, shape)
        name, record = self._resolve(request, body.model)
        limits = self._settings.limits
        generation = await off_loop_if_large(lambda: body.generation(limits, extra))
        generation = msgspec.structs.replace(generation, trace=record.trace)
        record.prompts = generation.prompts
        reserve_choices(generation)
        encoder = await off_loop_if_large(lambda: encoding(body.model or name, generation, body))

        async def generate(asked: Generation) -> Answer:
            answer = await self._runtime.generate(name, asked)
            record.answering(answer.model, timed=body.stream or answer.always_streams)
            met = msgspec.structs.replace(asked, **dict.fromkeys(answer.head.unmet))
            encoder.model, encoder.request = record.fallback or encoder.model, met
            return answer

        start = partial(self._dropped_options.attempt, generate, name, body, generation)
        if body.stream:
            return StreamedResponse(start, encoder, self._settings.server.keepalive)
        return WholeResponse(start, encoder)


def _with_usage(
    encoding: Callable[..., Encoder],
) -> Callable[[str, Generation, GenerationBody], Encoder]:
    return lambda model, asked, body: encoding(model, asked, include_usage=body.include_usage)
