"""Refuses a row whose text would not all be sent, since the run would then measure another load."""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.columns import LABELS_IF_TERSE, Layout, is_answer, is_label
from tokenrig.loadtest.datasets.findings import Flaw, listed, shown
from tokenrig.loadtest.datasets.numerals import is_missing

# A longer `title` or `comment` is more likely what the prompt is about.
_LONGEST_LABEL = 200
# The phrases in a list or an object of labels may come to this much together.
_LONGEST_LABELS = 1000
_TERSE = re.compile(r"(?!.{201})[!-~]*(?: [!-~]+)?|.{0,8}")
# A `source` says where the row is from, unless it is a sentence to translate.
_ORIGIN = re.compile(r"[!-~]+(?: [!-~]+){0,3}(?<![.!?])|(?:https?://\S++[\s;,]*+)++")
# The options of a question are part of it, even if they are numbers.
_OPTIONS = ("choices", "options")
# Each is a pass over the prompt.
_MOST_SEARCHES = 100
# Numbers, lists of numbers, dates and truth values, which a table holds as text.
_NOT_TEXT = re.compile(
    r"[-+$€£]?(?:[\d \xa0\u202f.,:/]|(?<=\d)[-T'’]|(?<=\d)e[-+]?){0,40}+(?:\+\d\d:?\d\d|[Z%])?"
    r"|[\[(][-+\d\s.,e]*+[\])]|true|false|\{\}",
    re.IGNORECASE,
)


def check_left_out(record: dict[str, Any], layout: Layout, unsent: list[str], sent: Any) -> None:
    """`unsent` are the columns that went into no request, and `sent` is what did."""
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
        raise Flaw(
            f"the text in {listed(lost)} would not be sent ({shown(record[keys[0]])}). "
            + _remedy(record, layout, unsent, keys)
        )


def is_wordy(value: Any) -> bool:
    """Whether it has more text than a word or two at a time, and so deserves a warning."""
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
    # A table has no other way to hold a number, but a list has, so its strings are all text.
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
