"""Lets a command take options that are declared on another."""

import inspect
from collections.abc import Callable, Sequence


def set_parameters(command: Callable[..., None], parameters: Sequence[inspect.Parameter]) -> None:
    """Typer reads both the signature and the annotations."""
    vars(command)["__signature__"] = inspect.Signature(parameters)
    command.__annotations__ = {each.name: each.annotation for each in parameters}
