"""A load test as it was asked for, on the command line or from Python."""

import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, Literal

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import locate, suggest
from tokenrig.loadtest.capacity.document import By
from tokenrig.loadtest.result import Arrival
from tokenrig.loadtest.rows import Endpoint

_Time = str | float


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """Each is the flag of the same name. None is one that was not given."""

    url: str
    model: str | None = None
    concurrency: str | int | list[int] | None = None
    rate: str | float | list[float] | None = None
    arrival: Arrival | None = None
    burstiness: float | None = None
    ramp: _Time | None = None
    trace: str | None = None
    trace_speed: float | None = None
    requests: int | None = None
    requests_per_user: int | None = None
    duration: _Time | None = None
    warmup: int = 0
    max_total_tokens: int | None = None
    prompt: str | None = None
    dataset: str | None = None
    encoding: str | None = None
    columns: str | list[str] | None = None
    input_tokens: str | int | tuple[int, int] | None = None
    prefix_tokens: int | None = None
    turns: int | None = None
    think_time: _Time | tuple[_Time, _Time] | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    no_stream: bool = False
    ignore_eos: bool = False
    timeout: _Time = "10m"
    idle_timeout: _Time = "2m"
    thinking: Literal["on", "off"] | bool | None = None
    reasoning_model: bool = False
    no_usage: bool = False
    endpoint: Endpoint | None = None
    header: list[str] | dict[str, str] | None = None
    extra: str | dict[str, Any] | None = None
    api_key_env: str | None = None
    ca_file: str | None = None
    slo: str | list[str] | None = None
    tokenizer: str | None = None
    seed: int | None = None
    name: str | None = None
    processes: int | None = None
    # Setting `by` makes the run a capacity search.
    by: By | None = None
    max: float | None = None
    ray: str | None = None

    def given(self, *names: str) -> list[str]:
        """The flags of those options among `names` that were given."""
        values = ((name, getattr(self, name)) for name in names)
        unset = {field.name: field.default for field in msgspec.structs.fields(self)}
        return [flag(name) for name, value in values if value is not unset[name]]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_columns(given: str | list[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    names = tuple(name.strip() for name in (given.split(",") if isinstance(given, str) else given))
    if not names or not all(names) or len({name.casefold() for name in names}) < len(names):
        raise InvalidInput("--columns must name each column once, such as context,question.")
    return names


def read_options(given: Mapping[str, Any]) -> Options:
    known = Options.__struct_fields__
    for name, value in given.items():
        if name not in known:
            raise InvalidInput(f"There is no option '{name}'. {suggest(name, known)}")
        if isinstance(value, str):
            _check_text(name, value)
    try:
        return msgspec.convert({name: _plain(value) for name, value in given.items()}, Options)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"The option {': '.join(locate(error))}.") from None
    except UnicodeEncodeError:
        raise InvalidInput("An option is not UTF-8 text. Check the terminal's encoding.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    # This converts numpy's arrays and numbers.
    return value.tolist() if hasattr(value, "tolist") else value


def _check_text(name: str, text: str) -> None:
    if not text:
        raise InvalidInput(f"{flag(name)} is empty. Give it a value, or leave it out.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInput(
            f"{flag(name)} is not UTF-8 text. Check the terminal's encoding."
        ) from None
