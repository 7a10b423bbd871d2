"""Builds request bodies with only the fields asked for, since strict servers refuse others."""

from typing import Any, NamedTuple

import msgspec

from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.target import ROUTES
from tokenrig.loadtest.workload.translation import TRANSLATIONS
from tokenrig.protocol.upstream import providers
from tokenrig.protocol.upstream.negotiation import ProviderQuirks
from tokenrig.protocol.upstream.refusal_fixes import NEWER_LIMIT, OLDER_LIMIT, Fields, without
from tokenrig.protocol.urls import ApiAddress


def is_reasoning_model(settings: Settings) -> bool:
    can_reason = settings.endpoint in ("chat", "responses")
    return settings.reasoning_model or (can_reason and providers.is_reasoning_name(settings.model))


def known_quirks(settings: Settings, address: ApiAddress) -> ProviderQuirks:
    """What is known of the server before it has refused anything."""
    return ProviderQuirks.of(address, settings.model, settings.reasoning_model or None)


class Draft(NamedTuple):
    """A request before it is adapted to its server's quirks."""

    # A provider's quirks may change these: our own additions, and what a dataset's row holds.
    negotiable: Fields
    # The user asked for these, so they are sent as they are. None removes a field.
    fixed: Fields

    def joined(self, spelt: Fields) -> Fields:
        return {name: value for name, value in (spelt | self.fixed).items() if value is not None}


class Bodies:
    """Options that were given override a row's own fields, and `--extra` overrides both."""

    def __init__(
        self, settings: Settings, address: ApiAddress, quirks: ProviderQuirks | None = None
    ) -> None:
        self._settings = settings
        self.endpoint, self.route = settings.endpoint, ROUTES[settings.endpoint]
        self.quirks = quirks or known_quirks(settings, address)
        self._translate = TRANSLATIONS.get(settings.endpoint)
        self._limits: tuple[str, ...] = (NEWER_LIMIT, OLDER_LIMIT)
        if settings.endpoint == "responses":
            self._limits = ("max_output_tokens",)
        wants_usage = settings.stream and settings.usage and not self._translate
        self._added = {"stream_options": {"include_usage": True}} if wants_usage else {}
        options: Fields = {
            "temperature": settings.temperature,
            "stream": None if settings.endpoint == "embeddings" else settings.stream,
            "ignore_eos": settings.ignore_eos or None,
        }
        if settings.thinking is not None:
            options |= providers.thinking_fields(
                address, self.route, on=settings.thinking, reasoning=settings.reasoning_model
            )
        self._fixed = {name: value for name, value in options.items() if value is not None}
        if settings.reasoning_model:
            self._fixed["temperature"] = None
        if any(settings.extra.get(name) is not None for name in self._limits):
            self._fixed |= dict.fromkeys(self._limits)
        self._fixed = _merged(self._fixed, settings.extra)

    def make(
        self, row: Row, turn: Turn, messages: list[dict[str, Any]]
    ) -> tuple[bytes, int | None]:
        """Returns the body, and the most output tokens that it asks for over all its choices."""
        draft = self.draft(row, turn, messages)
        fields = draft.joined(self.quirks.spell(self.route, draft.negotiable))
        limit = fields.get(self._limits[0]) or fields.get(self._limits[-1])
        choices = fields.get("n")
        asked = limit * (choices if type(choices) is int else 1) if type(limit) is int else 0
        return msgspec.json.encode(fields), asked if 0 < asked < 2**53 else None

    def draft(self, row: Row, turn: Turn, messages: list[dict[str, Any]]) -> Draft:
        settings, name = self._settings, self._limits[-1]
        limit = (
            None if settings.endpoint == "embeddings" else turn.max_tokens or settings.max_tokens
        )
        if self._translate:
            said = {name: limit, **self._translate(messages, row.fields)}
        else:
            said = {**self._prompt(messages), name: limit, **row.fields}
        own = {"model": settings.model, **said, **self._added}
        merged = _merged(own, self._fixed)
        fixed = {name: merged[name] for name in self._fixed}
        negotiable = {n: value for n, value in without(fixed, own).items() if value is not None}
        # Some models need a reasoning effort along with tools, so the quirks must see whether the
        # fixed fields have either.
        if fixed.get("tools"):
            negotiable["tools"] = [{}]
        if "reasoning_effort" in fixed:
            negotiable["reasoning_effort"] = fixed["reasoning_effort"]
        return Draft(negotiable, fixed)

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
