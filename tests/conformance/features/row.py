"""What the rows of the table are written with."""

from collections import defaultdict

import openai
import pytest

# By module.
ROWS = defaultdict(list)


def feature(check):
    ROWS[check.__module__].append(check)
    return check


def refusal(call, *arguments, **options):
    with pytest.raises(openai.BadRequestError) as raised:
        call(*arguments, **options)
    return raised.value
