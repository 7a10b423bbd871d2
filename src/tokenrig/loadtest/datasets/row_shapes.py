"""From a record of any format to a row."""

from typing import Any

from tokenrig.loadtest.datasets.columns import EXPECTED, LIMITS, PROMPTS, Layout, plain
from tokenrig.loadtest.datasets.conventions import Conventions, ids_fit
from tokenrig.loadtest.datasets.conversations import with_named_conversation
from tokenrig.loadtest.datasets.fields import field_value, unpacked
from tokenrig.loadtest.datasets.findings import Flaw, Notes, listed, shown
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing
from tokenrig.loadtest.datasets.prompts import Prompts
from tokenrig.loadtest.datasets.row_shapes_batch import unwrapped
from tokenrig.loadtest.datasets.row_shapes_left_out import check_left_out, is_wordy
from tokenrig.loadtest.datasets.timestamps import Clock
from tokenrig.loadtest.rows import Endpoint, Row, Turn

_MOST_TOKENS = 10**7
_MOST_NAMED = 100
_SET_BY_THE_RUN = ("model", "stream", "streamoptions")


class RowShaper:
    def __init__(
        self,
        *,
        endpoint: Endpoint,
        timed: bool,
        by_turn: bool,
        columns: tuple[str, ...],
        conventions: Conventions,
        numerals: Numerals,
        notes: Notes,
    ) -> None:
        self._endpoint = endpoint
        self._columns = tuple(map(plain, columns))
        self._unseen = dict(zip(self._columns, columns, strict=True))
        self._block_tokens = conventions.block_tokens
        self._numerals = numerals
        self._notes = notes
        self._prompts = Prompts(endpoint, by_turn, notes)
        self._clock = Clock(conventions, numerals, notes) if timed else None
        self._last_layout: Layout | None = None
        self._spare: list[str] = []
        self._unremarkable: list[str] = []
        self._ignored: dict[str, None] = {}

    def row(self, value: Any) -> Row | None:
        """None for a row that is skipped."""
        record = value if isinstance(value, dict) else self._as_record(value)
        record = with_named_conversation(record, self._columns)
        layout = self._layout(record, self._columns)
        fields: dict[str, Any] = {}
        unsent = []
        if self._is_batch(record, layout):
            record, fields = unwrapped(record, layout, self._endpoint)
            layout = self._layout(record, self._batch_columns(record))
        elif "body" in layout.keys and layout.keys["body"] not in layout.chosen:
            unsent.append(layout.keys["body"])
        if self._columns and not layout.chosen:
            raise self._no_column(record)
        for key, field in layout.fields.items():
            if (setting := field_value(key, field, record[key], self._numerals)) is not None:
                fields.setdefault(field, setting)
        at_s = self._clock.seconds(record, layout) if self._clock else None
        limit = self._tokens(record, layout, layout.output_lengths)
        said, passed_over = self._prompts.turns(record, layout, fields)
        unsent += passed_over
        if said:
            if "input" in layout.keys and str(said[0] and said[0][-1].get("content")).isdigit():
                self._notes.of_row("a number was sent as text; name it input_tokens for a length")
            turns = tuple([Turn(messages, limit) for messages in said])
        elif made_up := self._made_up(record, layout, limit):
            turns = (made_up,)
        else:
            self._notes.of_row("a row with no prompt was skipped")
            return None
        if not self._columns and (unsent or self._spare):
            check_left_out(record, layout, [*unsent, *self._spare], [said, fields])
        self._ignored.update((key, None) for key in unsent if not is_missing(record[key]))
        for key in self._unremarkable:
            if key not in self._ignored and is_wordy(record[key]):
                self._ignored[key] = None
        return Row(turns, fields, at_s)

    def finish(self) -> None:
        if self._unseen and self._last_layout:
            raise self._no_column(self._last_layout.names)
        if self._ignored:
            self._notes.of_file(f"these columns were ignored: {listed(self._ignored, _MOST_NAMED)}")

    def _no_column(self, found: dict[str, Any]) -> Flaw:
        wanted = listed(self._unseen.values() or self._columns)
        return Flaw(f"there is no column {wanted} (found {listed(found)}). Mend --columns.")

    def _made_up(self, record: dict[str, Any], layout: Layout, limit: int | None) -> Turn | None:
        length = self._tokens(record, layout, layout.input_lengths)
        if length is None and (layout.prompts or (layout.input_lengths and not self._clock)):
            return None
        if length is None and not self._clock:
            raise Flaw(
                f"the row has no prompt (found {listed(record) or 'no keys'}). Give it one of "
                f"{EXPECTED}, or a length as input_tokens. Or name its column with --columns."
            )
        if length is None and layout.input_lengths:
            self._notes.of_row("a row with no input length gets one of the run's prompts")
        key = layout.keys.get("hashids")
        if key is None or is_missing(record[key]):
            return Turn([], limit, length)
        blocks = unpacked(key, record[key], list)
        if not set(map(type, blocks)) <= {int}:
            blocks = [self._numerals.whole(key, block) for block in blocks]
        sizes = [layout.keys["blocksize"]] if "blocksize" in layout.keys else []
        size = self._tokens(record, layout, sizes) or self._block_tokens
        if length and not ids_fit(len(blocks), length, size):
            raise Flaw(
                f"{key!r} has {len(blocks)} ids, more than {length} tokens need in blocks of "
                f"{size}. Give the rows a block_size that fits."
            )
        return Turn([], limit, length, tuple(blocks), size)

    def _as_record(self, value: Any) -> dict[str, Any]:
        if isinstance(value, list):
            return {"messages": value}
        if self._clock:
            return {"timestamp": value}
        if isinstance(value, str):
            return {"prompt": value}
        raise Flaw(f"the row is {shown(value)}. Make it an object, or text in double quotes.")

    def _layout(self, record: dict[str, Any], columns: tuple[str, ...]) -> Layout:
        layout = Layout.of(tuple(record), columns)
        if layout is self._last_layout:
            return layout
        self._last_layout = layout
        if layout.repeated:
            raise Flaw(f"{listed(layout.repeated)} mean the same. Remove one.")
        for key in layout.chosen:
            self._unseen.pop(layout.names[key], None)
        self._spare = [
            key for key in layout.maybe_input if layout.names[key] not in _SET_BY_THE_RUN
        ]
        unknown = set(layout.unknown)
        self._unremarkable = [key for key in layout.unread if key not in unknown]
        for key in layout.unknown:
            if layout.names[key] in _SET_BY_THE_RUN:
                self._notes.of_file(f"the rows' {key!r} was replaced by the run's")
            elif len(self._ignored) < _MOST_NAMED:
                self._ignored[key] = None
        if layout.times and not self._clock:
            self._notes.of_file(f"{layout.times[0]!r} was ignored. Use --trace to replay the times")
        return layout

    def _is_batch(self, record: dict[str, Any], layout: Layout) -> bool:
        if (key := layout.keys.get("body")) is None:
            return False
        if layout.chosen and isinstance(record[key], str):
            return key in layout.chosen and record[key].startswith(('{"', "{'"))
        return isinstance(record[key], dict) or not (layout.prompts or layout.input_lengths)

    def _batch_columns(self, record: dict[str, Any]) -> tuple[str, ...]:
        """In --columns, `body` stands for the prompt inside it."""
        if "body" not in self._columns:
            return self._columns
        inside = next(name for name in PROMPTS if name in map(plain, record))
        return tuple(inside if name == "body" else name for name in self._columns)

    def _tokens(self, record: dict[str, Any], layout: Layout, keys: list[str]) -> int | None:
        if not keys or not (given := [key for key in keys if not is_missing(record[key])]):
            return None
        key = given[0]
        count = self._numerals.whole(key, record[key])
        if len(given) > 1:
            self._notes.of_row(f"{key!r} was used, and not {listed(given[1:])}")
        # A trace records a failed request as one of no tokens. It arrived all the same.
        if count == 0 and layout.names[key] not in LIMITS:
            self._notes.of_row(f"{key!r} of 0 was raised to 1")
            return 1
        if not 1 <= count <= _MOST_TOKENS:
            raise Flaw(f"{key!r} is {count}. Make it 1 to {_MOST_TOKENS:,}, or leave it empty.")
        return count
