"""What a request's choices take of its allowance, before any of them is computed."""

import msgspec

from tokenrig.core.request_memory import CURRENT, token_weight
from tokenrig.core.requests import Generation, Prompt, RawText, TokenIds

# A waiting choice's sampler and parser in a worker, or its task for a managed program.
_CHOICE_BYTES = 8192
# In English. Where it is fewer, the reply is still counted as it comes.
_BYTES_A_TOKEN = 4


def reserve_choices(request: Generation) -> None:
    allowance = CURRENT.get()
    if request.choices > 1:
        # Each has a copy of the grammar, which is about as large as its schemas.
        grammar = len(
            msgspec.json.encode((request.tools, request.response_format, request.allowed_replies))
        )
        allowance.take((request.choices - 1) * (_CHOICE_BYTES + grammar), "Ask for fewer choices")
    if request.echo and request.top_logprobs is not None:
        # A prompt's scores cost no work for its later choices, so they would all come at once.
        tokens = request.n * sum(map(_tokens_in, request.prompts))
        remedy = "Echo fewer prompts or choices, with fewer logprobs"
        allowance.check(tokens * token_weight(request.top_logprobs), remedy)


def _tokens_in(prompt: Prompt) -> int:
    if isinstance(prompt, RawText):
        return len(prompt.text.encode()) // _BYTES_A_TOKEN
    return len(prompt.ids) if isinstance(prompt, TokenIds) else 0
