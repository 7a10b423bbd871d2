"""`tokenrig tune`. It describes a workload with the options of `bench`."""

import inspect
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tokenrig.cli.commands.bench import bench, set_parameters
from tokenrig.cli.commands.serve import MODEL_HELP, ConfigOption

DEFAULT_MIN_AGREEMENT = 0.85
_OF_BENCH = (
    *("slo", "prompt", "dataset", "columns", "encoding", "input_tokens", "prefix_tokens"),
    *("think_time", "max_tokens", "temperature", "no_stream", "ignore_eos", "timeout"),
    *("idle_timeout", "thinking", "reasoning_model", "no_usage", "endpoint", "header", "extra"),
    *("tokenizer", "seed", "processes", "turns"),
)


def tune(
    *,
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    config: ConfigOption = None,
    concurrency: Annotated[int, Option(metavar="N", help="Users at once.")] = 1,
    budget: Annotated[
        str, Option(metavar="TIME", help="For the whole search, starts and conversions included.")
    ] = "10m",
    engines: Annotated[
        str | None, Option(metavar="E,E,...", help="Try only these. Default: all those installed.")
    ] = None,
    min_agreement: Annotated[
        float,
        Option(
            metavar="SHARE",
            help="Leave out what agrees less with the unquantized model. 0 lets everything in.",
        ),
    ] = DEFAULT_MIN_AGREEMENT,
    write: Annotated[
        Path | None, Option(metavar="FILE", help="Put the winner into this configuration.")
    ] = None,
    json: Annotated[
        str | None,
        Option("--json", metavar="FILE|-", help="Write the findings; - is standard output."),
    ] = None,
    **workload: Any,
) -> None:
    """Find the engine and settings that serve a model fastest here, within SLOs."""
    from tokenrig.cli.run_tune import search

    search(
        model,
        {**workload, "concurrency": concurrency},
        config=config,
        budget=budget,
        engines=engines,
        min_agreement=min_agreement,
        write=write,
        json=json,
    )


def _take_the_options_of_bench() -> None:
    *own, _ = inspect.signature(tune).parameters.values()
    shared = inspect.signature(bench).parameters
    parameters = [*own, *(shared[n].replace(kind=shared[n].KEYWORD_ONLY) for n in _OF_BENCH)]
    set_parameters(tune, parameters)


_take_the_options_of_bench()
