"""`/v1/models`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenrig.core.requests import Sampling


class PullFailure(msgspec.Struct):
    message: str
    status: Annotated[int, Meta(description="Below 500 if trying again won't help.")]


class PullTask(msgspec.Struct):
    id: str
    type: Literal["Model"]
    status: Literal["running", "completed", "failed", "cancelled"]
    stage: Literal["checking", "downloading", "converting", "compiling", "packing"]
    done: Annotated[int, Meta(description="Bytes downloaded, or parameters converted.")]
    total: int | None
    error: PullFailure | None
    waiting: Annotated[bool, Meta(description="For another process, which is at `stage`.")] = False
    updated: Annotated[bool, Meta(description="Whether an update found a newer revision.")] = False


ModelState = Literal["unloaded", "loading", "loaded", "unloading", "pulling", "failed"]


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
    state: Annotated[ModelState, Meta(description="Requests can't name one pulling or failed.")]
    engine: str
    origin: Literal["configured", "pulled", "imported", "temporary"]
    load_error: Annotated[str | None, Meta(description="Why its last load failed.")]
    pull: Annotated[PullTask | None, Meta(description="Its last pull on this server.")]
    task: Annotated[str | None, Meta(description="generate or embed, once it is known.")]
    defaults: Annotated[
        Sampling,
        Meta(description="For requests that leave them out. Once loaded, with the model's own."),
    ] = Sampling()


class ModelList(msgspec.Struct):
    object: Literal["list"]
    data: list[Model]


class ActiveModel(Model, kw_only=True):
    remote: bool
    memory_bytes: Annotated[int | None, Meta(description="What counts against memory_limit.")]
    slots: int | None
    in_flight: Annotated[int, Meta(description="Requests, with those that wait for a load.")]
    running: Annotated[int | None, Meta(description="Choices. Null for a remote, or if unloaded.")]
    waiting: int | None
    output_tokens_per_s: Annotated[float, Meta(description="Over the last 2 to 3 seconds.")]
    last_minute: Annotated[list[int], Meta(description="Output tokens a second, oldest first.")]


class ActiveModels(msgspec.Struct):
    models: list[ActiveModel]
