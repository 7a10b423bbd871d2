"""The form's label for each option, used to reword `bench`'s errors, which name flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tokenrig.console.targets.target import KEY_VARIABLE
from tokenrig.core.errors import InvalidInput

LABELS = {
    "concurrency": "Users",
    "rate": "Requests a second",
    "by": "Search for",
    "max": "Most load to try",
    "arrival": "Arrivals",
    "burstiness": "Burstiness",
    "ramp": "Ramp-up",
    "trace_speed": "Replay speed",
    "requests": "Requests in all",
    "requests_per_user": "Requests per user",
    "duration": "Duration",
    "warmup": "Warm-up requests",
    "max_total_tokens": "Token budget",
    "prompt": "Prompt",
    "encoding": "File encoding",
    "columns": "Columns to send",
    "input_tokens": "Input tokens",
    "prefix_tokens": "Shared prefix",
    "turns": "Turns",
    "think_time": "Think time",
    "max_tokens": "Max output tokens",
    "temperature": "Temperature",
    "no_stream": "Don't stream",
    "ignore_eos": "Always reach the max",
    "timeout": "Timeout",
    "idle_timeout": "Longest silence",
    "thinking": "Thinking",
    "no_usage": "Don't ask for usage",
    "endpoint": "Endpoint",
    "extra": "Extra fields",
    "slo": "SLOs",
    "tokenizer": "Tokenizer",
    "seed": "Seed",
    "processes": "Sender processes",
}
_FILES = {"dataset": "Dataset", "trace": "Trace"}
_OF_THE_TARGET = {
    "model": "the target's model",
    "ca_file": "the target a CA file",
    "reasoning_model": "the target the mark “Reasoning model”",
}
_FLAG = re.compile(r"(?<![\w'-])--([a-z]+(?:-[a-z]+)*)")


def reworded(message: str) -> str:
    def label(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        text = LABELS.get(name) or _FILES.get(name)
        return f"“{text}”" if text else _OF_THE_TARGET.get(name, flag[0])

    message = message.replace(KEY_VARIABLE, "The target's key").replace(", in quotes.", ".")
    return _FLAG.sub(label, message)


@contextmanager
def errors_on_field(otherwise: str, *, files: str | None = None) -> Iterator[None]:
    """Rewords an `InvalidInput`, and sets its `param` to the first option that it names.

    `otherwise` is the field for an error that names none. `files` is the field that the dataset
    came from.
    """
    try:
        yield
    except InvalidInput as error:
        names = (flag.replace("-", "_") for flag in _FLAG.findall(error.message))
        name = next((name for name in names if name in LABELS or name in _FILES), None)
        place = f"options.{name}" if name in LABELS else name or otherwise
        message = reworded(error.message)
        if files == "messages":
            place = files if place == "dataset" else place
            message = message.replace("“Dataset”", "“Messages”")
        raise InvalidInput(message, param=error.param or place) from None
