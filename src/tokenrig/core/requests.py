"""What an engine is asked to do, whichever API the request came through."""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from tokenrig.core.errors import unsupported

Temperature = Annotated[float, Meta(ge=0, le=2)]
Share = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
TokenCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """How tokens are chosen. `None` leaves a value to the model's configuration.

    An engine refuses a new field, here or in `Generation`, until its `EngineSpec` lists the field's
    name among its capabilities.
    """

    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None
    min_p: Share | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    max_tokens: TokenCount | None = None

    def over(self, defaults: "Sampling") -> "Sampling":
        """Returns these values, with those that are not set taken from `defaults`."""
        given = msgspec.structs.asdict(self).items()
        return msgspec.structs.replace(defaults, **{k: v for k, v in given if v is not None})


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    id: str
    name: str
    # JSON, as the model wrote it.
    arguments: str
    # What a provider wants back with the call, such as Gemini's thought signature.
    extra_content: Any = None


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    # The message's text. If the content came in parts, their texts are joined here.
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    # If the content came as a list, that list in OpenAI's format: text, images, audio, files.
    parts: tuple[dict[str, Any], ...] = ()


class Tool(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedTool(msgspec.Struct, frozen=True):
    name: str


ToolChoice = Literal["none", "auto", "required"] | NamedTool


class Conversation(msgspec.Struct, frozen=True, tag=True):
    messages: tuple[Message, ...]
    template_options: dict[str, Any] = {}


class RawText(msgspec.Struct, frozen=True, tag=True):
    """Text to continue as it is. Special tokens written in it are special tokens."""

    text: str


class TokenIds(msgspec.Struct, frozen=True, tag=True):
    ids: tuple[int, ...]


Prompt = Conversation | RawText | TokenIds


class JsonFormat(NamedTuple):
    schema: dict[str, Any]
    # Whether a schema that can't be enforced in full is an error.
    strict: bool
    # The parameter that holds the schema, for error messages.
    param: str


class Generation(msgspec.Struct, frozen=True, omit_defaults=True):
    """`n` continuations of each prompt. Choice `i` of prompt `p` has the index `p * n + i`."""

    prompts: tuple[Prompt, ...]
    sampling: Sampling = Sampling()
    n: int = 1
    stop: tuple[str, ...] = ()
    seed: int | None = None
    logit_bias: dict[int, float] = {}
    ignore_eos: bool = False
    # None asks for no logprobs; 0 for the chosen token's alone.
    top_logprobs: int | None = None
    tools: tuple[Tool, ...] = ()
    # These two are None if there are no tools.
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    # In OpenAI's format. Plain text is None.
    response_format: dict[str, Any] | None = None
    # If there are any, the content is exactly one of these texts.
    allowed_replies: tuple[str, ...] = ()
    reasoning_effort: str | None = None
    verbosity: str | None = None
    suffix: str | None = None
    # Whether the caller's name for `max_tokens` was max_completion_tokens.
    newer_limit_name: bool = False
    # Whether the caller gave its tools as `functions`, and reads a call as `function_call`.
    older_call_fields: bool = False
    # Whether a local engine may use its prefix cache, which can change how the logits are rounded.
    reuse_prefix: bool = True
    # Whether a local engine leaves reasoning and calls in the text, as the model wrote them.
    verbatim: bool = False
    # Whether the caller reads the events as they come. If not, an engine may deliver all at once.
    streamed: bool = True
    # Hints and unknown fields. Only remote engines pass them on.
    extra: dict[str, Any] = {}
    # Headers that tie this request to the caller's: x-request-id, traceparent and tracestate.
    trace: dict[str, str] = {}
    # Whether each choice begins with its prompt: its text, and with `top_logprobs` its tokens.
    echo: bool = False
    # Whether nothing is generated, whatever `max_tokens` is.
    prompt_only: bool = False
    # Options that are dropped, instead of refused, if the model can't honour them.
    preferences: tuple[str, ...] = ()

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def constrains_content(self) -> bool:
        return self.response_format is not None or bool(self.allowed_replies)

    def json_format(self) -> JsonFormat | None:
        """Returns the schema that `response_format` asks for, and refuses an unknown type."""
        given = self.response_format
        if given is None:
            return None
        if given["type"] == "json_object":
            # llama.cpp's servers take a schema here, and their clients send one.
            schema = given.get("schema") or {"type": "object"}
            return JsonFormat(schema, False, "response_format.schema")
        if given["type"] == "json_schema":
            named = given.get("json_schema") or given
            param = "response_format.json_schema.schema"
            return JsonFormat(named.get("schema") or {}, bool(named.get("strict")), param)
        raise unsupported("response_format.type", "Use text, json_object or json_schema.")


class Embedding(msgspec.Struct, frozen=True, omit_defaults=True):
    """A vector for each input. `extra` and `trace` are as in a `Generation`."""

    inputs: tuple[RawText | TokenIds, ...]
    dimensions: int | None = None
    extra: dict[str, Any] = {}
    trace: dict[str, str] = {}
