"""A run's result, as its levels are added and it ends."""

from collections.abc import Iterator

from msgspec.structs import replace

from tokenrig.loadtest.exchange import CLIENT_RESOURCES
from tokenrig.loadtest.failure_remedies import LOST_SENDER, remedy_for_strain, remedy_under_load
from tokenrig.loadtest.metrics.level import Effort, summarize
from tokenrig.loadtest.metrics.result_builder_advice import cautions
from tokenrig.loadtest.metrics.result_builder_shortfalls import shortfalls
from tokenrig.loadtest.metrics.samples import Outcomes, Samples
from tokenrig.loadtest.metrics.slo_check import empty_replies
from tokenrig.loadtest.model_names import listed, other_models
from tokenrig.loadtest.result import Result, Status


def warned(result: Result, *warnings: str) -> Result:
    return replace(result, warnings=[*result.warnings, *warnings])


def with_level(result: Result, samples: Samples, effort: Effort, *, cut_short: bool) -> Result:
    """A level in which nothing was sent is left out."""
    if not (samples.outcomes.counts.total or samples.warmup.counts.total):
        return result
    level = summarize(result.settings, len(result.levels), samples, effort)
    warnings = [
        *result.warnings,
        *_failures(level.label, samples.warmup, "warm-up requests"),
        *_failures(level.label, samples.outcomes, "requests"),
        *shortfalls(result.settings, level, cut_short=cut_short or result.search is not None),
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
        # Before all others, since it decides whether the rest can be believed.
        warnings.insert(
            sum(earlier.client.limited for earlier in result.levels),
            f"At {level.label}, the tester itself was a limit: {level.client.reason}. These "
            f"figures are not the server's alone. {remedy_for_strain(level)}",
        )
    return replace(result, levels=[*result.levels, level], warnings=warnings)


def closed(result: Result, status: Status, error: str | None, *, ended_at: str | None) -> Result:
    verdicts = [verdict.met for level in result.levels for verdict in level.slos]
    # A run that was cut short, or lost part of its load, can miss its SLOs but not meet them.
    whole = status == "completed" and not any(
        lv.client.reason == LOST_SENDER or CLIENT_RESOURCES in lv.errors for lv in result.levels
    )
    judged = verdicts and (whole or not all(verdicts))
    met, levels = all(verdicts) if judged else None, result.levels
    if search := result.search:
        # Its misses are part of the work, and only its answer's level has to be trusted.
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
        warned(result, *cautions(result.settings, levels)),
        status=status,
        error=error,
        ended_at=ended_at,
        slo_met=met,
    )


def _failures(label: str, outcomes: Outcomes, kind: str) -> Iterator[str]:
    for cause, failed in outcomes.errors.most_common():
        said = f"{cause}: {outcomes.examples[cause]}"
        remedy = remedy_under_load(cause) if outcomes.counts.ok else None
        counted = f"At {label}, {failed} of {outcomes.counts.total} {kind} failed with {said}"
        yield f"{counted} ({remedy})" if remedy else counted
