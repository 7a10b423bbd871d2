"""Spoils valid input: a JSON value field by field, or bytes at random."""

import json
import random
from collections.abc import Iterator, Sequence
from typing import Any

ODD: list[Any] = [
    *(None, True, 0, -1, 0.5, 1e-320, 1e308, 2**31, 2**63, 10**30, float("nan")),
    *("", " ", "\0", "\ud800", "é😀\"'\\\n{{ <s>", "a" * 300),
    *([], [None], [[]], [""], [10**30], {}, {"": None}, {"type": "\0"}, {"a": 10**30}),
]
_GONE = object()
_SCRAPS = [bytes([byte]) for byte in b'\0\r\n"\\,;:{}[]-.0\xff\xc3'] + [
    *(json.dumps(value).encode() for value in ODD),
    *(b"\n\n", b"\xef\xbb\xbf", b"1e999", b"9" * 5000, b"[" * 2000, "²٣".encode()),
]


def field_by_field(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Each copy of `value` that has one field or item odd or gone, with what was done to it."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        here = f"{place}/{key}"
        yield f"{here} gone", _with(value, key, _GONE)
        for odd in ODD:
            yield f"{here} = {odd!a:.30}", _with(value, key, odd)
        for change, inner in field_by_field(value[key], here):
            yield change, _with(value, key, inner)


def _with(value: Any, key: Any, new: Any) -> Any:
    copy = value.copy()
    if new is _GONE:
        del copy[key]
    else:
        copy[key] = new
    return copy


def spoiled(samples: Sequence[bytes], chance: random.Random) -> bytes:
    """One of the samples, with up to four spans cut, overwritten or spliced in."""
    data = chance.choice(samples)
    for _ in range(chance.randint(1, 4)):
        other = chance.choice(samples)
        at, start = chance.randint(0, len(data)), chance.randint(0, len(other))
        new = chance.choice([b"", chance.choice(_SCRAPS), other[start:][: chance.randint(1, 60)]])
        data = data[:at] + new + data[at + chance.choice([0, 0, 1, 2, 8, 40]) :]
    return data


def in_pieces(data: Any, chance: random.Random) -> list[Any]:
    cuts = sorted(chance.randint(0, len(data)) for _ in range(chance.randint(0, 6)))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True) if a < b]
