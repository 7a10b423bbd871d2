"""Refuses a row whose text would not all be sent, since the run would then measure another load."""

import re
from collections.abc import Iterator
from typing import Any

from tokenrig.loadtest.datasets.columns import Layout, is_answer, is_label
from tokenrig.loadtest.datasets.findings import Flaw, listed, shown
from tokenrig.loadtest.datasets.numerals import is_missing

# A longer `title` or `comment` is more likely what the prompt is about.
_LONGEST_LABEL = 200
# These are labels in some datasets, and the text to work on or the instruction in others.
_LABELS_IF_TERSE = ("source", "task")
_TERSE = re.compile(r"[!-~]*(?: [!-~]+)?|.{0,8}")
# Each is a pass over the prompt.
_MOST_SEARCHES = 100
# Numbers, lists of numbers, dates and truth values, which a table holds as text.
_NOT_TEXT = re.compile(
    r"[\[(]?[-+$€£]?(?:[\d\s.,'’:/]|(?<=\d)[-T]|(?<=\d)e[-+]?)*+(?:\+\d\d:?\d\d|[Z%\])])?"
    r"|true|false|\{\}",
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


def _remedy(record: dict[str, Any], layout: Layout, unsent: list[str], lost: list[str]) -> str:
    used = [key for key in (*layout.prompts, *layout.contexts) if key not in unsent and record[key]]
    kept = ",".join(used or layout.input_lengths[:1] or layout.times[:1])
    texts = used and all(isinstance(record[key], str) and record[key][0] != "[" for key in used)
    more = f"to {','.join([kept, *lost])!r} to send it too, or " if texts else ""
    return f"Set --columns {more}to {kept!r} to leave it out."


def _texts(name: str, value: Any) -> list[str]:
    if not isinstance(value, str | list | dict) or (is_label(name) and _fits_a_label(name, value)):
        return []
    texts = map(str.strip, _strings(value))
    return [text for text in texts if not (is_missing(text) or _NOT_TEXT.fullmatch(text))]


def _fits_a_label(name: str, value: Any) -> bool:
    if not isinstance(value, str):
        return True
    return len(value) <= _LONGEST_LABEL and (
        name not in _LABELS_IF_TERSE or bool(_TERSE.fullmatch(value))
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
