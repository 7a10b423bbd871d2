"""Puts a remote's own fields into a reply, beside ours."""

from typing import Any

import msgspec
from msgspec import UNSET


def with_fields(ours: msgspec.Struct, theirs: dict[str, Any]) -> Any:
    """What to encode in place of `ours`. Where both have a field, ours stays."""
    if not theirs:
        return ours
    config = ours.__struct_config__
    fields = {config.tag_field: config.tag} if config.tag_field else {}
    fields |= {k: value for k, value in msgspec.structs.asdict(ours).items() if value is not UNSET}
    for name, value in theirs.items():
        own: Any = fields.setdefault(name, value)
        if isinstance(own, msgspec.Struct) and isinstance(value, dict):
            fields[name] = with_fields(own, value)
    return fields
