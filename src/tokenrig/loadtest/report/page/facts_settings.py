"""A run's settings under the names that the console's form has for them, with their units."""

import json
from collections.abc import Sequence

from tokenrig.loadtest.report.page.formatting import DASH, clipped
from tokenrig.loadtest.result import Result, Settings

_LONGEST = 1000
# The others are their field's name in words.
_LABELS = {
    "url": "URL",
    "concurrency": "Users",
    "rate": "Requests a second",
    "arrival": "Arrivals",
    "ramp_s": "Ramp-up",
    "trace_speed": "Replay speed",
    "requests": "Requests in all",
    "warmup": "Warm-up requests",
    "max_total_tokens": "Token budget",
    "dataset_digest": "File's checksum",
    "input_tokens_max": "Input tokens, at most",
    "prefix_tokens": "Shared prefix",
    "max_tokens": "Max output tokens",
    "ignore_eos": "Always reach the max",
    "usage": "Ask for usage",
    "extra": "Extra fields",
    "header_names": "Headers",
    "idle_timeout_s": "Longest silence",
    "slo": "SLOs",
    "processes": "Sender processes",
    "ray": "Ray cluster",
}


def label(name: str) -> str:
    return _LABELS.get(name) or name.removesuffix("_s").replace("_", " ").capitalize()


def shown(result: Result, baseline: Result | None) -> list[tuple[str, str, str | None]]:
    """Each setting that either run has: its label, its value, and the baseline's if it differs."""
    rows = []
    for name in Settings.__struct_fields__:
        now, before = (getattr(run.settings, name) for run in (result, baseline or result))
        if now != before or _value(name, now) != DASH:
            other = _value(name, before) if now != before else None
            rows.append((label(name), _value(name, now), other))
    return rows


def values_of(runs: Sequence[Result], name: str) -> list[str]:
    return [_value(name, getattr(run.settings, name)) for run in runs]


def _value(name: str, value: object) -> str:
    if name == "think_time_s" and isinstance(value, tuple):
        text = " to ".join(map(_text, dict.fromkeys(value)))
    else:
        text = _text(value)
    unit = " s" if name.endswith("_s") else " tokens" if name == "prefix_tokens" else ""
    return clipped(text and text + unit, _LONGEST)


def _text(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.12g}"
        case tuple():
            return ", ".join(map(_text, value))
        case dict():
            return json.dumps(value, ensure_ascii=False) if value else ""
        case _:
            return str(value)
