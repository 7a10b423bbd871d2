"""`/v1/completions`: its request, and its reply."""

from typing import Annotated, ClassVar, cast

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenrig.core.errors import InvalidInput
from tokenrig.core.events import Finish, FinishReason, Logprobs, TokenLogprob
from tokenrig.core.limits import Limits
from tokenrig.core.reply import Choice
from tokenrig.core.requests import Generation, Prompt, RawText, Sampling, TokenIds
from tokenrig.wire.body import Unsupported, unsupported
from tokenrig.wire.options import (
    PICK_YOURSELF,
    UNSUPPORTED,
    Count,
    GenerationBody,
    TokenId,
    check_limit,
)
from tokenrig.wire.replies import ReplyEncoder

_DEFAULTS = Sampling(max_tokens=16)


class CompletionRequest(GenerationBody, kw_only=True, frozen=True):
    unsupported: ClassVar = UNSUPPORTED | {
        "top_logprobs": Unsupported("Give the number as logprobs.", (0,)),
    }

    prompt: str | Annotated[tuple[str | TokenId | tuple[TokenId, ...], ...], Meta(min_length=1)]
    logprobs: Count | None = None
    best_of: Annotated[Count, Meta(description="Only 1, or the same as n.")] = 1

    def generation(self, limits: Limits, defaults: Sampling) -> Generation:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", PICK_YOURSELF)
        check_limit("logprobs", self.logprobs or 0, limits, "top_logprobs")
        check_limit("n", self.n, limits, "choices")
        prompts = self._prompts(limits)
        return self._generation(prompts, self.logprobs, limits, defaults.over(_DEFAULTS))

    def _prompts(self, limits: Limits) -> tuple[Prompt, ...]:
        given = (self.prompt,) if isinstance(self.prompt, str) else self.prompt
        kinds = set(map(type, given))
        if kinds == {int}:
            given = (cast(tuple[int, ...], given),)
        elif int in kinds:
            raise InvalidInput(
                "'prompt' mixes token ids with other values. Send a text, a list of token ids, "
                "or a list of those.",
                param="prompt",
            )
        check_limit("prompt", len(given) * self.n, limits, "total_choices")
        texts_or_ids = cast(tuple[str | tuple[int, ...], ...], given)
        return tuple(RawText(p) if isinstance(p, str) else TokenIds(p) for p in texts_or_ids)


class TextLogprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: Annotated[list[int], Meta(description="Counted from the start of the reply.")]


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
        whole = self._delta(index, choice.text, choice.logprobs, choice.finish)
        if self._wants_logprobs and whole.logprobs is None:
            whole.logprobs = _logprobs([])
        return whole

    def _delta(
        self, index: int, text: str, logprobs: list[Logprobs], finish: Finish | None
    ) -> TextChoice:
        choice = TextChoice(index, text, _logprobs(logprobs) if logprobs else None)
        if finish is not None:
            choice.finish_reason, choice.stop_reason = finish.reason, finish.stop_reason
        return choice


def _logprobs(tokens: list[Logprobs]) -> TextLogprobs:
    return TextLogprobs(
        [_spelling(token.chosen) for token in tokens],
        [token.chosen.logprob for token in tokens],
        # As at OpenAI, the chosen token is there even when it is not among the likeliest.
        [{_spelling(t): t.logprob for t in (*token.top, token.chosen)} for token in tokens],
        [token.offset for token in tokens],
    )


def _spelling(entry: TokenLogprob) -> str:
    """Parts of characters are spelt as OpenAI does, which also keeps them apart as keys."""
    try:
        return entry.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.piece)
