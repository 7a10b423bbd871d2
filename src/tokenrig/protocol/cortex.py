"""The bodies of cortex.cpp's routes for managing models."""

import re
from typing import Annotated, Literal
from urllib.parse import unquote

import msgspec
from msgspec import Meta

from tokenrig.core.errors import InvalidInput, unsupported
from tokenrig.protocol.body import Body, Unsupported
from tokenrig.protocol.models import PullTask

Text = Annotated[str, Meta(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Caveat = Annotated[str, Meta(description="What of the request had no effect.")] | None

# The code that tells a failed load from a wrong request, where both are a 400.
LOAD_FAILED = "load_failed"

_LLAMACPP = ("llama-cpp", "cortex.llamacpp", "nitro")
_HUB_FILE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/([^?#]+).*")
_RENAMED = {
    "ctx_len": "context",
    "ngl": "gpu_layers",
    "n_parallel": "slots",
    "cpu_threads": "threads",
    "cache_type": "cache_type",
    "flash_attn": "flash_attention",
    "use_mmap": "mmap",
    "mlock": "mlock",
    "tool_format": "tool_format",
    "caching_enabled": "prefix_cache",
}
# llama.cpp's ways of saying "you choose".
_OPEN = {"ctx_len": (0, -1), "ngl": (-1,), "cpu_threads": (0, -1)}
_NO_VISION = "Serve it with the llama-server engine, and give --mmproj in its args."


class ModelBody(Body, frozen=True):
    fate = "is ignored"

    model: Text


class UnloadRequest(Body, frozen=True):
    fate = ModelBody.fate

    model_id: Text | None = None
    model: Text | None = None

    def name(self) -> str:
        if (name := self.model_id or self.model) is None:
            raise InvalidInput("Name the model in 'model_id' or 'model'.", param="model_id")
        return name


class LoadRequest(ModelBody, frozen=True):
    unsupported = {
        "mmproj": Unsupported(_NO_VISION, ("",)),
        "vision_model": Unsupported(_NO_VISION, (False,)),
        "pre_prompt": Unsupported("Send it as a system message.", ("",)),
        "stop": Unsupported("Send it with each request.", ([], "")),
        "n_predict": Unsupported("Send max_tokens with each request.", (-1,)),
        "grammar_file": Unsupported("Send response_format with each request.", ("",)),
        "grp_attn_n": Unsupported("The context can't exceed the model's own.", (1,)),
        "ctx_shift": Unsupported("A reply ends when the context is full.", (False,)),
    }
    hints = frozenset({"text_model", "grp_attn_w"})

    engine: str | None = None
    model_path: Text | None = None
    llama_model_path: Text | None = None
    ctx_len: int | None = None
    ngl: int | None = None
    n_parallel: int | None = None
    n_batch: int | None = None
    n_ubatch: int | None = None
    cpu_threads: int | None = None
    cache_type: str | None = None
    flash_attn: bool | None = None
    use_mmap: bool | None = None
    mlock: bool | None = None
    caching_enabled: bool | None = None
    tool_format: str | None = None
    cont_batching: bool = True
    embedding: bool = False
    model_type: Literal["llm", "embedding"] | None = None

    @property
    def path(self) -> str | None:
        return self.llama_model_path or self.model_path

    def settings(self) -> dict[str, tuple[str, object]]:
        """By our setting's name: the parameter that gives it, and its value."""
        found: dict[str, tuple[str, object]] = {}
        for param, setting in _RENAMED.items():
            value = getattr(self, param)
            if value is not None:
                found[setting] = param, None if value in _OPEN.get(param, ()) else value
        # We have one size, that of a forward pass, which in llama.cpp is the smaller of the two.
        sizes = {"n_batch": self.n_batch, "n_ubatch": self.n_ubatch}
        if given := [(param, size) for param, size in sizes.items() if size is not None]:
            found["batch_tokens"] = min(given, key=lambda pair: pair[1])
        if not self.cont_batching:
            if self.n_parallel not in (None, 1):
                raise unsupported("cont_batching", "It is always on. Set n_parallel to 1 instead.")
            found["slots"] = "cont_batching", 1
        if self.embedding and self.model_type == "llm":
            raise unsupported("embedding", "A model either writes or embeds. Load it twice.")
        if self.model_type is not None:
            found["task"] = "model_type", "generate" if self.model_type == "llm" else "embed"
        elif self.embedding:
            found["task"] = "embedding", "embed"
        return found


class PullRequest(ModelBody, frozen=True):
    # cortex.cpp's title for people.
    hints = frozenset({"name"})

    id: Annotated[Text, Meta(description="The name to serve it under.")] | None = None
    engine: str | None = None
    weights: str | None = None
    tool_format: str | None = None

    @property
    def source(self) -> str:
        link = _HUB_FILE.fullmatch(self.model)
        return f"{link[1]}:{unquote(link[2])}" if link else self.model


class CancelRequest(Body, frozen=True):
    fate = ModelBody.fate

    taskId: Text


class ImportRequest(ModelBody, frozen=True):
    unsupported = {"option": Unsupported("The file is read where it is.", ("symlink",))}
    hints = PullRequest.hints

    modelPath: Text
    engine: str | None = None
    tool_format: str | None = None


def engine_name(given: str | None) -> str:
    return "llamacpp" if given in _LLAMACPP else given or "auto"


class Done(msgspec.Struct, omit_defaults=True):
    message: str
    warning: Caveat = None


class PullStarted(msgspec.Struct, omit_defaults=True):
    message: str
    task: PullTask
    warning: Caveat = None


class ModelStatus(msgspec.Struct):
    message: str
    model_loaded: bool
    model_data: Annotated[str, Meta(description="JSON.")]


class LoadedModel(msgspec.Struct):
    id: str
    object: Literal["model"]
    engine: str
    start_time: Annotated[int, Meta(description="Unix time in milliseconds.")]
    model_size: int
    ram: int
    vram: Annotated[int | None, Meta(description="Null on a GPU, where it isn't measured.")]


class LoadedModels(msgspec.Struct):
    object: Literal["list"]
    data: list[LoadedModel]


class EngineEntry(msgspec.Struct):
    id: str
    object: Literal["engine"]
    installed: bool
    capabilities: list[str]


class EngineList(msgspec.Struct):
    object: Literal["list"]
    data: list[EngineEntry]
