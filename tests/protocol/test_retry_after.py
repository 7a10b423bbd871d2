import pytest

from tokenrig.protocol.retry_after import parse_retry_after

NOON, LATER = "Thu, 01 Jan 1970 12:00:00 GMT", "Thu, 01 Jan 1970 12:00:07 GMT"


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25),
        ({"retry-after-ms": "soon", "retry-after": "1.5"}, 1.5),
        ({"retry-after": LATER}, 4),
        ({"retry-after": LATER, "date": NOON}, 7),
        ({"retry-after": NOON}, 0),
        ({}, None),
        *(({"retry-after": text}, None) for text in ("", "-1", "nan", "inf", "Thu, 99 Jan")),
    ],
)
def test_the_wait_that_is_asked_for(headers, wait):
    assert parse_retry_after(headers.get, now=12 * 3600 + 3) == wait
