"""`/v1/models`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class Model(msgspec.Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    aliases: tuple[str, ...]
    loaded: bool
    max_model_len: Annotated[
        int | None, Meta(description="The context. Null until loaded, unless it is configured.")
    ]


class ModelList(msgspec.Struct):
    object: Literal["list"]
    data: list[Model]
