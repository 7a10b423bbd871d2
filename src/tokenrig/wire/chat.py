"""`/v1/chat/completions`: its request, and its reply."""

from typing import ClassVar, Literal

import msgspec
from msgspec import UNSET, UnsetType

from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Finish, FinishReason, Logprobs, TokenLogprob
from tokenrig.core.limits import Limits
from tokenrig.core.reply import Choice
from tokenrig.core.requests import Generation, Sampling
from tokenrig.wire.body import Unsupported
from tokenrig.wire.messages import ChatMessages, TemplateOptions, conversation
from tokenrig.wire.options import PICK_YOURSELF, UNSUPPORTED, Count, GenerationBody, check_limit
from tokenrig.wire.replies import ReplyEncoder


class ChatRequest(GenerationBody, kw_only=True, frozen=True):
    unsupported: ClassVar = UNSUPPORTED | {
        "best_of": Unsupported(PICK_YOURSELF, (1,)),
    }

    messages: ChatMessages
    logprobs: bool = False
    top_logprobs: Count = 0
    chat_template_kwargs: TemplateOptions = {}

    def generation(self, limits: Limits, defaults: Sampling) -> Generation:
        check_limit("top_logprobs", self.top_logprobs, limits, "top_logprobs")
        if self.top_logprobs and not self.logprobs:
            raise InvalidInput("'top_logprobs' needs 'logprobs': true.", param="top_logprobs")
        prompt = conversation(self.messages, self.chat_template_kwargs)
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self._generation((prompt,), top_logprobs, limits, defaults)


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
    content: str
    refusal: None = None


class ChatChoice(msgspec.Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    stop_reason: str | None


class Delta(msgspec.Struct):
    """With no text there is no `content`: some clients crash on `null`, and others reject `""`."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET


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
        self._begun: set[int] = set()

    def _whole_choice(self, index: int, choice: Choice) -> ChatChoice:
        assert choice.finish is not None
        message = AssistantMessage("assistant", choice.text)
        logprobs = _logprobs(choice.logprobs) if self._wants_logprobs else None
        return ChatChoice(index, message, logprobs, choice.finish.reason, choice.finish.stop_reason)

    def _delta(
        self, index: int, text: str, logprobs: list[Logprobs], finish: Finish | None
    ) -> ChatChunkChoice:
        delta = Delta(content=text or UNSET)
        if index not in self._begun:
            # In the first text's chunk: a chunk of its own would be timed as the first token.
            self._begun.add(index)
            delta.role = "assistant"
        choice = ChatChunkChoice(index, delta, _logprobs(logprobs) if logprobs else None)
        if finish is not None:
            choice.finish_reason, choice.stop_reason = finish.reason, finish.stop_reason
        return choice


def _logprobs(tokens: list[Logprobs]) -> ChatLogprobs:
    return ChatLogprobs(
        [
            ChatTokenLogprob(*_fields(token.chosen), [TopLogprob(*_fields(t)) for t in token.top])
            for token in tokens
        ]
    )


def _fields(entry: TokenLogprob) -> tuple[str, float, list[int]]:
    return entry.token, entry.logprob, list(entry.piece)
