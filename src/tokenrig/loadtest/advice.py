"""What a reader must know before trusting a run's figures, and what to do about a failure."""

from collections.abc import Callable, Iterator, Sequence

from tokenrig.loadtest.keys import Secrets
from tokenrig.loadtest.reply import Failed
from tokenrig.loadtest.result import Level, Settings

# With fewer, the 95th percentile lies between the two slowest requests.
_FEWEST_FOR_TAILS = 20
_SHORT_REPLY = 0.9
_CHECK_KEY = "Name the variable that holds a valid key with --api-key-env."
_REMEDIES = {
    "connect": "Check the URL, and that the server is running.",
    "tls": "Check that the URL should be https://. To trust a private CA, set SSL_CERT_FILE.",
    "malformed_reply": "Check the URL's scheme, port and path.",
    "http_400": "Check --model and the request options.",
    "http_401": _CHECK_KEY,
    "http_403": _CHECK_KEY,
    "http_404": "Check --model and the URL's path.",
    "http_405": "Check the URL's path.",
    "http_422": "Check --model and the request options.",
    "http_429": "Lower --concurrency, or raise the quota.",
}


def explain(failure: Failed, secrets: Secrets) -> str:
    redirected = failure.cause.startswith("http_3")
    remedy = "Give the URL that answers." if redirected else _REMEDIES.get(failure.cause)
    said = f"{failure.cause}: {secrets.quote(failure.detail)}"
    return f"{said}\n{remedy}" if remedy else said


def users(*counts: int) -> str:
    *others, last = map(str, counts)
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"{listed} {'user' if counts == (1,) else 'users'}"


def cautions(settings: Settings, levels: Sequence[Level]) -> Iterator[str]:
    def at(applies: Callable[[Level], object]) -> str | None:
        found = [level.concurrency for level in levels if level.requests.ok and applies(level)]
        return f"At {users(*found)}" if found else None

    if where := at(lambda level: level.token_source == "chunks"):
        yield (
            f"{where}, the server gave no usage, so each chunk was counted as one token, which "
            "may be too few. Give --tokenizer."
        )
    if where := at(lambda level: level.token_source is None):
        yield f"{where}, the server gave no usage, so tokens were not counted. Give --tokenizer."
    if settings.stream and (where := at(lambda level: level.ttft_ms is None)):
        yield f"{where}, the server streamed no text, so there is no TTFT or TPOT."
    if where := at(lambda level: level.concurrency > (settings.requests or level.concurrency)):
        yield f"{where}, there were fewer requests than users. Raise --requests."
    if where := at(lambda level: _ended_short(level, settings.max_tokens)):
        remedy = (
            "The server may not know ignore_eos." if settings.ignore_eos else "Try --ignore-eos."
        )
        yield f"{where}, replies were shorter than the {settings.max_tokens} tokens asked. {remedy}"
    if settings.input_tokens is None and sum(level.requests.total for level in levels) > 1:
        yield (
            "Every request had the same prompt, which a server may answer from its cache. "
            "--input-tokens makes prompts that differ."
        )
    if where := at(lambda level: level.requests.ok < _FEWEST_FOR_TAILS):
        yield (
            f"{where}, fewer than {_FEWEST_FOR_TAILS} requests succeeded: too few to trust p95 "
            "and above."
        )


def _ended_short(level: Level, asked: int | None) -> bool:
    if asked is None or level.output_tokens is None or level.token_source == "chunks":
        return False
    return level.output_tokens < _SHORT_REPLY * asked * level.requests.ok
