"""The JSON of a request. Only what was asked for is sent: strict servers refuse the rest."""

import re
from typing import Any

import msgspec

from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.translation.table import TRANSLATIONS
from tokenrig.wire.keys import is_azure
from tokenrig.wire.urls import ApiAddress

_LIMITS: tuple[str, ...] = ("max_completion_tokens", "max_tokens")
_REASONING_MODEL = re.compile(r"(o[1-9]|gpt-5(?!.*-chat))($|[-.])")


def is_reasoning_model(settings: Settings) -> bool:
    """OpenAI's own names tell. An Azure deployment's or a gateway's need not."""
    named = settings.endpoint in ("chat", "responses") and _REASONING_MODEL.match(
        settings.model or ""
    )
    return settings.reasoning_model or bool(named)


class Bodies:
    """A row's own fields give way to options that were given, and those to `--extra`."""

    def __init__(self, settings: Settings, address: ApiAddress) -> None:
        self._settings = settings
        self.endpoint = settings.endpoint
        self._translate = TRANSLATIONS.get(settings.endpoint)
        self._limit = "max_completion_tokens" if settings.reasoning_model else "max_tokens"
        self._limits = _LIMITS
        if settings.endpoint == "responses":
            self._limit, self._limits = "max_output_tokens", ("max_output_tokens",)
        options = {
            "temperature": settings.temperature,
            "stream": None if settings.endpoint == "embeddings" else settings.stream,
            "stream_options": {"include_usage": True}
            if settings.stream and settings.usage and not self._translate
            else None,
            "ignore_eos": settings.ignore_eos or None,
            **_thinking(settings, address),
        }
        self._fields = {name: value for name, value in options.items() if value is not None}
        if settings.reasoning_model:
            self._fields["temperature"] = None
        if any(settings.extra.get(name) is not None for name in self._limits):
            self._fields |= dict.fromkeys(self._limits)
        self._fields = _merged(self._fields, settings.extra)

    def make(
        self, row: Row, turn: Turn, messages: list[dict[str, Any]]
    ) -> tuple[bytes, int | None]:
        """Also gives the most output tokens that it asks for, in all its choices."""
        settings = self._settings
        limit = (
            None if settings.endpoint == "embeddings" else turn.max_tokens or settings.max_tokens
        )
        if self._translate:
            said = {self._limit: limit, **self._translate(messages, row.fields)}
        else:
            said = {**self._prompt(messages), self._limit: limit, **row.fields}
        fields = _merged({"model": settings.model, **said}, self._fields)
        limit = fields.get(self._limits[0]) or fields.get(self._limits[-1])
        choices = fields.get("n")
        asked = limit * (choices if type(choices) is int else 1) if type(limit) is int else 0
        body = msgspec.json.encode({name: v for name, v in fields.items() if v is not None})
        return body, asked if 0 < asked < 2**53 else None

    def _prompt(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        endpoint = self._settings.endpoint
        if endpoint == "chat":
            return {"messages": messages}
        text = " ".join(message["content"] for message in messages)
        return {"prompt" if endpoint == "completions" else "input": text}


def _merged(fields: dict[str, Any], winners: dict[str, Any]) -> dict[str, Any]:
    merged = fields | winners
    both = fields.get("chat_template_kwargs"), winners.get("chat_template_kwargs")
    if isinstance(both[0], dict) and isinstance(both[1], dict):
        merged["chat_template_kwargs"] = both[0] | both[1]
    return merged


def _thinking(settings: Settings, address: ApiAddress) -> dict[str, Any]:
    """Every provider has a field of its own for it."""
    on = settings.thinking
    if on is None:
        return {}
    if settings.endpoint == "messages":
        return {"thinking": {"type": "adaptive" if on else "disabled"}}
    if address.host == "api.deepseek.com":
        return {"thinking": {"type": "enabled" if on else "disabled"}}
    if address.host.endswith(".aliyuncs.com"):
        return {"enable_thinking": on}
    if settings.reasoning_model or address.host == "api.openai.com" or is_azure(address):
        effort = "medium" if on else "none"
        if settings.endpoint == "responses":
            return {"reasoning": {"effort": effort}}
        return {"reasoning_effort": effort}
    return {"chat_template_kwargs": {"enable_thinking": on}}
