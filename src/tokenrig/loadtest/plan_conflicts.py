"""Options that don't go together. One that would do nothing is refused, never dropped."""

from tokenrig.core.errors import InvalidInput
from tokenrig.loadtest.options import Options, flag
from tokenrig.loadtest.rows import Endpoint

_ONE_OF = (
    ("concurrency", "rate", "trace"),
    ("requests", "requests_per_user", "duration"),
    ("prompt", "dataset", "input_tokens"),
    ("prompt", "dataset", "prefix_tokens"),
    ("dataset", "trace"),
)
_NEEDS = {
    "arrival": ("rate",),
    "trace_speed": ("trace",),
    "encoding": ("dataset", "trace"),
    "columns": ("dataset", "trace"),
    "max": ("by",),
}
_NOT_WITH = {"requests_per_user": ("rate", "trace"), "ramp": ("trace",)}
_NOT_IN_A_SEARCH = {
    ("concurrency", "rate", "trace", "trace_speed"): "it chooses the load. Use --by and --max",
    ("requests", "requests_per_user"): "its levels are timed. Use --duration",
}
_OF_CHAT = ("turns", "thinking", "reasoning_model")
_NOT_FOR: dict[Endpoint, tuple[str, ...]] = {
    "chat": (),
    "completions": _OF_CHAT,
    "embeddings": (*_OF_CHAT, "max_tokens", "temperature", "ignore_eos"),
    # Both always give their usage.
    "responses": ("no_usage",),
    "messages": ("no_usage", "reasoning_model"),
}


def check_conflicts(options: Options, endpoint: Endpoint) -> None:
    if options.by:
        _check_search(options)
    for names in _ONE_OF:
        if len(given := options.given(*names)) > 1:
            raise InvalidInput(f"Give just one of {' and '.join(given)}.")
    for name, needed in _NEEDS.items():
        searched = options.by in needed
        if options.given(name) and not (options.given(*needed) or searched):
            either = " or ".join(map(flag, needed))
            raise InvalidInput(f"{flag(name)} needs {either}. Add that, or leave it out.")
    for name, others in _NOT_WITH.items():
        if options.given(name) and (given := options.given(*others)):
            raise InvalidInput(f"{flag(name)} does not go with {given[0]}. Leave one out.")
    if options.burstiness is not None and options.arrival != "gamma":
        raise InvalidInput("--burstiness needs --arrival gamma. Add that, or leave it out.")
    if given := options.given(*_NOT_FOR[endpoint]):
        raise InvalidInput(f"{given[0]} does not apply to {endpoint}. Leave it out.")


def _check_search(options: Options) -> None:
    for names, reason in _NOT_IN_A_SEARCH.items():
        if given := options.given(*names):
            raise InvalidInput(f"{given[0]} does not apply to a search: {reason}.")
    if not options.slo:
        raise InvalidInput("A search needs something to meet. Give --slo, such as 'ttft_p95<1s'.")
    if options.arrival and options.by != "rate":
        raise InvalidInput("--arrival needs --by rate. Add that, or leave it out.")
