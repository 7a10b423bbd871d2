"""`tokenrig capacity`. Its options are those of `bench`, with a search in place of the load."""

import copy
import inspect
from typing import Annotated, Any, Literal, get_args

import typer

from tokenrig.cli.commands.bench import bench, run_from_options, set_parameters

# These options are hidden but still parsed, so that the error can say what to use instead.
_REFUSED = ("concurrency", "rate", "trace", "trace_speed", "requests", "requests_per_user")
_HELP = {
    "slo": "What a level must meet, such as 'ttft_p95<500ms'. Required, and repeatable.",
    "duration": "The least time for which each level starts requests. Default: 10s.",
    "arrival": "How a rate's requests are spaced. Default: constant.",
}


def capacity(
    *,
    by: Annotated[
        Literal["concurrency", "rate"],
        typer.Option(help="Search for users at once, or for requests a second."),
    ] = "concurrency",
    max: Annotated[
        float | None,
        typer.Option(metavar="N", help="The most load to try. Default: 1024 users, or 1000/s."),
    ] = None,
    **given: Any,
) -> None:
    """Find the highest load at which an endpoint meets SLOs, and keep the run."""
    run_from_options({**given, "by": by, "max": max})


def _adapted(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, option = get_args(parameter.annotation)
    option = copy.copy(option)
    option.hidden = parameter.name in _REFUSED
    option.help = _HELP.get(parameter.name, option.help)
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])


def _take_the_options_of_bench() -> None:
    *own, _ = inspect.signature(capacity).parameters.values()
    shared = {name: _adapted(each) for name, each in inspect.signature(bench).parameters.items()}
    set_parameters(capacity, [shared.pop("url"), shared.pop("slo"), *own, *shared.values()])


_take_the_options_of_bench()
