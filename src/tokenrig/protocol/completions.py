"""`/v1/completions`: its request, and its reply."""

import math
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenrig.core.errors import unsupported
from tokenrig.core.events import Finish, FinishReason, Logprobs, Text, TokenLogprob
from tokenrig.core.limits import Limits
from tokenrig.core.reply import Choice
from tokenrig.core.requests import Generation
from tokenrig.protocol.body import Unsupported
from tokenrig.protocol.options import (
    PICK_YOURSELF,
    UNSUPPORTED,
    Count,
    GenerationBody,
    TextsOrTokens,
    check_limit,
    texts_or_tokens,
)
from tokenrig.protocol.replies import Piece, ReplyEncoder

_CHAT_ONLY = "Use /v1/chat/completions."


class CompletionRequest(GenerationBody, kw_only=True, frozen=True):
    unsupported: ClassVar = UNSUPPORTED | {
        "top_logprobs": Unsupported("Give the number as logprobs.", (0,)),
        "tools": Unsupported(_CHAT_ONLY, ([],)),
        "tool_choice": Unsupported(_CHAT_ONLY, ("none", "auto")),
        "parallel_tool_calls": Unsupported(_CHAT_ONLY, (True, False)),
        "response_format": Unsupported(_CHAT_ONLY, ({"type": "text"},)),
        "reasoning_effort": Unsupported(_CHAT_ONLY),
        "verbosity": Unsupported(_CHAT_ONLY, ("medium",)),
    }

    prompt: TextsOrTokens
    suffix: str = ""
    echo: Annotated[bool, Meta(description="The reply and its logprobs begin with it.")] = False
    logprobs: Count | None = None
    best_of: Annotated[Count, Meta(description="Only 1, or the same as n.")] = 1

    def generation(self, limits: Limits, extra: dict[str, Any]) -> Generation:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", PICK_YOURSELF)
        check_limit("logprobs", self.logprobs or 0, limits, "top_logprobs")
        request = self._generation(
            texts_or_tokens(self.prompt, "prompt"), self.logprobs, limits, extra
        )
        check_limit("prompt", request.choices, limits, "total_choices")
        return msgspec.structs.replace(
            request, suffix=self.suffix or None, echo=self.echo, prompt_only=self.max_tokens == 0
        )


class TextLogprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: Annotated[list[float | None], Meta(description="A prompt's first is null.")]
    top_logprobs: list[dict[str, float] | None]
    text_offset: Annotated[list[int], Meta(description="Characters into the choice's text.")]


class TextChoice(msgspec.Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None = None
    stop_reason: str | UnsetType | None = UNSET


class CompletionEncoder(ReplyEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_choice(self, index: int, choice: Choice) -> TextChoice:
        assert choice.finish is not None
        logprobs = _logprobs(choice.logprobs) if self._wants_logprobs else None
        finish = choice.finish
        return TextChoice(index, choice.text, logprobs, finish.reason, finish.stop_reason)

    def _delta(self, piece: Piece, logprobs: list[Logprobs]) -> TextChoice:
        text = piece.text if isinstance(piece, Text) else ""
        choice = TextChoice(piece.choice, text, _logprobs(logprobs) if logprobs else None)
        if isinstance(piece, Finish):
            choice.finish_reason, choice.stop_reason = piece.reason, piece.stop_reason
        return choice


def _logprobs(tokens: list[Logprobs]) -> TextLogprobs:
    return TextLogprobs(
        [_spelling(token.chosen) for token in tokens],
        [None if math.isnan(token.chosen.logprob) else token.chosen.logprob for token in tokens],
        list(map(_likeliest, tokens)),
        [token.offset for token in tokens],
    )


def _likeliest(token: Logprobs) -> dict[str, float] | None:
    """As at OpenAI, the chosen token is there even when it is not among the likeliest."""
    if math.isnan(token.chosen.logprob):
        return None
    # Of two tokens with one spelling the likelier stays, since harnesses look for the maximum.
    entries = sorted((*token.top, token.chosen), key=lambda entry: -entry.logprob)
    spelt: dict[str, float] = {}
    for entry in entries:
        spelt.setdefault(_spelling(entry), entry.logprob)
    return spelt


def _spelling(entry: TokenLogprob) -> str:
    """Parts of characters are spelt as OpenAI does, which also keeps them apart as keys."""
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)
