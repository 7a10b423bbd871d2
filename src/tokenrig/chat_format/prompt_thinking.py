"""A template's switches for reasoning, found by trying the names that templates give them."""

from collections.abc import Mapping
from typing import Any

from tokenrig.chat_format.template import ChatTemplate
from tokenrig.core.errors import unsupported
from tokenrig.core.requests import Message

_USUAL = "enable_thinking"
# A variable, and its values for on and off. A value that is a word must be one of the template's.
_SWITCHES: tuple[tuple[str, object, object], ...] = (
    (_USUAL, True, False),
    ("thinking", True, False),
    ("reasoning", True, False),
    ("thinking_mode", "enabled", "disabled"),
    ("thinking_mode", "thinking", "chat"),
    ("thinking_budget", -1, 0),
    ("reasoning_effort", "high", "no_think"),
)
_EFFORTS = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_LEVELS = ("low", "medium", "high", "max")


class Thinking:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._on: dict[str, object] = {}
        self._off: dict[str, object] = {}
        for name, on, off in _SWITCHES:
            known = name in template.source and (not isinstance(off, str) or off in template.source)
            if known and not self._on and self._differ({name: on}, {name: off}):
                self._on, self._off = {name: on}, {name: off}
        self._effort = next(
            (
                name
                for name in _EFFORTS
                if name in template.source
                and self._differ(*(self._on | {name: level} for level in _LEVELS))
            ),
            None,
        )

    @property
    def adjustable(self) -> bool:
        return bool(self._on or self._effort)

    def options(self, effort: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The template's variables. Those that the caller has `given` win."""
        wanted = given.get(_USUAL)
        if not isinstance(wanted, bool):
            wanted = None if effort is None else effort != "none"
        options = {} if wanted is None else dict(self._on if wanted else self._off)
        if effort is not None and self._effort and not (self._off and effort == "none"):
            options[self._effort] = effort
            if self._prompt(options) is None:
                taken = [v for v in _LEVELS if self._prompt(options | {self._effort: v})]
                raise unsupported(
                    "reasoning_effort",
                    f"The chat template refuses '{effort}'. It takes {', '.join(taken)}.",
                )
        return options | dict(given)

    def _differ(self, *options: Mapping[str, object]) -> bool:
        return len({self._prompt(one) for one in options} - {None}) > 1

    def _prompt(self, options: Mapping[str, object]) -> str | None:
        return self._template.probe([Message("user", "a")], options)
