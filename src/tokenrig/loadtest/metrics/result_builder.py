"""Builds a run's result level by level, with the warnings that say how far to trust it."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from tokenrig.loadtest.exchange import CLIENT_RESOURCES
from tokenrig.loadtest.failure_remedies import LOST_SENDER, remedy_for_saturation, remedy_under_load
from tokenrig.loadtest.metrics.client_saturation import tolerated_delay_ms
from tokenrig.loadtest.metrics.level import ClientLoad, summarize
from tokenrig.loadtest.metrics.samples import Outcomes, Samples
from tokenrig.loadtest.metrics.slo_check import empty_replies
from tokenrig.loadtest.model_names import listed, other_models
from tokenrig.loadtest.result import Level, Result, Settings, Status

# With fewer requests, that percentile lies between the two slowest.
_FEWEST_FOR_TAILS = {"p95": 20, "p99": 100}
_SHORT_REPLY = 0.9
_MANY_MERGED = 0.2
# About what a chat template puts before every prompt.
_TEMPLATE_TOKENS = 32

_LEAST_SHARE_OF_DURATION = 0.8


def run_warnings(settings: Settings, levels: Sequence[Level]) -> Iterator[str]:
    """Reasons why the run's metrics may mislead, each with the levels that it concerns."""

    def at(applies: Callable[[Level], object]) -> str | None:
        found = [level for level in levels if level.requests.ok and applies(level)]
        return f"At {_level_names(found)}" if found else None

    if where := at(lambda level: level.token_source == "chunks"):
        yield (
            f"{where}, the server gave no usage, so each chunk was counted as one token, which "
            "may be too few. Give --tokenizer."
        )
    if where := at(lambda level: level.token_source is None):
        yield f"{where}, the server gave no usage, so tokens were not counted. Give --tokenizer."
    if settings.stream and (where := at(lambda level: level.ttft_ms is None)):
        yield f"{where}, the server streamed no text, so there is no TTFT or TPOT."
    if where := at(_came_in_bursts):
        yield (
            f"{where}, the server or a proxy sent chunks in bursts, while the tester kept up. "
            "TTFT, gaps and TPOT show those bursts, and not the model's own pace."
        )
    if where := at(_ended_short):
        asked = "asked"
        if settings.max_tokens and not (settings.dataset or settings.trace):
            asked = f"the {settings.max_tokens} tokens asked"
        unknown = "The server may not know ignore_eos."
        remedy = unknown if settings.ignore_eos else "Try --ignore-eos."
        yield f"{where}, replies were shorter than {asked}. {remedy}"
    if settings.prompt is not None and sum(level.requests.total for level in levels) > 1:
        yield (
            "Every request had the same prompt, which a server may answer from its cache. "
            "--input-tokens makes prompts that differ."
        )
    warm = [level for level in levels if _met_a_warm_cache(level, settings.prefix_tokens or 0)]
    if warm:
        cached = sum(level.cached_tokens or 0 for level in warm)
        share = cached / sum(level.input_tokens or 0 for level in warm)
        yield (
            f"At {_level_names(warm)}, {share:.0%} of the input tokens came from the server's "
            "prefix cache. Prompts that it has not seen will have a longer TTFT."
        )
    fewer = 0
    for tail, fewest in _FEWEST_FOR_TAILS.items():
        if thin := [level for level in levels if fewer < level.requests.ok < fewest]:
            yield (
                f"At {_level_names(thin)}, fewer than {fewest} requests succeeded: too few to "
                f"trust {tail} and above."
            )
        fewer = fewest - 1


def _level_names(levels: Sequence[Level]) -> str:
    *others, last = levels
    if not others:
        return last.label
    numbers = ", ".join(level.label.partition(" ")[0] for level in others)
    unit = "users" if last.concurrency else "requests/s"
    return f"{numbers} and {last.label.partition(' ')[0]} {unit}"


def _came_in_bursts(level: Level) -> bool:
    client = level.client
    kept_up = client.lag_ms is not None and not client.limited
    return kept_up and (client.merged_share or 0) > _MANY_MERGED


def _ended_short(level: Level) -> bool:
    if not level.max_tokens or level.output_tokens is None or level.token_source == "chunks":
        return False
    return level.output_tokens < _SHORT_REPLY * level.max_tokens


def _met_a_warm_cache(level: Level, prefix_tokens: int) -> bool:
    if not (level.cached_tokens and level.input_tokens):
        return False
    unasked = level.cached_tokens - (prefix_tokens + _TEMPLATE_TOKENS) * level.requests.ok
    return level.cached_tokens > level.input_tokens / 2 or unasked > level.input_tokens / 20


def load_warnings(settings: Settings, level: Level, *, cut_short: bool) -> Iterator[str]:
    """Ways in which the load that was sent fell short of the load that was asked for.

    `cut_short` means that the run ended during this level, so a short level needs no warning.
    """
    at, took_s, sent = f"At {level.label}", level.duration_s, level.requests.total
    if not (level.requests.ok and took_s):
        return
    client, delay = level.client, level.start_delay_ms
    if delay and delay.p99 > 2 * tolerated_delay_ms(level) and not client.limited:
        achieved = ""
        if client.sent_per_s and client.scheduled_per_s:
            achieved = (
                f" It got {client.sent_per_s:,.1f} a second of {client.scheduled_per_s:,.1f}."
            )
        yield (
            f"{at}, requests waited up to {delay.max:,.0f} ms for the server to take a connection."
            f"{achieved} That wait is in start_delay_ms and the SLOs, but not in TTFT or latency."
        )
    if cut_short:
        return
    if (level.concurrency or 0) > sent:
        yield f"{at}, there were fewer requests than users, so not all of them took part."
    if settings.ramp_s and not settings.duration_s and took_s < settings.ramp_s:
        yield f"{at}, the requests ran out before the ramp reached that load. Give --duration."
    if settings.rate and sent < (settings.requests or 0):
        yield f"{at}, conversations ended early: {sent} of {settings.requests} requests were sent."
    asked_s = settings.duration_s
    if asked_s and took_s < _LEAST_SHARE_OF_DURATION * asked_s and not settings.trace:
        yield (
            f"{at}, the last request ended after {took_s:.3g} s of the {asked_s:g} s asked, and no "
            "other was due in time. Rates are over that shorter time: over the whole, it would be "
            f"{level.requests.ok / asked_s:,.3g} requests a second."
        )


def with_warnings(result: Result, *warnings: str) -> Result:
    return replace(result, warnings=[*result.warnings, *warnings])


def with_level(result: Result, samples: Samples, effort: ClientLoad, *, cut_short: bool) -> Result:
    """Adds a level and its warnings to the result, unless the level sent nothing."""
    if not (samples.outcomes.counts.total or samples.warmup.counts.total):
        return result
    level = summarize(result.settings, len(result.levels), samples, effort)
    warnings = [
        *result.warnings,
        *_failure_warnings(level.label, samples.warmup, "warm-up requests"),
        *_failure_warnings(level.label, samples.outcomes, "requests"),
        *load_warnings(result.settings, level, cut_short=cut_short or result.search is not None),
    ]
    if empty := int(empty_replies(result.settings, samples).sum()):
        warnings.append(
            f"At {level.label}, {empty} of {level.requests.ok} replies were empty, which an SLO "
            "counts as errors. A reasoning model may need a higher --max-tokens."
        )
    if unseen := int(samples.ok["unseen_tokens"].sum()):
        warnings.append(
            f"At {level.label}, the server counted more tokens in {unseen} of {level.requests.ok} "
            "replies than their text can hold, as it does for hidden reasoning. Their TPOT goes by "
            "the chunks and their words, or is left out. Give --tokenizer to count the text."
        )
    if level.client.limited:
        # This warning goes first, since it decides whether the metrics can be trusted at all.
        warnings.insert(
            sum(earlier.client.limited for earlier in result.levels),
            f"At {level.label}, the tester itself was a limit: {level.client.reason}. These "
            f"figures are not the server's alone. {remedy_for_saturation(level)}",
        )
    return replace(result, levels=[*result.levels, level], warnings=warnings)


def finalized(result: Result, status: Status, error: str | None, *, ended_at: str | None) -> Result:
    """Gives the result its final status, its SLO verdict and the warnings about the whole run."""
    verdicts = [verdict.met for level in result.levels for verdict in level.slos]
    # A run that was cut short, or lost part of its load, can miss its SLOs but not meet them.
    whole = status == "completed" and not any(
        lv.client.reason == LOST_SENDER or CLIENT_RESOURCES in lv.errors for lv in result.levels
    )
    judged = verdicts and (whole or not all(verdicts))
    met, levels = all(verdicts) if judged else None, result.levels
    if search := result.search:
        # A search misses SLOs on purpose. Only the level that gave its answer needs warnings.
        met = search.load is not None if search.finished else None
        met = None if met and status == "failed" else met
        levels = levels[-1:] if search.level is None else [levels[search.level]]
    if others := other_models(result):
        named = (
            f"Replies name {listed(others)}, and not {result.settings.model}. Unless that is "
            "another name for it, these figures are another model's, such as a fallback's."
        )
        result = replace(result, warnings=[named, *result.warnings])
    return replace(
        with_warnings(result, *run_warnings(result.settings, levels)),
        status=status,
        error=error,
        ended_at=ended_at,
        slo_met=met,
    )


def _failure_warnings(label: str, outcomes: Outcomes, kind: str) -> Iterator[str]:
    for cause, failed in outcomes.errors.most_common():
        said = f"{cause}: {outcomes.examples[cause]}"
        remedy = remedy_under_load(cause) if outcomes.counts.ok else None
        counted = f"At {label}, {failed} of {outcomes.counts.total} {kind} failed with {said}"
        yield f"{counted} ({remedy})" if remedy else counted
