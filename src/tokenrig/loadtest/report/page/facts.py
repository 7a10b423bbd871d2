"""The labelled values that pages list: a run's headlines, a level's totals, and the settings."""

import json
from collections.abc import Iterator, Sequence

import msgspec

from tokenrig.loadtest.metrics.definitions import LATENCY, PAGE_TIMES, RATES, TPOT, TTFT
from tokenrig.loadtest.report.page.formatting import (
    DASH,
    clipped,
    format_duration,
    format_number,
    percent,
)
from tokenrig.loadtest.report.page.trends import in_order_of_load, throughput
from tokenrig.loadtest.result import Counts, Distribution, Level, Result, Settings

_LONGEST_REASONS = 1000
# A level with this share of the peak throughput counts as the peak. Past saturation, only noise
# makes one level the highest, and its times are mostly queueing.
_PLATEAU = 0.97
_AMOUNT_LABELS = {
    "active_users": "Requests in flight",
    "requests": "Successful requests",
    "output_tokens_per_s": "Output tokens a second",
}

_LONGEST_SETTING = 1000
# A setting that is not here is labelled with its field's name, in words.
_SETTING_LABELS = {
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


class Headline(msgspec.Struct, frozen=True):
    title: str
    value: str
    remark: str
    bad: bool = False


def best_level(result: Result) -> Level | None:
    """The least load that came near the highest throughput, or a search's answer."""
    if search := result.search:
        return None if search.level is None else result.levels[search.level]
    rate_metric = throughput(result)
    served = in_order_of_load([level for level in result.levels if level.requests.ok])
    peak = max((rate_metric.of(level) or 0 for level in served), default=0)
    return next(
        (level for level in served if (rate_metric.of(level) or 0) >= _PLATEAU * peak), None
    )


def headlines(result: Result) -> Iterator[Headline]:
    rate_metric = throughput(result)
    if best := best_level(result):
        rates = [rate_metric.of(level) or 0 for level in result.levels if level.requests.ok]
        title = "Throughput"
        if len(rates) > 1 and not result.search:
            highest = rate_metric.of(best) == max(rates)
            title = "Highest throughput" if highest else "Throughput levels off at"
        caveat = ", where the tester was a limit" if best.client.limited else ""
        remark = f"{rate_metric.label.lower()} at {best.label}{caveat}"
        yield Headline(title, format_number(rate_metric.of(best)), remark)
        for metric in (TTFT, TPOT if TPOT.of(best) else LATENCY):
            if times := metric.of(best):
                remark = f"at {best.label}, with a p95 of {format_number(times.p95, ' ms')}"
                yield Headline(
                    f"Median {metric.short_label}", format_number(times.p50, " ms"), remark
                )
    if result.search:
        return
    failed = sum(level.requests.failed for level in result.levels)
    if ended := failed + sum(level.requests.ok for level in result.levels):
        remark = f"{failed:,} of {ended:,} in the run"
        yield Headline("Failed requests", percent(failed / ended), remark, bad=bool(failed))
    if judged := [level for level in result.levels if level.slos]:
        met = sum(all(verdict.met for verdict in level.slos) for level in judged)
        asked = len(result.settings.loads()) if result.has_ended else len(judged)
        remark = "levels met every SLO"
        unproven = result.has_ended and result.slo_met is None
        remark += ", but the run did not go as asked" * unproven
        yield Headline("SLOs", f"{met} of {asked}", remark, bad=met < asked or unproven)


def distributions(level: Level) -> Iterator[tuple[str, list[tuple[str, Distribution | None]]]]:
    """Every distribution, in groups. A group is empty if the level was too short for it."""
    times = [(metric.label, metric.of(level)) for metric in PAGE_TIMES]
    yield "Times, in ms", [*times, ("The tester's own lag", level.client.lag_ms)]
    groups = {"request": level.per_request, "second": level.per_second, "minute": level.per_minute}
    for period, group in groups.items():
        fields = msgspec.structs.asdict(group) if group else {}
        rows = [
            (_AMOUNT_LABELS.get(k, k.replace("_", " ").capitalize()), v) for k, v in fields.items()
        ]
        yield f"Per {period}", rows


def totals(level: Level) -> dict[str, str]:
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in level.finish_reasons.items())
    return {
        "Duration": format_duration(level.duration_s),
        "Requests": _counts(level.requests),
        "Warm-up requests": _counts(level.warmup_requests),
        "Finish reasons": clipped(reasons, _LONGEST_REASONS),
        **{metric.long_label: format_number(metric.of(level)) for metric in RATES},
        "Input tokens": format_number(level.input_tokens),
        "Cached input tokens": format_number(level.cached_tokens),
        "Output tokens": format_number(level.output_tokens),
        "Reasoning tokens": format_number(level.reasoning_tokens),
        "Tokens counted from": level.token_source or DASH,
        "Characters": format_number(level.characters),
        "Chunks": format_number(level.chunks),
    }


def client_stats(level: Level) -> dict[str, str]:
    client = level.client
    return {
        "Was a limit": f"yes: {client.reason}" if client.limited else "no",
        "Most requests in flight": format_number(client.peak_in_flight),
        "Mean requests in flight": format_number(client.mean_in_flight),
        "Requests scheduled a second": format_number(client.scheduled_per_s),
        "Requests sent a second": format_number(client.sent_per_s),
        "Chunks that came merged": percent(client.merged_share),
        "Busiest sender's use of a core": percent(client.cpu_share),
        "Longest wait to be stored": format_duration(client.recording_lag_s),
    }


def _counts(counts: Counts) -> str:
    named = {"succeeded": counts.ok, "failed": counts.failed, "cancelled": counts.cancelled}
    return ", ".join(f"{count:,} {name}" for name, count in named.items() if count) or "none"


def label(name: str) -> str:
    return _SETTING_LABELS.get(name) or name.removesuffix("_s").replace("_", " ").capitalize()


def shown_settings(result: Result, baseline: Result | None) -> list[tuple[str, str, str | None]]:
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
    return clipped(text and text + unit, _LONGEST_SETTING)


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
