"""The requests of a run, as bytes ready to be written."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenrig.loadtest.plan import Plan, RequestOptions
from tokenrig.loadtest.prompts import FixedPrompt, Prompt, PromptSource, SyntheticPrompts
from tokenrig.loadtest.target import Target
from tokenrig.loadtest.tokenizer import Tokenizer
from tokenrig.loadtest.words import WORDS

_PREPARED_BYTES = 32 * 2**20


class Supply:
    """An endless series of requests. Those not made ahead are made when they are taken."""

    def __init__(self, requests: Iterator[bytes]) -> None:
        self._requests = requests
        self._ready: deque[bytes] = deque()

    def prepare(self, count: int) -> None:
        size = 0
        while len(self._ready) < count and size < _PREPARED_BYTES:
            self._ready.append(next(self._requests))
            size += len(self._ready[-1])

    def take(self) -> bytes:
        return self._ready.popleft() if self._ready else next(self._requests)


class Workload:
    def __init__(self, plan: Plan, tokenizer: Tokenizer | None) -> None:
        self._fields = _fields(plan.request)
        self._prompts: PromptSource
        # The length of every prompt, where a tokenizer vouches for it.
        self.input_tokens: int | None
        if isinstance(plan.prompts, str):
            self._prompts = FixedPrompt(plan.prompts)
            self.input_tokens = tokenizer.count(plan.prompts) if tokenizer else None
        else:
            words = tokenizer.single_tokens(WORDS) if tokenizer else WORDS
            self._prompts = SyntheticPrompts(plan.prompts, words, plan.seed, len(plan.concurrency))
            self.input_tokens = plan.prompts.input_tokens if tokenizer else None

    @property
    def max_tokens(self) -> int | None:
        limit = self._fields.get("max_completion_tokens", self._fields.get("max_tokens"))
        return limit if isinstance(limit, int) else None

    @property
    def temperature(self) -> float | None:
        temperature = self._fields.get("temperature")
        return temperature if isinstance(temperature, int | float) else None

    @property
    def ignore_eos(self) -> bool:
        return bool(self._fields.get("ignore_eos"))

    def supply(self, level: int, target: Target, model: str) -> Supply:
        shape = _chat if target.endpoint == "chat" else _completion
        bodies = (
            msgspec.json.encode({"model": model, **shape(prompt), **self._fields})
            for prompt in self._prompts.for_level(level)
        )
        return Supply(map(target.generation_request, bodies))


def _fields(options: RequestOptions) -> dict[str, Any]:
    """Only what was asked for is sent: strict servers refuse fields that they don't know."""
    fields = {
        "max_tokens": None if "max_completion_tokens" in options.extra else options.max_tokens,
        "temperature": options.temperature,
        "stream": options.stream,
        "stream_options": {"include_usage": True} if options.stream and options.usage else None,
        "ignore_eos": options.ignore_eos or None,
        **options.extra,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _chat(prompt: Prompt) -> dict[str, Any]:
    system = [{"role": "system", "content": prompt.prefix}] if prompt.prefix else []
    return {"messages": [*system, {"role": "user", "content": prompt.text}]}


def _completion(prompt: Prompt) -> dict[str, Any]:
    return {"prompt": f"{prompt.prefix} {prompt.text}" if prompt.prefix else prompt.text}
