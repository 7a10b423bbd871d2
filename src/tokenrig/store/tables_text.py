"""A column for any Python string. PostgreSQL takes no NUL, and no database half a surrogate pair.

Each of those is stored as U+FFFF, which is no character, and four hex digits. So is U+FFFF itself.
"""

import re

import sqlalchemy as sa

_MARK = "\uffff"
_UNSTORABLE = re.compile("[\0\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff(0000|d[89a-f][0-9a-f]{2}|ffff)")


class AnyText(sa.TypeDecorator[str]):
    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and _UNSTORABLE.sub(lambda found: f"{_MARK}{ord(found[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value is None or _MARK not in value:
            return value
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


def text_in(document: sa.ColumnElement[str], *path: str) -> sa.ColumnElement[str]:
    """A string within JSON. PostgreSQL would refuse a whole document for one \\u0000 in it."""
    # Escaped backslashes go first, so that none is taken for the start of an escape.
    plain = sa.func.replace(document, r"\\", r"\u005c")
    plain = sa.func.replace(plain, r"\u0000", r"\uffff0000")
    # SQLite reads JSON from text, and PostgreSQL wants a cast first.
    parsed = sa.cast(plain, sa.Text().with_variant(sa.JSON(), "postgresql"))
    return sa.type_coerce(sa.type_coerce(parsed, sa.JSON)[path].as_string(), AnyText)
