"""Decodes a request's bytes into a typed value, or raises an error that names the field."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.core.validation import locate

log = logging.getLogger("tokenrig")

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_AS_BRACKETS = bytes.maketrans(b"{}", b"[]")
# A client that invents names can't fill the log, or memory.
_MAX_NAMES_LOGGED = 256
# cortex.cpp's clients name an engine, but a model always runs on the one it is configured with.
_IGNORED = frozenset({"engine"})


class Unsupported(NamedTuple):
    """An option that would change the reply, and that can't be honoured."""

    remedy: str
    # Values that change nothing, and are accepted. Clients often send these by default.
    neutral: tuple[object, ...] = ()


class Body(msgspec.Struct, kw_only=True, frozen=True):
    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    # Fields that are accepted silently: they don't change the reply, or `extensions.py` reads them.
    hints: ClassVar[frozenset[str]] = frozenset()
    # What becomes of an unknown field, for the log.
    fate: ClassVar[str] = "only the openai and azure engines pass on"


B = TypeVar("B", bound=Body)


class Decoded(NamedTuple, Generic[B]):
    body: B
    # The hints and unknown fields that were sent. Those of a list's items are under the list's
    # name, by index.
    extra: dict[str, Any]


class BodyDecoder:
    def __init__(self, depth_limit: int) -> None:
        self._depth_limit = depth_limit
        self._logged: set[str] = set()

    def decode(self, data: bytes, shape: type[B]) -> Decoded[B]:
        """A field that is `null` counts as left out."""
        fields, known, extra = frozenset(shape.__struct_fields__), {}, {}
        # A plain loop, because other threads can't run during a set operation or a sort.
        for key, value in self.read_object(data).items():
            if value is None:
                continue
            if key in fields:
                known[key] = value
            elif (option := shape.unsupported.get(key)) is not None:
                if value not in option.neutral:
                    raise unsupported(key, option.remedy)
            elif key not in _IGNORED:
                extra[key] = value
                if key not in shape.hints:
                    self._log_once(key, shape.fate)
        try:
            body = msgspec.convert(known, shape, str_keys=True)
        except msgspec.ValidationError as error:
            place, problem = locate(error)
            place = place.removesuffix("[...]")
            raise InvalidInput(f"Invalid '{place}': {problem[:300]}.", param=place) from None
        for key, value in known.items():
            in_list = isinstance(value, list)
            fate = shape.fate if in_list else "is ignored"
            if (unknown := self._unknown(value, getattr(body, key), key, fate)) and in_list:
                extra[key] = unknown
        return Decoded(body, extra)

    def _unknown(self, given: Any, read: object, place: str, fate: str) -> dict[Any, Any]:
        """The values in `given` for which the struct `read` has no field, by key or index."""
        found: dict[Any, Any] = {}
        if isinstance(read, msgspec.Struct):
            for key, value in given.items():
                if key in read.__struct_fields__:
                    if isinstance(value, (dict, list)) and (
                        inner := self._unknown(value, getattr(read, key), f"{place}.{key}", fate)
                    ):
                        found[key] = inner
                elif value is not None:
                    found[key] = value
                    self._log_once(f"{place}.{key}", fate)
        elif isinstance(read, tuple) and read and isinstance(read[0], msgspec.Struct):
            for index, item in enumerate(read):
                if inner := self._unknown(given[index], item, place, fate):
                    found[index] = inner
        return found

    def read_object(self, data: bytes) -> dict[str, Any]:
        if not data.strip():
            raise InvalidInput("The request has no body. Send a JSON object.")
        if nests_deeper(data, self._depth_limit):
            raise InvalidInput(
                f"The body is nested more than {self._depth_limit} deep. "
                "Flatten it, or raise json_depth under [limits]."
            )
        try:
            document = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidInput(f"The body is not valid JSON in UTF-8: {error}.") from None
        if not isinstance(document, dict):
            raise InvalidInput("The body must be a JSON object.")
        return document

    def _log_once(self, key: str, fate: str) -> None:
        key = key[:80]
        if key not in self._logged and len(self._logged) < _MAX_NAMES_LOGGED:
            self._logged.add(key)
            log.warning("Requests have the unknown field %r, which %s.", key, fate)


def nests_deeper(document: bytes, limit: int) -> bool:
    """Exact for valid JSON. Works on the bytes, so that nothing recurses or loops over values."""
    if document.count(b"[") + document.count(b"{") <= limit:
        return False
    plain = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Dropping two neighbouring quotes never moves a bracket into or out of a string.
    marks = plain.translate(_AS_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = b"".join(marks.split(b'"')[::2])
    for _ in range(limit):
        # Each pass removes the innermost level.
        peeled = brackets.replace(b"[]", b"")
        if len(peeled) == len(brackets):
            return b"[" * (limit + 1) in brackets
        brackets = peeled
    return b"[" in brackets
