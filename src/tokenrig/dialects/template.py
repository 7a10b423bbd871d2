"""Chat templates, run in Jinja's sandbox with the environment that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Message


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        extensions=[loopcontrols, _GenerationTag], trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """`named_tokens` holds the variables `bos_token`, `eos_token` and their like."""
        try:
            self._template = _environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InvalidInput(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). "
                "Name a working one with the model's chat_template setting."
            ) from None
        self._variables = {"tools": None, "documents": None, **named_tokens}
        self._knows_developer = "'developer'" in source or '"developer"' in source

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
            raise InvalidInput(
                f"The model's chat template rejected these messages: {error}", param="messages"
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
