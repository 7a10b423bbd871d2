"""The `.env` file of the working folder. The command line reads it; the library never does."""

import io
from collections.abc import MutableMapping
from pathlib import Path

from tokenrig.core.errors import InvalidInput
from tokenrig.core.textfile import read_text


def load_dotenv(environment: MutableMapping[str, str], path: Path = Path(".env")) -> None:
    """A variable that is already set wins. Values are literal: a `$` in a key stays one."""
    # A folder of this name is usually a virtual environment.
    if not path.is_file():
        return
    from dotenv.parser import parse_stream

    values = {}
    for binding in parse_stream(io.StringIO(read_text(path))):
        if binding.error or (binding.key and ("=" in binding.key or binding.value is None)):
            # Skipping the line might start a server without its API key, and quoting the line in
            # the error might reveal a key.
            text = binding.original.string
            line = binding.original.line + text[: -len(text.lstrip())].count("\n")
            raise InvalidInput(f"{path}, line {line}, is not NAME=value. Mend or remove it.")
        if binding.key and binding.value is not None:
            values[binding.key] = binding.value
    for key, value in values.items():
        environment.setdefault(key, value)
