"""Which database to use. No message here repeats the URL, since it may hold a password."""

import os
from pathlib import Path

import sqlalchemy as sa

from tokenrig.core.errors import InvalidInput

URL_VARIABLE = "TOKENRIG_DATABASE_URL"
_EXAMPLES = "postgresql://user:password@host/name or sqlite:////data/runs.db"


def database_url(home: Path) -> sa.URL:
    if not (typed := os.environ.get(URL_VARIABLE)):
        return sa.URL.create("sqlite", database=str(home / "tokenrig.db"))
    try:
        url = sa.make_url(typed)
    except (sa.exc.ArgumentError, ValueError):
        raise malformed() from None
    kind = url.drivername.partition("+")[0]
    if kind == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise InvalidInput(f"{URL_VARIABLE} must name a file, as in sqlite:////data/runs.db.")
        return url
    if kind not in ("postgres", "postgresql"):
        raise malformed()
    # Part of the password would be taken for the host, which errors name.
    if typed.count("@") > 1 or "password=" in (url.password or ""):
        raise InvalidInput(f"In {URL_VARIABLE}, write an @ in the user or the password as %40.")
    return url.set(drivername="postgresql+psycopg")


def malformed() -> InvalidInput:
    return InvalidInput(f"{URL_VARIABLE} is not a URL such as {_EXAMPLES}.")
