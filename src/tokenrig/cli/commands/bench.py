"""`tokenrig bench`."""

import contextlib
import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal

import typer


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Turns off garbage collection during imports, which create no garbage.

    Collecting would only delay the first request and the exit.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def bench(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A host, a /v1 base, or an endpoint's full URL.")
    ],
    model: Annotated[str | None, _option("NAME", "Default: the server's only model.")] = None,
    concurrency: Annotated[
        str | None, _option("N,N,...", "Closed loop: users at once, for each level. Default: 1.")
    ] = None,
    rate: Annotated[
        str | None, _option("R,R,...", "Open loop: requests a second, for each level.")
    ] = None,
    arrival: Annotated[
        Literal["poisson", "constant", "gamma"] | None,
        typer.Option(help="How a rate's requests are spaced. Default: poisson."),
    ] = None,
    burstiness: Annotated[
        float | None, _option("K", "Gamma's shape: under 1 is burstier than Poisson. Default: 0.5.")
    ] = None,
    ramp: Annotated[
        str | None, _option("TIME", "Raise each level's load from nothing over this time.")
    ] = None,
    trace: Annotated[str | None, _option("PATH", "Replay requests at their timestamps.")] = None,
    trace_speed: Annotated[float | None, _option("X", "Replay this many times as fast.")] = None,
    requests: Annotated[int | None, _option("N", "Requests in each level.")] = None,
    requests_per_user: Annotated[
        int | None, _option("N", "Requests from each user in each level. Default: 4.")
    ] = None,
    duration: Annotated[
        str | None, _option("TIME", "How long each level starts requests. Default for a rate: 30s.")
    ] = None,
    warmup: Annotated[int, _option("N", "Requests before each level, outside its figures.")] = 0,
    max_total_tokens: Annotated[
        int | None, _option("N", "End the run before it spends more tokens, in and out.")
    ] = None,
    prompt: Annotated[str | None, _option("TEXT", "Send this prompt every time.")] = None,
    dataset: Annotated[
        str | None,
        _option("PATH", "Send these prompts: JSONL, JSON, CSV, TSV, text, Parquet or a folder."),
    ] = None,
    columns: Annotated[
        str | None,
        _option("A,B,...", "Make the prompt of these columns, and leave out other text."),
    ] = None,
    encoding: Annotated[
        str | None, _option("NAME", "Of the dataset or trace, if not Unicode, such as cp1252.")
    ] = None,
    input_tokens: Annotated[
        str | None, _option("N|N-N", "Send random prompts of this length. Default: 128.")
    ] = None,
    prefix_tokens: Annotated[
        int | None, _option("N", "How many of those tokens a level's requests share.")
    ] = None,
    turns: Annotated[
        int | None, _option("N", "Hold conversations of this many turns, with the real replies.")
    ] = None,
    think_time: Annotated[
        str | None, _option("TIME", "A user's pause after each reply, such as 2s or 1s-5s.")
    ] = None,
    max_tokens: Annotated[
        int | None, _option("N", "The most tokens in a reply. Default: 128.")
    ] = None,
    temperature: Annotated[float | None, _option("T", "Default: the server's.")] = None,
    no_stream: Annotated[bool, _flag("--no-stream", "Ask for whole replies.")] = False,
    ignore_eos: Annotated[
        bool, _flag("--ignore-eos", "Ask for every reply to run to --max-tokens.")
    ] = False,
    timeout: Annotated[str, _option("TIME", "The longest that a request may take.")] = "10m",
    idle_timeout: Annotated[str, _option("TIME", "The longest silence in a request.")] = "2m",
    thinking: Annotated[
        Literal["on", "off"] | None, typer.Option(help="Default: the model's.")
    ] = None,
    reasoning_model: Annotated[
        bool, _flag("--reasoning-model", "Send max_completion_tokens, and no temperature.")
    ] = False,
    no_usage: Annotated[bool, _flag("--no-usage", "Don't ask streams for token counts.")] = False,
    endpoint: Annotated[
        Literal["chat", "completions", "embeddings", "responses", "messages"] | None,
        typer.Option(help="Default: the URL's, or chat."),
    ] = None,
    header: Annotated[list[str] | None, _option("K:V", "Add a header. Repeatable.")] = None,
    extra: Annotated[str | None, _option("JSON", "Add these fields to each request.")] = None,
    api_key_env: Annotated[
        str | None, _option("NAME", "Send the key that this variable holds.")
    ] = None,
    ca_file: Annotated[str | None, _option("FILE", "Also trust these certificates.")] = None,
    slo: Annotated[
        list[str] | None, _option("RULE", "Such as 'ttft_p95<500ms' or 'errors<1%'. Repeatable.")
    ] = None,
    tokenizer: Annotated[
        str | None, _option("NAME", "A Hugging Face name, a folder, or a tiktoken encoding.")
    ] = None,
    seed: Annotated[
        int | None, _option("N", "Repeat the prompts and arrivals of an earlier run.")
    ] = None,
    name: Annotated[str | None, _option("TEXT", "A label, kept with the run.")] = None,
    processes: Annotated[
        int | None, _option("N", "Sender processes in all. Default: by the load, or one a node.")
    ] = None,
    ray: Annotated[
        str | None, _option("ADDRESS", "Send from this Ray cluster's nodes: HOST:PORT or auto.")
    ] = None,
    json: Annotated[
        str | None, _option("FILE|-", "Write the result document; - is standard output.", "--json")
    ] = None,
    html: Annotated[str | None, _option("FILE", "Write a report in one page.", "--html")] = None,
    show: Annotated[bool, _flag("--show", "Echo one user's replies as they stream.")] = False,
) -> None:
    """Load-test an OpenAI-compatible endpoint, and keep the run."""
    run_from_options(dict(locals()))


def run_from_options(given: dict[str, Any]) -> None:
    json, html, show = given.pop("json"), given.pop("html"), given.pop("show")
    with _without_collections():
        from tokenrig.cli.run_bench import measure

    measure(given, json, html, echo=show)


def set_parameters(command: Callable[..., None], parameters: Sequence[inspect.Parameter]) -> None:
    """Replaces a command's parameters in its signature and its annotations. Typer reads both."""
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
