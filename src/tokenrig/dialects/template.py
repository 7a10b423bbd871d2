"""A model's chat template, which turns messages into the text of a prompt."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message
from tokenrig.dialects.markers import MARK
from tokenrig.dialects.sandbox import compile_template

_REMEDY = "Name a working one with the model's chat_template setting."
_DEVELOPER_PROBE = (Message("developer", "probe of the developer role"), Message("user", "a"))


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` holds the variables `bos_token`, `eos_token` and their like."""
        if not source.strip():
            raise InvalidInput(f"The chat template is empty. {_REMEDY}")
        try:
            self._template = compile_template(source)
        # Python's own compiler finds a misplaced `break`, and nesting that is too deep.
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, jinja2.TemplateSyntaxError):
                cause = f"line {error.lineno}: {error.message}"
            raise InvalidInput(
                f"The chat template is not valid Jinja ({cause}). {_REMEDY}"
            ) from None
        self._variables = {"tools": None, "documents": None, **named_tokens}
        self._knows_developer = "'developer'" in source or '"developer"' in source
        if self._knows_developer:
            # A template may name the role and still drop such a message.
            rendered = ""
            with contextlib.suppress(InvalidInput):
                rendered = self.render(_DEVELOPER_PROBE, {})
            self._knows_developer = _DEVELOPER_PROBE[0].content in rendered

    def render(
        self, messages: Sequence[Message], options: Mapping[str, Any], *, open_reply: bool = True
    ) -> str:
        variables = {
            **self._variables,
            "add_generation_prompt": open_reply,
            **options,
            "messages": [self._plain(message) for message in messages],
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a stranger's program, and can raise anything.
            cause = str(error).replace(MARK, "")[:500] or type(error).__name__
            raise InvalidInput(
                f"The model's chat template rejected these messages: {cause}", param="messages"
            ) from None

    def _plain(self, message: Message) -> dict[str, str]:
        plain: dict[str, str] = {"role": message.role, "content": message.content}
        if message.role == "developer" and not self._knows_developer:
            plain["role"] = "system"
        if message.name is not None:
            plain["name"] = message.name
        if message.reasoning_content is not None:
            # gpt-oss's template reads the second name.
            plain["reasoning_content"] = plain["thinking"] = message.reasoning_content
        return plain
