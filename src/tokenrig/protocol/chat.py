"""`/v1/chat/completions`: its request, and its reply."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import (
    Event,
    Extras,
    Finish,
    FinishReason,
    Logprobs,
    Reasoning,
    Text,
    TokenLogprob,
    ToolCallArguments,
    ToolCallStart,
)
from tokenrig.core.limits import Limits
from tokenrig.core.reply import Choice
from tokenrig.core.requests import Generation, NamedTool, TokenCount, Tool
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.messages import (
    ChatMessages,
    FunctionChoice,
    Functions,
    TemplateOptions,
    conversation,
    mixed,
    passed_on,
    read_function_choice,
)
from tokenrig.protocol.options import PICK_YOURSELF, UNSUPPORTED, Count, GenerationBody, check_limit
from tokenrig.protocol.replies import Piece, ReplyEncoder, with_fields
from tokenrig.protocol.response_format import ResponseFormat, read_format
from tokenrig.protocol.tools import (
    CalledFunction,
    FunctionTool,
    GivenChoice,
    RepliedCall,
    allowed_tools,
    read_choice,
    read_tools,
)


class ChatRequest(GenerationBody, kw_only=True, frozen=True):
    unsupported: ClassVar = UNSUPPORTED | {
        "best_of": Unsupported(PICK_YOURSELF, (1,)),
        "suffix": Unsupported("Use /v1/completions.", ("",)),
        "echo": Unsupported("Use /v1/completions.", (False,)),
    }

    messages: ChatMessages
    max_tokens: Annotated[TokenCount, Meta(description="Cut to fit the context.")] | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    chat_template_kwargs: TemplateOptions = {}
    tools: tuple[FunctionTool, ...] = ()
    tool_choice: GivenChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: Functions = ()
    function_call: FunctionChoice | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    verbosity: str = "medium"

    def generation(self, limits: Limits, extra: dict[str, Any]) -> Generation:
        check_limit("top_logprobs", self.top_logprobs, limits, "top_logprobs")
        check_limit("tools", len(self.tools), limits, "tools")
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("'top_logprobs' needs 'logprobs': true.", param="top_logprobs")
        prompt = conversation(self.messages, self.chat_template_kwargs)
        top_logprobs = self.top_logprobs if self.logprobs else None
        parallel: bool | None
        if self.functions or isinstance(self.function_call, NamedTool):
            self._check_unmixed()
            check_limit("functions", len(self.functions), limits, "tools")
            tools, parallel = self.functions, False
            choice = read_function_choice(self.function_call, tools)
        else:
            tools = allowed_tools(self.tool_choice, read_tools(self.tools))
            choice, parallel = read_choice(self.tool_choice, tools), self.parallel_tool_calls
        return msgspec.structs.replace(
            self._generation((prompt,), top_logprobs, limits, self._passed_on(extra, tools)),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=parallel if tools else None,
            older_call_fields=bool(self.functions),
            response_format=read_format(self.response_format),
            reasoning_effort=self.reasoning_effort,
            verbosity=None if self.verbosity == "medium" else self.verbosity,
        )

    def _check_unmixed(self) -> None:
        for newer in ("tools", "tool_choice", "parallel_tool_calls"):
            if getattr(self, newer):
                raise mixed(newer, "functions" if self.functions else "function_call")

    def _passed_on(self, extra: dict[str, Any], tools: tuple[Tool, ...]) -> dict[str, Any]:
        """Moves the unknown fields of items to where those items are in the `Generation`."""
        extra = dict(extra)
        if of_messages := passed_on(self.messages, extra.pop("messages", {})):
            extra["messages"] = of_messages
        if unknown := extra.pop("functions", None):
            extra["tools"] = {i: {"function": fields} for i, fields in unknown.items()}
        elif unknown := extra.pop("tools", None):
            kept = set(map(id, tools))
            places = [i for i, tool in enumerate(self.tools) if id(tool.function) in kept]
            if moved := {new: unknown[old] for new, old in enumerate(places) if old in unknown}:
                extra["tools"] = moved
        return extra


class TopLogprob(msgspec.Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(msgspec.Struct):
    content: list[ChatTokenLogprob]
    refusal: None = None


class AssistantMessage(msgspec.Struct):
    role: Literal["assistant"]
    content: str | None
    refusal: str | None = None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[RepliedCall] | UnsetType = UNSET
    function_call: CalledFunction | UnsetType = UNSET


class ChatChoice(msgspec.Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    stop_reason: str | None


class FunctionDelta(msgspec.Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class CallDelta(msgspec.Struct, kw_only=True):
    index: int
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionDelta
    extra_content: Any = UNSET


class Delta(msgspec.Struct):
    """With no text there is no `content`: some clients crash on `null`, and others reject `""`."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    refusal: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[CallDelta] | UnsetType = UNSET
    function_call: FunctionDelta | UnsetType = UNSET


class ChatChunkChoice(msgspec.Struct):
    index: int
    delta: Delta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None = None
    stop_reason: str | UnsetType | None = UNSET


class ChatEncoder(ReplyEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, request: Generation, *, include_usage: bool) -> None:
        super().__init__(model, request, include_usage=include_usage)
        # How many choices have had a chunk. They begin in order.
        self._begun = 0
        # The number of each call that has been streamed, by its choice and its id.
        self._numbers: dict[tuple[int, str], int] = {}

    def _whole_choice(self, index: int, choice: Choice) -> ChatChoice:
        assert choice.finish is not None
        message = AssistantMessage("assistant", choice.text)
        message.reasoning_content = choice.reasoning or UNSET
        if choice.refused:
            message.content, message.refusal = None, choice.text
        if choice.calls:
            message.content = message.content or None
            message.tool_calls = list(map(RepliedCall.of, choice.tool_calls))
        logprobs = ChatLogprobs(token_logprobs(choice.logprobs)) if self._wants_logprobs else None
        return ChatChoice(index, message, logprobs, choice.finish.reason, choice.finish.stop_reason)

    def _extended(self, choice: ChatChoice | ChatChunkChoice, extras: Extras) -> object:
        own = {} if self.request.older_call_fields else extras.calls
        if isinstance(choice, ChatChoice):
            if calls := choice.message.tool_calls:
                choice.message.tool_calls = [with_fields(c, own.get(c.id, {})) for c in calls]
            return with_fields(choice, extras.of_choice | {"message": extras.message})
        nothing = FunctionDelta(arguments="")
        choice.delta.tool_calls = [
            with_fields(CallDelta(index=number, function=nothing), fields)
            for id, fields in own.items()
            if (number := self._numbers.get((choice.index, id))) is not None
        ] or UNSET
        return with_fields(choice, extras.of_choice | {"delta": extras.message})

    def _before(self, choice: int, *, scored: bool) -> Iterator[ChatChunkChoice]:
        """The chunks that open this choice and all earlier ones, if they have had none yet.

        The openai SDK's stream helper crashes on a choice that begins before an earlier one. It
        also counts twice the logprobs in the first chunk of any choice but the first.
        """
        while self._begun < choice + scored:
            self._begun += 1
            yield ChatChunkChoice(self._begun - 1, Delta("assistant"), None)

    def _delta(self, piece: Piece, logprobs: list[Logprobs]) -> ChatChunkChoice:
        index, delta = piece.choice, _as_delta(piece)
        if index == self._begun:
            # The role goes with the first text, since clients would time a chunk of its own as a
            # token.
            self._begun += 1
            delta.role = "assistant"
        scores = ChatLogprobs(token_logprobs(logprobs)) if logprobs else None
        choice = ChatChunkChoice(index, delta, scores)
        if isinstance(piece, Finish):
            choice.finish_reason, choice.stop_reason = piece.reason, piece.stop_reason
        elif isinstance(piece, ToolCallStart):
            self._numbers[index, piece.id] = piece.index
        return choice


class FunctionCallEncoder(ChatEncoder):
    """For a request with the older `functions`, whose reply holds only one call for a choice."""

    def stream(self, events: list[Event]) -> bytes:
        calls = ToolCallStart | ToolCallArguments
        return super().stream([e for e in events if not (isinstance(e, calls) and e.index)])

    def _whole_choice(self, index: int, choice: Choice) -> ChatChoice:
        whole = super()._whole_choice(index, choice)
        if calls := choice.tool_calls:
            whole.message.tool_calls = UNSET
            whole.message.function_call = CalledFunction(calls[0].name, calls[0].arguments)
        whole.finish_reason = _older(whole.finish_reason)
        return whole

    def _delta(self, piece: Piece, logprobs: list[Logprobs]) -> ChatChunkChoice:
        choice = super()._delta(piece, logprobs)
        if calls := choice.delta.tool_calls:
            choice.delta.tool_calls, choice.delta.function_call = UNSET, calls[0].function
        choice.finish_reason = choice.finish_reason and _older(choice.finish_reason)
        return choice


def chat_encoder(model: str, request: Generation, *, include_usage: bool) -> ChatEncoder:
    kind = FunctionCallEncoder if request.older_call_fields else ChatEncoder
    return kind(model, request, include_usage=include_usage)


def _older(reason: FinishReason) -> FinishReason:
    return "function_call" if reason == "tool_calls" else reason


def _as_delta(piece: Piece) -> Delta:
    match piece:
        case Text():
            return Delta(refusal=piece.text) if piece.refusal else Delta(content=piece.text)
        case Reasoning():
            return Delta(reasoning_content=piece.text)
        case ToolCallStart():
            function = FunctionDelta(name=piece.name, arguments="")
            call = CallDelta(index=piece.index, id=piece.id, type="function", function=function)
            call.extra_content = piece.extra_content or UNSET
        case ToolCallArguments():
            call = CallDelta(index=piece.index, function=FunctionDelta(arguments=piece.text))
        case Finish():
            return Delta()
    return Delta(tool_calls=[call])


def token_logprobs(tokens: list[Logprobs]) -> list[ChatTokenLogprob]:
    return [
        ChatTokenLogprob(*_fields(token.chosen), [TopLogprob(*_fields(t)) for t in token.top])
        for token in tokens
    ]


def _fields(entry: TokenLogprob) -> tuple[str, float, list[int]]:
    return entry.token, entry.logprob, list(entry.piece)
