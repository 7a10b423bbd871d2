"""Who is asking."""

import msgspec


class Person(msgspec.Struct, frozen=True, kw_only=True):
    # None where there are no users, and for the admin key. What these make, only admins see.
    id: str | None
    name: str
    admin: bool
    # What a page must send back with a change. None unless they came with a cookie.
    csrf_token: str | None = None

    def may_see(self, owner_id: str | None) -> bool:
        return self.admin or (owner_id is not None and owner_id == self.id)
