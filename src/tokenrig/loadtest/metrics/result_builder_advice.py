"""What a reader must know before trusting a run's figures."""

from collections.abc import Callable, Iterator, Sequence

from tokenrig.loadtest.result import Level, Settings

# With fewer requests, that percentile lies between the two slowest.
_FEWEST_FOR_TAILS = {"p95": 20, "p99": 100}
_SHORT_REPLY = 0.9
_MANY_MERGED = 0.2
# About what a chat template puts before every prompt.
_TEMPLATE_TOKENS = 32


def cautions(settings: Settings, levels: Sequence[Level]) -> Iterator[str]:
    def at(applies: Callable[[Level], object]) -> str | None:
        found = [level for level in levels if level.requests.ok and applies(level)]
        return f"At {_listed(found)}" if found else None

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
            f"At {_listed(warm)}, {share:.0%} of the input tokens came from the server's prefix "
            "cache. Prompts that it has not seen will have a longer TTFT."
        )
    fewer = 0
    for tail, fewest in _FEWEST_FOR_TAILS.items():
        if thin := [level for level in levels if fewer < level.requests.ok < fewest]:
            yield (
                f"At {_listed(thin)}, fewer than {fewest} requests succeeded: too few to trust "
                f"{tail} and above."
            )
        fewer = fewest - 1


def _listed(levels: Sequence[Level]) -> str:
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
