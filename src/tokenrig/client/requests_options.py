"""What the library's calls take, for editors and type checkers. `wire` checks the values."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

# A text stands for one message from the user.
Messages = str | Sequence[Mapping[str, Any]]


class SamplingOptions(TypedDict, total=False):
    """`None` is the same as leaving an option out."""

    max_tokens: int | None
    max_completion_tokens: int | None
    max_length: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: str | None
    verbosity: str | None
    # Fields for a provider, sent as they are.
    extra: Mapping[str, Any] | None


class ChatOptions(SamplingOptions, total=False):
    n: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class ResponseOptions(SamplingOptions, total=False):
    presense_penalty: float | None
    enable_prefix_caching: bool | None
    api_account: str | None


class ConnectionOptions(TypedDict, total=False):
    """For a URL. They mean what a remote model's settings of these names do."""

    headers: Mapping[str, str]
    retries: int
    timeout: float | str
    idle_timeout: float | str
    ca_bundle: str
    reasoning_model: bool
