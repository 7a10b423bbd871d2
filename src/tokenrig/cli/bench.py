"""`tokenrig bench`."""

import os
from typing import Annotated, Any, Literal

import typer

from tokenrig.cli.values import read_duration, read_extra, read_header, read_levels


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


def bench(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="A host, a /v1 base, or an endpoint's full URL.")
    ],
    model: Annotated[str | None, _option("NAME", "Default: the server's only model.")] = None,
    concurrency: Annotated[str, _option("N,N,...", "Users at once, for each level.")] = "1",
    requests: Annotated[int | None, _option("N", "Requests in each level.")] = None,
    requests_per_user: Annotated[
        int | None, _option("N", "Requests from each user in each level. Default: 4.")
    ] = None,
    duration: Annotated[
        str | None, _option("TIME", "How long each level starts requests for, such as 30s.")
    ] = None,
    warmup: Annotated[int, _option("N", "Requests before each level, outside its figures.")] = 0,
    prompt: Annotated[str | None, _option("TEXT", "Send this prompt every time.")] = None,
    input_tokens: Annotated[
        int | None, _option("N", "Send random prompts of this length. Default: 128.")
    ] = None,
    prefix_tokens: Annotated[
        int | None, _option("N", "How many of those tokens a level's requests share.")
    ] = None,
    max_tokens: Annotated[int, _option("N", "The most tokens in a reply.")] = 128,
    temperature: Annotated[float | None, _option("T", "Default: the server's.")] = None,
    no_stream: Annotated[bool, _flag("--no-stream", "Ask for whole replies.")] = False,
    ignore_eos: Annotated[
        bool, _flag("--ignore-eos", "Ask for every reply to run to --max-tokens.")
    ] = False,
    timeout: Annotated[str, _option("TIME", "The longest that a request may take.")] = "10m",
    idle_timeout: Annotated[str, _option("TIME", "The longest silence in a request.")] = "2m",
    no_usage: Annotated[bool, _flag("--no-usage", "Don't ask streams for token counts.")] = False,
    endpoint: Annotated[
        Literal["chat", "completions"] | None, typer.Option(help="Default: the URL's, or chat.")
    ] = None,
    header: Annotated[list[str] | None, _option("K:V", "Add a header. Repeatable.")] = None,
    extra: Annotated[str | None, _option("JSON", "Add these fields to each request.")] = None,
    api_key_env: Annotated[
        str | None, _option("NAME", "Send the key that this variable holds.")
    ] = None,
    tokenizer: Annotated[
        str | None, _option("NAME", "A Hugging Face name, a folder or a tokenizer.json.")
    ] = None,
    seed: Annotated[int | None, _option("N", "Repeat the prompts of an earlier run.")] = None,
    name: Annotated[str | None, _option("TEXT", "A label, kept in the result.")] = None,
    json: Annotated[
        str | None, _option("FILE|-", "Write the result document; - is standard output.", "--json")
    ] = None,
) -> None:
    """Load-test an OpenAI-compatible endpoint."""
    from tokenrig.cli.measuring import check_writable, measure
    from tokenrig.loadtest import plan as plans
    from tokenrig.loadtest.run import Run
    from tokenrig.loadtest.target import Target

    target = Target(
        url,
        endpoint=endpoint,
        headers=[read_header(text) for text in header or ()],
        key_variable=api_key_env,
        environment=os.environ,
    )
    duration_s = None if duration is None else read_duration("--duration", duration)
    plan = plans.Plan(
        model=model,
        concurrency=read_levels("--concurrency", concurrency),
        length=plans.choose_length(requests, requests_per_user, duration_s),
        warmup=warmup,
        prompts=plans.choose_prompts(prompt, input_tokens, prefix_tokens),
        request=plans.RequestOptions(
            max_tokens, temperature, not no_stream, ignore_eos, not no_usage, read_extra(extra)
        ),
        timeouts=plans.Timeouts(
            read_duration("--timeout", timeout), read_duration("--idle-timeout", idle_timeout)
        ),
        tokenizer=tokenizer,
        seed=plans.new_seed() if seed is None else seed,
        name=name,
    )
    check_writable(json)
    measure(Run(target, plan), json)
