"""What the users of one stage say, whatever the source."""

from typing import Any

from msgspec.structs import replace

from tokenrig.loadtest.result import Settings
from tokenrig.loadtest.rows import Row, Turn
from tokenrig.loadtest.workload.dataset_cache import Deck, holds_prompt
from tokenrig.loadtest.workload.synthetic import DEFAULT_INPUT_TOKENS, SyntheticPrompts


class Script:
    def __init__(
        self,
        settings: Settings,
        synthetic: SyntheticPrompts,
        deck: Deck | None,
        level: int,
        first_place: int = 0,
        first_row: int = 0,
    ) -> None:
        self._settings, self._synthetic, self._deck, self._level = settings, synthetic, deck, level
        self._first_place, self._first_row = first_place, first_row
        self._shared = settings.prefix_tokens or 0
        self._prefix = synthetic.prefix(level, self._shared) if self._shared else None

    def row(self, index: int) -> Row:
        """Every turn that it gives has its text."""
        most = self._settings.turns
        if self._deck is None:
            row = Row((Turn(),) * (most or 1))
        else:
            row = self._deck.row(self._first_row + index)
            if holds_prompt(row):
                return row
        first = (self._first_place + index) * (most or 1)
        turns = (
            turn if turn.messages else replace(turn, messages=self._make_up(turn, first, number))
            for number, turn in enumerate(row.turns[:most])
        )
        return replace(row, turns=tuple(turns))

    def _make_up(self, turn: Turn, first_place: int, number: int) -> list[dict[str, Any]]:
        settings, level, place = self._settings, self._level, first_place + number
        if turn.input_tokens:
            texts = self._synthetic.blocks(turn.blocks, turn.input_tokens, turn.block_tokens)
            if (rest := turn.input_tokens - turn.block_tokens * len(texts)) > 0:
                texts.append(self._synthetic.text(level, place, rest, rest))
            return [_said("user", " ".join(texts))]
        if settings.prompt is not None:
            return [_said("user", settings.prompt)]
        least = settings.input_tokens or DEFAULT_INPUT_TOKENS
        most = settings.input_tokens_max or least
        text = self._synthetic.text(level, place, least - self._shared, most - self._shared)
        opening = [_said("system", self._prefix)] if self._prefix and number == 0 else []
        return [*opening, _said("user", text)]


def _said(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": text}
