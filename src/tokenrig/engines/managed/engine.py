"""The `vllm` and `llama-server` engines."""

import asyncio
import contextlib
import logging
import math
import os
import re
import struct
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

from msgspec.structs import replace

from tokenrig.backends.engine_info import Activity, EngineInfo
from tokenrig.config.machine import has_gpu
from tokenrig.core.capabilities import check_dimensions
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Conversation, Embedding, Generation, Prompt, RawText, TokenIds
from tokenrig.engines.engine import EventStream, Launch, load_or_close
from tokenrig.engines.managed.chat_prompts import ChatPrompts, ProgramRequest
from tokenrig.engines.managed.client import OTHER_VERSION, Client
from tokenrig.engines.managed.command import (
    check_passed,
    find_program,
    inherited_environment,
)
from tokenrig.engines.managed.grammar_tree import choices_tree
from tokenrig.engines.managed.llama_server import LlamaServer
from tokenrig.engines.managed.program import LaunchPlan, Program, ProgramInfo
from tokenrig.engines.managed.program_process import ProcessSpec
from tokenrig.engines.managed.request import AdmissionQueue, ManagedRequest, PreparedPrompt
from tokenrig.engines.managed.special_tokens import without_separators
from tokenrig.engines.managed.supervisor import Supervisor
from tokenrig.engines.managed.vllm import Vllm
from tokenrig.engines.prepare import prepare_in_child
from tokenrig.models.sampling_defaults import read_recommended_sampling
from tokenrig.models.tokenizer import MOST_CHARACTERS_A_TOKEN, check_ids, empty_prompt, too_long
from tokenrig.protocol.upstream.bodies import Fields
from tokenrig.protocol.upstream.failures import bad_reply

_TOO_LONG = re.compile(r"too large to process|max(imum)? context (size|length)|context size")

log = logging.getLogger("tokenrig")

T = TypeVar("T")

_PROGRAMS: dict[str, type[Program]] = {kind.name: kind for kind in (LlamaServer, Vllm)}
# How long the headers of a reply wait for its first token. vLLM refuses a grammar only after its
# own headers, and a refusal should have its status.
_FIRST_TOKEN_WAIT_S = 5


def shortened(row: bytes, dimensions: int | None) -> bytes:
    """Cuts a vector to `dimensions`, which llama-server ignores and vLLM takes for few models."""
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
    """Rewords llama-server's error for a long input: a 500 that asks for a larger batch."""
    if error.status not in (400, 500) or not _TOO_LONG.search(error.message):
        return error
    return InvalidInput(
        f"This model's maximum context length is {context} tokens, and an input has more. "
        "Split it, or serve the model with a larger --context if it has one.",
        param="input",
        code="context_length_exceeded",
    )


async def start(launch: Launch) -> "ManagedEngine":
    settings, kind = launch.settings, _PROGRAMS[launch.settings.engine]
    # Refusals come before gigabytes are downloaded.
    check_passed(settings, kind.reserved, kind.key_variable)
    command = find_program(settings, kind.name, kind.install)
    program = kind(launch, await prepare_in_child(settings))
    environment = inherited_environment(os.environ, command[0])
    plan = await asyncio.to_thread(program.plan, command, has_gpu(environment | settings.env))
    await launch.claim(plan.memory, on_gpu=plan.on_gpu)
    spec = ProcessSpec(
        launch.name,
        settings,
        [*command, *plan.arguments, *settings.args],
        environment | plan.variables,
        kind,
    )
    engine = ManagedEngine(program, Supervisor(spec, launch.on_lost))
    await load_or_close(engine.load(plan), engine)
    return engine


class ManagedEngine:
    info: EngineInfo
    _program_info: ProgramInfo
    _admission: AdmissionQueue

    def __init__(self, program: Program, supervisor: Supervisor) -> None:
        self._program = program
        self._supervisor = supervisor
        self._slots = program.launch.settings.slots
        self._chats: ChatPrompts | None = None
        self._opening = asyncio.Lock()

    async def load(self, plan: LaunchPlan) -> None:
        program, launch = self._program, self._program.launch
        process = await self._supervisor.start()
        program_info = self._program_info = await self._parsed_answer(
            program.describe(process.client)
        )
        # Memory that is set aside is not resident until it is used.
        await launch.claim(max(plan.memory, self.resident_bytes()), on_gpu=plan.on_gpu)
        advised, skipped = await asyncio.to_thread(read_recommended_sampling, program.files)
        self._admission = AdmissionQueue(self._slots, program_info.cache_tokens)
        self.info = EngineInfo(
            program.name,
            plan.task,
            program_info.context,
            self._slots,
            program.files.weight_bytes,
            plan.on_gpu,
            program_info.cache_tokens,
            model_context=plan.model_context,
            advised_sampling=advised,
            skipped_sampling=skipped,
        )
        self._supervisor.watch()
        summary = f"{program.name}, {self._slots} slot(s), context {program_info.context}"
        for note in (*program.files.notes, summary):
            log.info("%s: %s", launch.name, note)

    @property
    def activity(self) -> Activity:
        return Activity(self._admission.running, self._admission.waiting, self._admission.held)

    def resident_bytes(self) -> int:
        return self._supervisor.resident_bytes()

    def use_threads(self, count: int) -> None:
        pass

    async def generate(self, request: Generation) -> EventStream:
        self._check_ids(request.logit_bias, "logit_bias")
        prepared = [await self._prepare(request, prompt) for prompt in request.prompts]
        managed = ManagedRequest(
            request, prepared, self._program, self._supervisor, self._admission
        )
        with contextlib.ExitStack() as failing:
            failing.callback(managed.stream.close)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if managed.is_queued else _FIRST_TOKEN_WAIT_S):
                    await managed.answered.wait()
            if managed.error is not None:
                raise managed.error
            failing.pop_all()
        return managed.stream

    async def embed(self, request: Embedding) -> Vectors:
        """A batch at a time, so that a long list shows progress and lets others in between."""
        for item in request.inputs:
            self._check_ids(item.ids if isinstance(item, TokenIds) else (), "input")
        rows, tokens = list[bytes](), 0
        for first in range(0, len(request.inputs), self._slots):
            inputs = request.inputs[first : first + self._slots]
            if self._program.vocabulary is not None:
                inputs = tuple([await self._as_ids(item) for item in inputs])
            batch = Embedding(inputs, trace=request.trace)
            async with (
                self._admission.reserve(0),
                self._supervisor.using(computing=True) as process,
            ):
                try:
                    answer = await process.client.embed(batch)
                except TokenrigError as error:
                    raise explained(error, self._program_info.context) from None
                process.note_progress()
            rows += (shortened(row, request.dimensions) for row in answer.rows)
            tokens += answer.input_tokens or 0
        return Vectors(rows, tokens or None)

    async def tokenize(
        self, prompt: Prompt, *, add_start: bool, request: Generation | None = None
    ) -> list[int]:
        translated = await self._translate(replace(request or Generation(()), prompts=(prompt,)))
        return await self._encode(translated, self._program.body(translated.request)[1], add_start)

    async def detokenize(self, tokens: tuple[int, ...]) -> str:
        self._check_ids(tokens, "tokens")
        return await self._ask(lambda client: self._program.decode(client, tokens))

    async def close(self) -> None:
        await self._supervisor.close()

    async def _as_ids(self, item: RawText | TokenIds) -> TokenIds:
        return TokenIds(
            tuple(await self._encode(ProgramRequest(Generation((item,))), {}, add_start=True))
        )

    async def _prepare(self, request: Generation, prompt: Prompt) -> PreparedPrompt:
        """The prompt is measured first, so that the limits are the same on every engine."""
        context = self._program_info.context
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        if (size := _characters(prompt)) > context * MOST_CHARACTERS_A_TOKEN:
            raise too_long(f"{size} characters", context - 1, param)
        program, translated = (
            self._program,
            await self._translate(replace(request, prompts=(prompt,))),
        )
        route, body = program.body(translated.request)
        tokens = await self._encode(translated, body, add_start=True)
        if not tokens:
            raise empty_prompt(param)
        if len(tokens) >= context + request.prompt_only:
            raise too_long(f"{len(tokens)} tokens", context - 1, param)
        wanted = request.sampling.max_tokens
        limit = 0 if request.prompt_only else min(wanted or context, context - len(tokens))
        body["max_tokens"] = limit
        if "prompt" in body:
            body["prompt"] = tokens
        stops = request.stop
        if program.names_stop and not (translated.parsing or request.tools or translated.reasons):
            stops = ()
        if stops:
            del body["stop"]
        if stops or translated.parsing:
            program.count_tokens(body)
        body |= translated.fields
        if translated.tree is not None:
            body |= await self._parsed_answer(program.constrain(self._compute, translated.tree))
        must_call = body.get("tool_choice", "auto") not in ("auto", "none")
        return PreparedPrompt(
            route, body, len(tokens), stops, translated.parsing, translated.joiner, must_call
        )

    async def _translate(self, request: Generation) -> ProgramRequest:
        if not isinstance(request.prompts[0], Conversation):
            return ProgramRequest(request, tree=choices_tree(request))
        async with self._opening:
            if self._chats is None:
                self._chats = await self._ask(
                    lambda client: ChatPrompts.open(self._program, client)
                )
        return await asyncio.to_thread(self._chats.translate, request)

    async def _encode(self, translated: ProgramRequest, body: Fields, add_start: bool) -> list[int]:
        prompt, add_start = translated.request.prompts[0], add_start and not translated.rendered
        if isinstance(prompt, TokenIds):
            self._check_ids(prompt.ids, "prompt")
            return list(prompt.ids)
        program, ask = self._program, self._ask
        if isinstance(prompt, RawText):
            tokens = await ask(lambda client: program.encode_text(client, prompt.text, add_start))
            if not translated.separator:
                return tokens
            separator = await ask(
                lambda client: program.encode_character(client, translated.separator)
            )
            return await asyncio.to_thread(without_separators, tokens, separator)
        return await ask(lambda client: program.encode_chat(client, body))

    async def _compute(self, path: str, body: Fields) -> Any:
        async with self._admission.reserve(2), self._supervisor.using(computing=True) as process:
            answer = await process.client.call("POST", path, body)
            process.note_progress()
        return answer

    async def _ask(self, question: Callable[[Client], Awaitable[T]]) -> T:
        return await self._supervisor.ask(lambda client: self._parsed_answer(question(client)))

    async def _parsed_answer(self, answer: Awaitable[T]) -> T:
        try:
            return await answer
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            fault = f"This {self._program.name} did not answer as expected ({error!r})."
            raise bad_reply(f"{fault} {OTHER_VERSION}") from None

    def _check_ids(self, tokens: Collection[int], param: str) -> None:
        if self._program_info.vocabulary_size is not None:
            check_ids(tokens, self._program_info.vocabulary_size, param)


def _characters(prompt: Prompt) -> int:
    if isinstance(prompt, Conversation):
        return sum(len(message.content) for message in prompt.messages)
    return len(prompt.text) if isinstance(prompt, RawText) else 0
