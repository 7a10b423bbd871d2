"""A test in a few words."""

from collections.abc import Mapping

from tokenrig.console.saved_tests.command import as_typed
from tokenrig.console.saved_tests.document import Test
from tokenrig.loadtest.workload.synthetic import DEFAULT_INPUT_TOKENS


def describe_load(test: Test) -> str:
    options = test.options
    if options.by:
        return f"A search for the most {'requests a second' if options.by == 'rate' else 'users'}"
    if test.trace:
        load = "A trace"
    elif options.rate is not None:
        load = f"{_counted(options.rate, 'request')} a second"
    else:
        load = _counted(options.concurrency or 1, "user")
    if options.requests_per_user:
        return f"{load} \N{MULTIPLICATION SIGN} {_counted(options.requests_per_user, 'request')}"
    if options.requests:
        return f"{load}, {_counted(options.requests, 'request')} in all"
    if options.duration:
        time = as_typed(options.duration)
        return f"{load} for {time}{'s' if time[-1].isdigit() else ''}"
    return load


def describe_prompts(test: Test, files: Mapping[str, str]) -> str:
    options = test.options
    if test.messages:
        return f"{_counted(len(test.messages), 'message')}, the same in every request"
    if options.prompt is not None:
        return "One prompt, the same in every request"
    if files and options.input_tokens is None:
        return f"From {next(iter(files.values()))}"
    return f"Random words, {options.input_tokens or DEFAULT_INPUT_TOKENS} tokens"


def _counted(levels: object, noun: str) -> str:
    text = ", ".join(level.strip() for level in as_typed(levels).split(","))
    return f"{text} {noun}{'' if text == '1' else 's'}"
