"""`tokenrig runs`."""

import re
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tokenrig.cli.output import (
    check_distinct_outputs,
    check_writable,
    is_standard_output,
    opened,
    show,
    write_output,
)
from tokenrig.cli.render.text import printable
from tokenrig.core.errors import InvalidInput

if TYPE_CHECKING:
    from tokenrig.loadtest.history import History

runs = typer.Typer(help="Look at, compare and export stored load tests.", no_args_is_help=True)

_AN_ID = "A run's id, enough of its start, or 'last'."
_Id = Annotated[str, typer.Argument(metavar="ID", help=_AN_ID)]
_Json = Annotated[
    str | None, typer.Option("--json", metavar="FILE|-", help="Write JSON; - is standard output.")
]


@runs.command("list")
def list_runs(json: _Json = None) -> None:
    """List the runs, newest first."""
    from tokenrig.cli.render.run_list import list_json, render_list

    check_writable("--json", json)
    with _history() as history:
        results = history.summaries()
    if json is not None:
        write_output(json, list_json(results))
    if not is_standard_output(json):
        show(render_list(results), json)


@runs.command("show")
def show_run(
    run: _Id,
    request: Annotated[
        str | None,
        typer.Option(metavar="LEVEL:NUMBER", help="Show one request. Both count from 0."),
    ] = None,
    json: _Json = None,
) -> None:
    """Show a run's figures, or one of its requests."""
    from tokenrig.cli.render.request import find_request, render_request, request_json
    from tokenrig.cli.render.result import render, render_details

    check_writable("--json", json)
    with _history() as history:
        result = history.result(run)
        record = None if request is None else find_request(history, result, request)
    if json is not None:
        write_output(json, request_json(result, record) if record else result.to_json())
    if is_standard_output(json):
        return
    if record:
        show(render_request(result, record), json)
    else:
        show(f"{render(result)}\n\n{render_details(result)}".strip("\n"), json)


@runs.command()
def compare(
    a: Annotated[str, typer.Argument(metavar="A", help=f"The baseline. {_AN_ID}")],
    b: Annotated[str, typer.Argument(metavar="B", help="The run to judge.")],
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if B is worse.")
    ] = False,
    tolerance: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="How much worse may pass. Default: 5%.")
    ] = None,
    json: _Json = None,
    html: Annotated[
        str | None, typer.Option(metavar="FILE|-", help="Write B's report, with A beside it.")
    ] = None,
) -> None:
    """Say what changed from A to B, and whether by more than noise."""
    import msgspec

    from tokenrig.cli.render.comparison import render_comparison, render_difference
    from tokenrig.loadtest.metrics import compare as comparing
    from tokenrig.loadtest.metrics.compare import workload_differences

    allowed = _read_tolerance("5%" if tolerance is None else tolerance)
    if tolerance is not None and not fail_on_regression:
        raise InvalidInput("--tolerance does nothing by itself. Add --fail-on-regression.")
    check_distinct_outputs(json, html)
    check_writable("--json", json)
    check_writable("--html", html)
    with _history() as history:
        before, after = history.result(a), history.result(b)
        if fail_on_regression and (unlike := workload_differences(before, after)):
            raise InvalidInput(
                f"A and B had different workloads ({'; '.join(map(render_difference, unlike))}), "
                "so B can't be held to A. Repeat one with the other's options, or leave out "
                "--fail-on-regression."
            )
        comparison = comparing.compare(history, before, after)
        if fail_on_regression:
            failures = comparing.failures(comparison, after, allowed)
            failures += comparing.changed_model(before, after)
            failures += comparing.cut_by_cap(before, after)
            failures += comparing.lost_capacity(before, after, allowed)
            comparison = msgspec.structs.replace(comparison, failures=failures)
        if json is not None:
            write_output(json, comparison.to_json())
        show(render_comparison(comparison, before, after), json, html)
        if html is not None:
            from tokenrig.loadtest.report.html import render_report

            write_output(html, render_report(history, after, baseline=before))
    if comparison.failures:
        raise typer.Exit(1)


@runs.command()
def report(
    run: _Id,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", "--html", metavar="FILE|-", help="Default: ID.html."),
    ] = None,
) -> None:
    """Write a run's report as one HTML file."""
    from tokenrig.loadtest.report.html import render_report

    with _history() as history:
        result = history.result(run)
        output = f"{result.id}.html" if output is None else output
        check_writable("--output", output)
        write_output(output, render_report(history, result))
    if not is_standard_output(output):
        show(f"Wrote {printable(output)}.")


@runs.command()
def export(
    run: _Id,
    chunks: Annotated[
        bool, typer.Option("--chunks", help="A row for each chunk, not for each request.")
    ] = False,
    format_name: Annotated[
        Literal["csv", "jsonl", "parquet"] | None,
        typer.Option("--format", help="Default: by the file's extension, or csv."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="FILE|-", help="Default: standard output, or ID.parquet."
        ),
    ] = None,
) -> None:
    """Write a run's requests or chunks as CSV, JSONL or Parquet."""
    from tokenrig.cli.output import choose_format
    from tokenrig.loadtest.report import export as exporting

    with _history() as history:
        result = history.result(run)
        if output is None:
            stem = f"{result.id}-chunks" if chunks else result.id
            output = f"{stem}.parquet" if format_name == "parquet" else "-"
        write = exporting.find_writer(choose_format(format_name, output))
        check_writable("--output", output)
        with opened(output) as file:
            exporting.export(history, result, write, file, chunks=chunks)
    if not is_standard_output(output):
        show(f"Wrote {printable(output)}.", "-")
    if result.status == "running":
        show("The run is still going, so these are the requests stored so far.", "-")
    elif result.status == "queued":
        show("The run is still queued, so it has no requests yet.", "-")


@runs.command()
def stop(run: _Id) -> None:
    """Stop a run that is going or queued, and wait for it to end. What it measured is kept."""
    with _history() as history:
        result = history.stop(history.result(run))
    show(f"Run {result.id} has ended. Its status is {result.status}.")


@runs.command("rm")
def remove(ids: Annotated[list[str], typer.Argument(metavar="ID...", help=_AN_ID)]) -> None:
    """Remove runs and their requests."""
    with _history() as history:
        results = {result.id: result for result in map(history.result, ids)}
        for result in results.values():
            if result.status == "running":
                raise InvalidInput(f"Run {result.id} is running. Use 'tokenrig runs stop' first.")
        for result in results.values():
            history.remove(result)
    show("\n".join(f"Removed {run_id}." for run_id in results))


def _history() -> "History":
    from tokenrig.loadtest.history import History

    return History()


def _read_tolerance(text: str) -> float:
    # A bare 0.05 could mean either 5% or a twentieth of 1%.
    shape = re.fullmatch(r"(\d+(?:\.\d+)?|\.\d+) *%|(0|[1-9]\d*(?:\.\d+)?)", text.strip())
    if shape is None:
        raise InvalidInput(f"--tolerance '{text}' is not a percentage. Write it as 5% or 0.5%.")
    return float(shape[1] or shape[2]) / 100
