"""The requests and replies of the admin API, which manages models under /admin/models."""

from typing import Annotated

import msgspec
from msgspec import Meta

from tokenrig.protocol.body import Body, Unsupported
from tokenrig.protocol.models import PullTask

ADMIN_MODELS = "/admin/models"

Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Caveat = Annotated[str, Meta(description="What of the request had no effect.")] | None


class NamedModel(Body, frozen=True):
    # Other routes ignore `engine`, so it must be refused by name where it is not a field.
    unsupported = {"engine": Unsupported("A model keeps the engine that it was added with.")}
    fate = "is refused"

    model: Annotated[Text, Meta(description="A model's name or alias.")]


class LoadModel(NamedModel, frozen=True):
    """Every field but `model` overrides the model's setting of the same name."""

    context: int | None = None
    slots: int | None = None
    threads: int | None = None
    batch_tokens: int | None = None
    gpu_layers: int | None = None
    cache_type: str | None = None
    flash_attention: bool | None = None
    mmap: bool | None = None
    mlock: bool | None = None
    prefix_cache: bool | None = None
    tool_format: str | None = None
    task: str | None = None

    def settings(self) -> dict[str, object]:
        fields = msgspec.structs.asdict(self)
        del fields["model"]
        return {setting: value for setting, value in fields.items() if value is not None}


class PullModel(Body, frozen=True):
    fate = NamedModel.fate

    model: Annotated[
        Text, Meta(description="A Hugging Face name or file link, or a path on the server.")
    ]
    name: Annotated[Text, Meta(description="The name to serve it under.")] | None = None
    engine: str | None = None
    weights: Annotated[str, Meta(description="What to convert safetensors to.")] | None = None
    tool_format: str | None = None


class ImportModel(Body, frozen=True):
    fate = NamedModel.fate

    model: Annotated[Text, Meta(description="The name to serve it under.")]
    path: Annotated[Text, Meta(description="A file or folder on the server's machine.")]
    engine: str | None = None
    tool_format: str | None = None


class Done(msgspec.Struct, omit_defaults=True):
    message: str
    warning: Caveat = None


class LoadDone(msgspec.Struct, omit_defaults=True):
    message: str
    model: Annotated[str, Meta(description="The model's name, even if an alias was given.")]
    ignored: Annotated[
        list[str], Meta(description="Fields that had no effect because it was already loaded.")
    ]
    warning: Caveat = None


class PullStarted(msgspec.Struct, omit_defaults=True):
    message: str
    task: PullTask
    warning: Caveat = None
