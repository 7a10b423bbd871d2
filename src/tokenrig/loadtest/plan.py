"""What a run is asked to do. A plan that exists has passed every check that needs no I/O."""

import secrets
from typing import Any, Literal

import msgspec

from tokenrig.core.errors import InvalidInput

Endpoint = Literal["chat", "completions"]

DEFAULT_REQUESTS_PER_USER = 4
DEFAULT_INPUT_TOKENS = 128
# Fewer words than this can't give every request an opening of its own.
MIN_OWN_TOKENS = 4
_LARGEST = 10**9
_MAX_INPUT_TOKENS = 10**7
_OWN_OPTIONS = {
    "model": "--model",
    "messages": "--prompt",
    "prompt": "--prompt",
    "stream": "--no-stream",
}


class Length(msgspec.Struct, frozen=True):
    """When a level ends: exactly one is set."""

    requests: int | None = None
    requests_per_user: int | None = None
    duration_s: float | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in msgspec.structs.astuple(self)) != 1:
            raise InvalidInput("Give just one of --requests, --requests-per-user and --duration.")
        _within("--requests", self.requests, 1)
        _within("--requests-per-user", self.requests_per_user, 1)
        _within("--duration", self.duration_s, 0.001)

    def total(self, users: int) -> int | None:
        return self.requests_per_user * users if self.requests_per_user else self.requests


class Synthetic(msgspec.Struct, frozen=True):
    input_tokens: int
    prefix_tokens: int = 0

    def __post_init__(self) -> None:
        _within("--input-tokens", self.input_tokens, MIN_OWN_TOKENS, _MAX_INPUT_TOKENS)
        _within("--prefix-tokens", self.prefix_tokens, 0)
        if self.input_tokens - self.prefix_tokens < MIN_OWN_TOKENS:
            raise InvalidInput(
                "The prefix is part of --input-tokens, and each request needs some tokens of its "
                f"own. Give --input-tokens {self.prefix_tokens + MIN_OWN_TOKENS} or more."
            )


class RequestOptions(msgspec.Struct, frozen=True):
    max_tokens: int = 128
    temperature: float | None = None
    stream: bool = True
    ignore_eos: bool = False
    usage: bool = True
    extra: dict[str, Any] = {}

    def __post_init__(self) -> None:
        _within("--max-tokens", self.max_tokens, 1)
        _within("--temperature", self.temperature, 0)
        for field, option in _OWN_OPTIONS.items():
            if field in self.extra:
                raise InvalidInput(f"--extra cannot set '{field}'. Use {option}.")


class Timeouts(msgspec.Struct, frozen=True):
    total_s: float = 600
    idle_s: float = 120

    def __post_init__(self) -> None:
        _within("--timeout", self.total_s, 0.001)
        _within("--idle-timeout", self.idle_s, 0.001)


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    # None asks the server, which must then have just one.
    model: str | None
    concurrency: tuple[int, ...]
    length: Length
    warmup: int
    prompts: str | Synthetic
    request: RequestOptions
    timeouts: Timeouts
    tokenizer: str | None
    seed: int
    name: str | None

    def __post_init__(self) -> None:
        for users in self.concurrency:
            _within("--concurrency", users, 1)
        _within("--warmup", self.warmup, 0)
        # JSON readers lose digits above this, and the recorded seed must repeat the run.
        _within("--seed", self.seed, 0, 2**53)
        texts = {
            "--model": self.model,
            "--prompt": self.prompts,
            "--tokenizer": self.tokenizer,
            "--name": self.name,
        }
        for option, text in texts.items():
            if isinstance(text, str):
                _check_text(option, text)


def choose_length(requests: int | None, per_user: int | None, duration_s: float | None) -> Length:
    if requests is None and per_user is None and duration_s is None:
        per_user = DEFAULT_REQUESTS_PER_USER
    return Length(requests, per_user, duration_s)


def choose_prompts(text: str | None, length: int | None, prefix: int | None) -> str | Synthetic:
    if text is None:
        return Synthetic(DEFAULT_INPUT_TOKENS if length is None else length, prefix or 0)
    if length is not None or prefix is not None:
        raise InvalidInput("Give either --prompt, or --input-tokens and --prefix-tokens.")
    return text


def new_seed() -> int:
    return secrets.randbits(48)


def _within(option: str, value: float | None, least: float, most: float = _LARGEST) -> None:
    if value is None or least <= value <= most:
        return
    bound = f"at most {most:,}" if value > most else f"at least {least:,}"
    raise InvalidInput(f"{option} must be {bound}.")


def _check_text(option: str, text: str) -> None:
    if not text:
        raise InvalidInput(f"{option} is empty. Give it a value, or leave it out.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{option} is not UTF-8 text. Check the terminal's encoding.") from None
