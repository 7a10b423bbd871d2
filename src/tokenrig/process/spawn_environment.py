"""What a child inherits of our environment."""

import re
from collections.abc import Callable, Mapping

# Makes a child's environment out of that of the machine it runs on. `dict` keeps all of it.
Filter = Callable[[Mapping[str, str]], Mapping[str, str]]

_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD")


def inherited(parent: Mapping[str, str], wanted: re.Pattern[str]) -> dict[str, str]:
    """The variables whose names start as `wanted`, unless a name suggests a secret."""
    return {k: v for k, v in parent.items() if wanted.match(k) and not _SECRET.search(k)}
