"""The list of runs. The names in its JSON are a promise: add to them, and never rename one."""

from collections.abc import Sequence

import msgspec

from tokenrig.cli.render.columns import columns, one_line
from tokenrig.core.textfile import json_text
from tokenrig.loadtest.capacity.summary_text import headline
from tokenrig.loadtest.result import Counts
from tokenrig.loadtest.stored_result import SettingsSummary, Summary

_TITLES = ("ID", "Status", "Load", "OK", "Failed", "Model", "Name")
_OF_RESULT = ("id", "name", "status", "started_at", "ended_at", "slo_met")
_OF_SETTINGS = ("url", "endpoint", "model", "concurrency", "rate", "trace")
_LONGEST = 40


def list_json(results: Sequence[Summary]) -> str:
    entries = [
        {
            **{name: getattr(result, name) for name in _OF_RESULT},
            **{name: getattr(result.settings, name) for name in _OF_SETTINGS},
            "requests": _requests(result),
            "input_tokens": _total([level.input_tokens for level in result.levels]),
            "output_tokens": _total([level.output_tokens for level in result.levels]),
            **({"capacity": result.search} if result.search else {}),
        }
        for result in results
    ]
    return json_text(entries)


def render_list(results: Sequence[Summary]) -> str:
    if not results:
        return "There are no runs yet. 'tokenrig bench URL' makes one."
    return "\n".join(columns([_TITLES, *map(_row, results)], "<<<>><<"))


def _row(result: Summary) -> list[str]:
    counts = _requests(result)
    texts = (result.settings.model or "-", result.name or "")
    load = f"capacity: {headline(result.search)}" if result.search else _load(result.settings)
    return [
        *(result.id, result.status, one_line(load, _LONGEST)),
        # A level is counted once it has ended.
        *(map(str, (counts.ok, counts.failed)) if result.levels else "--"),
        *(one_line(text, _LONGEST) for text in texts),
    ]


def _load(settings: SettingsSummary) -> str:
    if users := settings.concurrency:
        return f"{','.join(map(str, users))} {'user' if users == (1,) else 'users'}"
    return ",".join(f"{rate:g}" for rate in settings.rate) + "/s" if settings.rate else "trace"


def _requests(result: Summary) -> Counts:
    counts = (msgspec.structs.astuple(level.requests) for level in result.levels)
    return Counts(*map(sum, zip(*counts, strict=True)))


def _total(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if counts and len(known) == len(counts) else None
