"""The newest schema. A change here needs a migration, and a new `REVISION`."""

import re

import sqlalchemy as sa
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
)

_MARK = "\uffff"
_UNSTORABLE = re.compile("[\0\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff(0000|d[89a-f][0-9a-f]{2}|ffff)")

REVISION = "0002"

metadata = MetaData(naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(column_0_label)s"})


class AnyText(sa.TypeDecorator[str]):
    """Text that may contain NUL and lone surrogates, which databases refuse.

    Each of those is stored as U+FFFF, which is no character, and four hex digits. So is U+FFFF
    itself.
    """

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and _UNSTORABLE.sub(lambda found: f"{_MARK}{ord(found[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value is None or _MARK not in value:
            return value
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


def text_in(document: sa.ColumnElement[str], *path: str) -> sa.ColumnElement[str]:
    """Selects a string within a JSON document, even if the document has an escaped NUL.

    PostgreSQL would refuse such a document as a whole, so the escape is replaced first.
    """
    # Escaped backslashes go first, so that none is taken for the start of an escape.
    plain = sa.func.replace(document, r"\\", r"\u005c")
    plain = sa.func.replace(plain, r"\u0000", r"\uffff0000")
    # SQLite reads JSON from text, and PostgreSQL wants a cast first.
    parsed = sa.cast(plain, sa.Text().with_variant(sa.JSON(), "postgresql"))
    return sa.type_coerce(sa.type_coerce(parsed, sa.JSON)[path].as_string(), AnyText)


runs = Table(
    "runs",
    metadata,
    Column("id", AnyText, primary_key=True),
    Column("status", AnyText, nullable=False),
    # Seconds since 1970: when it began or was queued, and the last sign of its tester.
    Column("created_at", Double, nullable=False),
    Column("alive_at", Double, nullable=False),
    Column("stop_asked", Boolean, nullable=False),
    # JSON: the result document so far.
    Column("document", AnyText, nullable=False),
    # JSON: how far the spool has been stored. It changes together with the requests.
    Column("cursor", AnyText, nullable=False),
    # Open pages ask for the list every few seconds, and its rows are long.
    Index("runs_by_age", "created_at", "id"),
    Index("runs_by_status", "status", "created_at", "id"),
)

requests = Table(
    "requests",
    metadata,
    Column("run_id", AnyText, ForeignKey("runs.id"), primary_key=True),
    Column("level", Integer, primary_key=True),
    Column("warmup", Boolean, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("user", BigInteger, nullable=False),
    Column("turn", Integer, nullable=False),
    Column("outcome", AnyText, nullable=False),
    Column("detail", AnyText),
    Column("http_status", Integer),
    Column("request_id", AnyText),
    Column("finish_reason", AnyText),
    Column("start_s", Double, nullable=False),
    Column("start_delay_ms", Double),
    Column("wait_ms", Double, nullable=False),
    Column("connect_ms", Double),
    Column("first_byte_ms", Double),
    Column("ttft_ms", Double),
    Column("first_answer_ms", Double),
    Column("elapsed_ms", Double, nullable=False),
    Column("tpot_ms", Double),
    Column("longest_gap_ms", Double),
    Column("queue_ms", Double),
    Column("prefill_ms", Double),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cached_tokens", BigInteger),
    Column("reasoning_tokens", BigInteger),
    Column("max_tokens", BigInteger),
    Column("token_source", AnyText),
    Column("characters", BigInteger, nullable=False),
    Column("chunk_count", BigInteger),
    # MessagePack of `Chunks`; and of `Transcript`, compressed with zlib.
    Column("chunks", LargeBinary, nullable=False),
    Column("transcript", LargeBinary, nullable=False),
    Index("requests_in_order", "run_id", "level", "start_s"),
)

# Cached summaries of levels, so that pages need not read chunks. They can always be rebuilt.
digests = Table(
    "digests",
    metadata,
    Column("run_id", AnyText, ForeignKey("runs.id"), primary_key=True),
    Column("level", Integer, primary_key=True),
    Column("kind", AnyText, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

users = Table(
    "users",
    metadata,
    Column("id", AnyText, primary_key=True),
    Column("name", AnyText, nullable=False),
    Column("password_hash", AnyText, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("disabled", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("users_by_name", "name", unique=True),
)

sessions = Table(
    "sessions",
    metadata,
    # A hash of the session's token. One row may hold `store_probe.CLOSED_MARK` instead.
    Column("digest", AnyText, primary_key=True),
    # None for a sign-in with the admin key.
    Column("user_id", AnyText, ForeignKey("users.id")),
    Column("expires_at", Double, nullable=False),
)


def _documents(name: str) -> Table:
    """Defines a table whose rows are JSON documents with an owner."""
    return Table(
        name,
        metadata,
        Column("id", AnyText, primary_key=True),
        # A user's id. It outlives the user, and what has none is seen by admins alone.
        Column("owner_id", AnyText),
        Column("created_at", Double, nullable=False),
        Column("updated_at", Double, nullable=False),
        Column("document", AnyText, nullable=False),
    )


targets = _documents("targets")
webhooks = _documents("webhooks")
tests = _documents("tests")
uploads = _documents("uploads")

upload_parts = Table(
    "upload_parts",
    metadata,
    Column("upload_id", AnyText, ForeignKey("uploads.id"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("content", LargeBinary, nullable=False),
)

# A run that was started from the console has one, from when it is queued until it is deleted.
jobs = Table(
    "jobs",
    metadata,
    Column("run_id", AnyText, ForeignKey("runs.id"), primary_key=True),
    Column("owner_id", AnyText),
    Column("test_id", AnyText),
    Column("queued_at", Double, nullable=False),
    # JSON: the test as it was when the run was queued.
    Column("document", AnyText, nullable=False),
    # The console that took it, and when.
    Column("claimed_by", AnyText),
    Column("claimed_at", Double),
    # The last event that webhooks were sent for, and a line for each that did not arrive.
    Column("announced", AnyText),
    Column("undelivered", AnyText),
)
