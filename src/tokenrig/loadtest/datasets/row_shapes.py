"""Turns a record of any format into a `Row`.

This also unwraps the request bodies of batch files, and refuses a record whose text would silently
be left out of the request.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.columns import (
    EXPECTED,
    FIELDS,
    LABELS_IF_TERSE,
    LIMITS,
    PROMPTS,
    Layout,
    is_answer,
    is_label,
    plain,
)
from tokenrig.loadtest.datasets.conventions import Conventions, ids_fit
from tokenrig.loadtest.datasets.conversations import with_named_conversation
from tokenrig.loadtest.datasets.fields import field_value, unpacked
from tokenrig.loadtest.datasets.findings import DatasetError, DatasetWarnings, listed, shown
from tokenrig.loadtest.datasets.numerals import Numerals, is_missing
from tokenrig.loadtest.datasets.prompts import Prompts
from tokenrig.loadtest.datasets.trace_times import TraceTimeReader
from tokenrig.loadtest.rows import CONVERSING, Endpoint, Row, Turn

_PATHS = {"chat/completions": "chat", "completions": "completions", "embeddings": "embeddings"}
_PROMPTS = ("messages", "prompt", "input")
_TAKEN_APART = {*_PROMPTS, *LIMITS, "system", "model", "stream", "streamoptions"}

# A `title` or `comment` longer than this is probably input for the prompt, not a label.
_LONGEST_LABEL = 200
# The most characters that the phrases in a list or an object of labels may have in total.
_LONGEST_LABELS = 1000
_TERSE = re.compile(r"(?!.{201})[!-~]*(?: [!-~]+)?|.{0,8}")
# A `source` says where the row is from, unless it is a sentence to translate.
_ORIGIN = re.compile(r"[!-~]+(?: [!-~]+){0,3}(?<![.!?])|(?:https?://\S++[\s;,]*+)++")
# The options of a question are part of it, even if they are numbers.
_OPTIONS = ("choices", "options")
# Each search scans the whole prompt, so their number is limited.
_MOST_SEARCHES = 100
# Numbers, lists of numbers, dates and truth values, which a table holds as text.
_NOT_TEXT = re.compile(
    r"[-+$€£]?(?:[\d \xa0\u202f.,:/]|(?<=\d)[-T'’]|(?<=\d)e[-+]?){0,40}+(?:\+\d\d:?\d\d|[Z%])?"
    r"|[\[(][-+\d\s.,e]*+[\])]|true|false|\{\}",
    re.IGNORECASE,
)

_MOST_TOKENS = 10**7
_MOST_NAMED = 100
_SET_BY_THE_RUN = ("model", "stream", "streamoptions")


def unwrapped(
    record: dict[str, Any], layout: Layout, endpoint: Endpoint
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flattens a batch file's row. Also returns the body's fields that are sent unchanged."""
    key = layout.keys["body"]
    body = unpacked(key, record[key], dict)
    if url := record.get(layout.keys.get("url", "url")):
        _check_url(str(url), endpoint)
    if not any(plain(name) in _PROMPTS for name in body):
        raise DatasetError(
            f"{key!r} has no prompt (found {listed(body)}). Add messages, prompt or input."
        )
    flat = {name: value for name, value in record.items() if name != key}
    fields = {}
    for name, value in body.items():
        quoted_number = isinstance(value, str) and FIELDS.get(name) in (int, float, bool)
        if quoted_number or plain(name) in _TAKEN_APART:
            flat[name] = value
        elif value is not None:
            fields[name] = value
    return flat, fields


def _check_url(url: str, endpoint: Endpoint) -> None:
    path = url.partition("?")[0].strip().rstrip("/").lower()
    meant = next((name for end, name in _PATHS.items() if path.endswith(end)), None)
    if meant is None:
        raise DatasetError(
            f"the row is for {shown(url)}. Use rows for chat, completions or embeddings."
        )
    if meant != endpoint and not (meant == "chat" and endpoint in CONVERSING):
        raise DatasetError(
            f"the row is for {shown(url)}, but the run is of {endpoint}. "
            f"Use --endpoint {meant}, or remove the row."
        )


def check_left_out(record: dict[str, Any], layout: Layout, unsent: list[str], sent: Any) -> None:
    """Raises a `DatasetError` if text that may be input would not be sent.

    `unsent` are the columns that went into no request, and `sent` is the content that did.
    """
    lost = {key: texts for key in unsent if (texts := _texts(layout.names[key], record[key]))}
    if 0 < sum(map(len, lost.values())) <= _MOST_SEARCHES:
        # UltraChat's `prompt` repeats the first of its messages.
        whole = "\n".join(_strings(sent))
        lost = {
            key: texts
            for key, texts in lost.items()
            if not all(text in whole for text in texts)
            and not _is_worked_example(record, layout, record[key])
        }
    if lost:
        keys = list(lost)[:12]
        raise DatasetError(
            f"the text in {listed(lost)} would not be sent ({shown(record[keys[0]])}). "
            + _remedy(record, layout, unsent, keys)
        )


def is_wordy(value: Any) -> bool:
    """Whether any of its strings is longer than a word or two, and so deserves a warning."""
    return not all(map(_TERSE.fullmatch, _strings(value)))


def _remedy(record: dict[str, Any], layout: Layout, unsent: list[str], lost: list[str]) -> str:
    used = [key for key in (*layout.prompts, *layout.contexts) if key not in unsent and record[key]]
    kept = ",".join(used or layout.input_lengths[:1] or layout.times[:1])
    texts = used and all(isinstance(record[key], str) and record[key][0] != "[" for key in used)
    more = f"to {','.join([kept, *lost])!r} to send it too, or " if texts else ""
    return f"Set --columns {more}to {kept!r} to leave it out."


def _texts(name: str, value: Any) -> list[str]:
    if not isinstance(value, str | list | dict):
        return []
    if name in _OPTIONS and value != "[]" and not is_missing(value):
        numbers = isinstance(value, list) and all(type(v) in (int, float, bool) for v in value)
        return [json.dumps(value)] if value and numbers else list(filter(None, _strings(value)))
    if is_label(name) and _fits_a_label(name, value):
        return []
    # A table can hold a number only as text, so such cells are skipped. A list can hold real
    # numbers, so all of its strings count as text.
    cells = value.values() if isinstance(value, dict) else [value]
    kept = [cell for cell in cells if not (is_missing(cell) or _is_other_value(cell))]
    return list(filter(None, map(str.strip, _strings(kept))))


def _is_other_value(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_NOT_TEXT.fullmatch(cell.strip()))


def _fits_a_label(name: str, value: Any) -> bool:
    texts = list(_strings(value))
    if name == "source":
        return all(_TERSE.fullmatch(text) or _is_origin(text.strip()) for text in texts)
    if any(len(text) > _LONGEST_LABEL for text in texts):
        return False
    phrases = [text for text in texts if not _TERSE.fullmatch(text)]
    return not phrases if name in LABELS_IF_TERSE else sum(map(len, phrases)) <= _LONGEST_LABELS


def _is_origin(text: str) -> bool:
    return bool(_ORIGIN.fullmatch(text)) and (
        len(text) <= _LONGEST_LABEL or text.startswith("http")
    )


def _is_worked_example(record: dict[str, Any], layout: Layout, value: Any) -> bool:
    """Alpaca's `text` is the prompt and the reference answer, put together for training."""
    answers = [record[key] for key, name in layout.names.items() if is_answer(name)]
    if not (answers and layout.prompts and isinstance(value, str)):
        return False
    parts = (record[layout.prompts[0]], answers[0])
    return all(isinstance(part, str) and part != value and part in value for part in parts)


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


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
        notes: DatasetWarnings,
    ) -> None:
        self._endpoint = endpoint
        self._columns = tuple(map(plain, columns))
        self._unseen = dict(zip(self._columns, columns, strict=True))
        self._block_tokens = conventions.block_tokens
        self._numerals = numerals
        self._notes = notes
        self._prompts = Prompts(endpoint, by_turn, notes)
        self._clock = TraceTimeReader(conventions, numerals, notes) if timed else None
        self._last_layout: Layout | None = None
        self._spare: list[str] = []
        self._unremarkable: list[str] = []
        self._ignored: dict[str, None] = {}

    def row(self, value: Any) -> Row | None:
        """Returns None if the row is skipped."""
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

    def _no_column(self, found: dict[str, Any]) -> DatasetError:
        wanted = listed(self._unseen.values() or self._columns)
        return DatasetError(f"there is no column {wanted} (found {listed(found)}). Mend --columns.")

    def _made_up(self, record: dict[str, Any], layout: Layout, limit: int | None) -> Turn | None:
        length = self._tokens(record, layout, layout.input_lengths)
        if length is None and (layout.prompts or (layout.input_lengths and not self._clock)):
            return None
        if length is None and not self._clock:
            raise DatasetError(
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
            raise DatasetError(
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
        raise DatasetError(
            f"the row is {shown(value)}. Make it an object, or text in double quotes."
        )

    def _layout(self, record: dict[str, Any], columns: tuple[str, ...]) -> Layout:
        layout = Layout.of(tuple(record), columns)
        if layout is self._last_layout:
            return layout
        self._last_layout = layout
        if layout.repeated:
            raise DatasetError(f"{listed(layout.repeated)} mean the same. Remove one.")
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
        # Traces record a failed request with zero tokens. It still arrived, so it is replayed.
        if count == 0 and layout.names[key] not in LIMITS:
            self._notes.of_row(f"{key!r} of 0 was raised to 1")
            return 1
        if not 1 <= count <= _MOST_TOKENS:
            raise DatasetError(
                f"{key!r} is {count}. Make it 1 to {_MOST_TOKENS:,}, or leave it empty."
            )
        return count
