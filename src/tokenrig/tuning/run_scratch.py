"""The folder in which a search keeps its servers' homes and its trials."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tokenrig.core.errors import TokenrigError
from tokenrig.core.scratch import scratch_in


@contextlib.contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """Meanwhile it is this process's home, so that trials stay out of the user's own runs."""
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(scratch_in(folder))
        except OSError as error:
            raise TokenrigError(
                f"Cannot write in {folder}: {error.strerror}. Set TOKENRIG_HOME to another folder."
            ) from None
        for name, value in {"TOKENRIG_HOME": str(scratch), "TOKENRIG_DATABASE_URL": ""}.items():
            stack.callback(_set, name, os.environ.get(name))
            _set(name, value)
        yield scratch


def _set(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value
