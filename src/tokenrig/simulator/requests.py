"""The few fields of a request that shape its reply. Any other is accepted and ignored."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.validation import locate
from tokenrig.protocol.options import StreamOptions
from tokenrig.simulator.settings import MOST_TOKENS

MODEL = "simulated"
_MAX_INPUTS = 2048
# Writing more would hold up every stream for too long.
_MAX_NUMBERS = 2**20

_Length = Annotated[int, Meta(ge=1, le=MOST_TOKENS)] | None
_Inputs = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
Input = str | list[int]


class Body(msgspec.Struct, kw_only=True, frozen=True):
    # Every chunk repeats it.
    model: Annotated[str, Meta(max_length=1024)] | None = None


class GenerationBody(Body, kw_only=True, frozen=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: _Length = None
    max_completion_tokens: _Length = None
    n: int | None = None

    def __post_init__(self) -> None:
        if self.n not in (None, 1):
            raise unsupported("n", "The simulator writes one choice. Send a request for each.")

    def prompt_tokens(self) -> int:
        raise NotImplementedError


class _Part(msgspec.Struct, frozen=True):
    text: str | None = None


class _Message(msgspec.Struct, frozen=True):
    role: str
    content: str | list[_Part] | None = None


class ChatBody(GenerationBody, kw_only=True, frozen=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]

    def prompt_tokens(self) -> int:
        return sum(_count_content(message.content) for message in self.messages)


class _Item(msgspec.Struct, frozen=True):
    content: str | list[_Part] | None = None


class ResponsesBody(Body, kw_only=True, frozen=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: _Length = None
    stream: bool | None = None

    def prompt_tokens(self) -> int:
        given = self.input
        contents = [given] if isinstance(given, str) else [item.content for item in given]
        return sum(map(_count_content, [self.instructions, *contents]))


class MessagesBody(Body, kw_only=True, frozen=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=1, le=MOST_TOKENS)]
    system: str | list[_Part] | None = None
    stream: bool | None = None

    def prompt_tokens(self) -> int:
        return sum(map(_count_content, [self.system, *(m.content for m in self.messages)]))


class CompletionBody(GenerationBody, kw_only=True, frozen=True):
    prompt: _Inputs

    def prompt_tokens(self) -> int:
        prompt, *others = _split("prompt", self.prompt)
        if others:
            raise InvalidInput("'prompt' holds several. Send a request for each.", param="prompt")
        return count_tokens(prompt)


class EmbeddingsBody(Body, kw_only=True, frozen=True):
    input: _Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=8192)] | None = None

    @property
    def width(self) -> int:
        return self.dimensions or 256

    def inputs(self) -> list[Input]:
        inputs = _split("input", self.input)
        most = min(_MAX_INPUTS, _MAX_NUMBERS // self.width)
        if len(inputs) > most:
            raise InvalidInput(
                f"'input' holds {len(inputs)}, and the limit at {self.width} dimensions is {most}. "
                "Send fewer at a time.",
                param="input",
            )
        return inputs


B = TypeVar("B", bound=Body)


def decode(data: bytes, shape: type[B]) -> B:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        place, problem = locate(error)
        subject = f"'{place}'" if place else "body"
        raise InvalidInput(f"Invalid {subject}: {problem[:300]}.", param=place or None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"The body is not valid JSON in UTF-8: {error}.") from None
    except RecursionError:
        raise InvalidInput("The body is nested too deep. Flatten it.") from None


def count_tokens(given: Input) -> int:
    """There is no tokenizer, so a word is a token."""
    if isinstance(given, list):
        return len(given)
    text = given.strip()
    return text.count(" ") + text.count("\n") + bool(text)


def _count_content(content: str | list[_Part] | None) -> int:
    if isinstance(content, str):
        return count_tokens(content)
    return sum(count_tokens(part.text or "") for part in content or ())


def _split(param: str, given: str | list[str | int | list[int]]) -> list[Input]:
    if isinstance(given, str):
        return [given]
    ids = [item for item in given if isinstance(item, int)]
    if ids and len(ids) < len(given):
        raise InvalidInput(
            f"'{param}' mixes token ids with other values. Send a text, a list of token ids, "
            "or a list of those.",
            param=param,
        )
    return [ids] if ids else [item for item in given if not isinstance(item, int)]
