"""What Responses and Messages requests share: each is translated into a chat request."""

import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, TypeVar

from tokenrig.core.errors import InvalidInput, TokenrigError, unsupported
from tokenrig.protocol.messages import TemplateOptions
from tokenrig.protocol.options import SampledBody

T = TypeVar("T")

# Agents offer these beside their own tools unasked, and work without them.
_DISPENSABLE = re.compile("web_search|web_fetch|image_generation|tool_search")


class TranslatedBody(SampledBody, kw_only=True, frozen=True):
    # Unknown fields are not passed on, since remotes are sent the chat API and not this one.
    fate: ClassVar = "is ignored"
    # Agents send these to any model, so one that has no such switch answers without.
    preferences: ClassVar = ("reasoning_effort", "verbosity")
    # This API's names for the fields of a chat request, for use in errors.
    names: ClassVar[Mapping[str, str]] = {}

    chat_template_kwargs: TemplateOptions = {}

    def translate(self, error: TokenrigError) -> None:
        param = error.param or ""
        if own := self.names.get(re.split(r"[.\[]", param)[0]):
            error.param, error.message = own, error.message.replace(f"'{param}'", f"'{own}'")


def dispensable(hosted: Mapping[str, str], own: Sequence[object]) -> list[str]:
    """The kinds of the `hosted` tools, given by place, if the request can do without them all."""
    kinds = []
    for place, kind in hosted.items():
        if not (own and (known := _DISPENSABLE.match(kind))):
            raise hosted_tool(f"{place}.type", kind)
        kinds.append(f"the hosted tool {known[0]}")
    return kinds


def hosted_tool(param: str, kind: str) -> InvalidInput:
    return unsupported(
        param,
        f"The request depends on '{kind[:80]}', and this server has no hosted or built-in tools. "
        "Define it as a tool of your own, and run it in the client.",
    )


def needed(value: T | None, param: str) -> T:
    if value is None:
        raise InvalidInput(f"Invalid '{param}': a value is required.", param=param)
    return value
