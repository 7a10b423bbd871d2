"""What the rows of the table are written with."""

from collections import defaultdict

import openai

# By module.
ROWS = defaultdict(list)


class Missing(AssertionError):
    """The server answered, but its answer lacks what the argument names."""


def feature(check):
    ROWS[check.__module__].append(check)
    return check


def refusal(call, *arguments, **options):
    """The 400 that the call must get."""
    try:
        call(*arguments, **options)
    except openai.BadRequestError as error:
        return error
    raise Missing("a refusal")


def reported(reply, field):
    """The value of an optional field, which the reply must have."""
    if (value := getattr(reply, field)) is None:
        raise Missing(field)
    return value
