"""One page of a long list, and links that keep the rest of a query."""

from typing import Annotated
from urllib.parse import urlencode

import msgspec

from tokenrig.console.route import RequestSchema

PageNumber = Annotated[int, msgspec.Meta(ge=1)]
PageSize = Annotated[int, msgspec.Meta(ge=1, le=1000)]
# Within what any database's integers hold.
LevelIndex = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
RequestNumber = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Paging(msgspec.Struct, frozen=True):
    page: int
    pages: int
    size: int
    total: int

    @classmethod
    def of(cls, page: int, size: int, total: int) -> "Paging":
        """A page past the end is empty, which tells a program that it has read them all."""
        pages = max(1, -(-total // size))
        return cls(min(page, pages + 1), pages, size, total)

    @property
    def skip(self) -> int:
        return (self.page - 1) * self.size


class Query(RequestSchema, frozen=True):
    def link(self, **changes: object) -> str:
        """Returns this query with `changes` as a relative URL, leaving out default values."""
        values = msgspec.structs.asdict(self) | changes
        fields = msgspec.structs.fields(self)
        return "?" + urlencode(
            {f.name: values[f.name] for f in fields if values[f.name] != f.default}
        )
