"""The table of engines. All that the rest of tokenrig knows about an engine is in its spec.

To add an engine, write its folder under `tokenrig/engines/`, and add its name and its `EngineSpec`
here. The table lives in `config` because settings are checked against it. It refers to code by
name, as "module" or "module:function", so that reading it imports no engine's library.
"""

from dataclasses import dataclass
from typing import Literal

# The engines whose models we host. A model that was pulled or imported may use only these.
HostedEngineName = Literal[
    "auto", "native", "llamacpp", "transformers", "openvino", "vllm", "llama-server"
]
EngineName = Literal[HostedEngineName, "openai", "azure"]

# A local engine computes in a worker process of ours. A managed engine is another server, which we
# start and supervise. A remote engine forwards requests to a server that somebody else runs.
EngineKind = Literal["local", "managed", "remote"]


@dataclass(frozen=True)
class WorkerSpec:
    """The process in which a local engine computes."""

    # The function that the process runs. It takes a `Channel`.
    entry: str
    # What to advise when the worker dies of an instruction that the CPU lacks.
    rebuild_advice: str = "Install the engine again on this machine"
    # The engine to suggest when the worker crashes.
    alternative: EngineName = "native"
    # Whether its threads are OpenMP's, which we can bind to cores through the environment.
    uses_openmp: bool = True


@dataclass(frozen=True)
class GpuSpec:
    """How `auto` finds out whether the installed build of an engine can use a GPU."""

    package: str
    # Words in the names of the shared libraries that a GPU build adds to the package.
    library_words: tuple[str, ...]
    # A function without arguments that gives the library's own answer. It runs in a child process.
    probe: str
    # Whether it can also use cards other than NVIDIA's and AMD's, as through Vulkan or SYCL.
    any_vendor: bool = False


@dataclass(frozen=True)
class EngineSpec:
    name: EngineName
    # It takes each field of `ModelSettings` whose `TakenBy` gives this kind, or the engine's name.
    kind: EngineKind
    # The request options that it honours beyond the baseline of `core/capabilities.py`.
    capabilities: frozenset[str] = frozenset()
    # The module with its `async def start(launch: Launch) -> Engine`.
    module: str = "tokenrig.engines.local.engine"
    # The packages that its extra installs. The extra has the engine's name.
    needs: tuple[str, ...] = ()
    # Set for a local engine.
    worker: WorkerSpec | None = None
    # The program that a managed engine runs, unless the `command` setting names another.
    program: str | None = None

    # The format that it reads. Safetensors are converted if this is another.
    file_format: Literal["gguf", "safetensors", "openvino"] = "gguf"
    # A function of (settings, report) that replaces the usual preparation for that format.
    prepare: str | None = None
    # Functions of (settings, path) that raise if a model which we don't convert would not load.
    # The first runs before the weights are downloaded, and the second at the end of a pull.
    check_config: str | None = None
    check_weights: str | None = None

    # Whether `engine = "auto"` tries it. The three fields below only guide that choice.
    auto: bool = False
    gpu: GpuSpec | None = None
    embeds: bool = True
    unsupported_weights: tuple[str, ...] = ()

    @property
    def local(self) -> bool:
        return self.kind == "local"

    @property
    def remote(self) -> bool:
        return self.kind == "remote"


# What our chat templates and reply parsers give to any engine that uses them.
_CHAT = frozenset({"tools", "reasoning_effort"})
# What our scheduler and sampler give to every backend.
_SCHEDULER = _CHAT | {
    *("response_format", "enforced_calls", "echo"),
    *("logit_bias", "top_logprobs", "repetition_penalty"),
}
# Other servers have their own sets, so that a feature added to our sampler is not promised for them
# too.
_MANAGED = _CHAT | {
    *("response_format", "enforced_calls", "media"),
    *("logit_bias", "top_logprobs", "repetition_penalty"),
}
_REMOTE = _CHAT | {
    *("response_format", "enforced_calls", "media", "media_urls", "echo", "suffix", "verbosity"),
    *("logit_bias", "top_logprobs", "repetition_penalty"),
}

# On a CPU, `auto` tries its engines in this order. The first is always installed, and the last for
# each file format is the one that runs the most models of that format.
_SPECS = (
    EngineSpec(
        "native",
        "local",
        _SCHEDULER,
        worker=WorkerSpec(
            "tokenrig.engines.native.worker:run",
            "Delete the kernels folder in tokenrig's cache, so that they are compiled again",
            alternative="llamacpp",
            uses_openmp=False,
        ),
        prepare="tokenrig.backends.native.prepare:prepare_native",
        auto=True,
        embeds=False,
        unsupported_weights=("f32",),
    ),
    EngineSpec(
        "llamacpp",
        "local",
        _SCHEDULER,
        needs=("llama_cpp",),
        worker=WorkerSpec(
            "tokenrig.engines.llamacpp.worker:run",
            "Compile llama.cpp on this machine: run 'pip uninstall llama-cpp-python', and install "
            "the llamacpp extra again with --no-cache-dir",
        ),
        check_weights="tokenrig.backends.llamacpp.backend:check_loadable",
        auto=True,
        gpu=GpuSpec(
            "llama_cpp",
            ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan"),
            "tokenrig.backends.llamacpp.backend:has_gpu",
            any_vendor=True,
        ),
        unsupported_weights=("f32",),
    ),
    EngineSpec(
        "transformers",
        "local",
        _SCHEDULER,
        needs=("torch", "transformers", "sentence_transformers"),
        worker=WorkerSpec(
            "tokenrig.engines.transformers.worker:run", "Install a build of PyTorch for this CPU"
        ),
        file_format="safetensors",
        check_config="tokenrig.backends.transformers.preflight:check_description",
        check_weights="tokenrig.backends.transformers.preflight:check_weights",
        auto=True,
        gpu=GpuSpec(
            "torch", ("torch_cuda", "torch_hip"), "tokenrig.backends.transformers.device:has_gpu"
        ),
        unsupported_weights=("q8_0", "q4_0"),
    ),
    EngineSpec(
        "openvino",
        "local",
        _CHAT,
        "tokenrig.engines.openvino.engine",
        needs=("openvino_genai",),
        worker=WorkerSpec(
            "tokenrig.engines.openvino.worker:run", "Install a build of OpenVINO for this CPU"
        ),
        file_format="openvino",
        embeds=False,
    ),
    EngineSpec(
        "vllm",
        "managed",
        _MANAGED | {"echo"},
        "tokenrig.engines.managed.engine",
        program="vllm",
        file_format="safetensors",
    ),
    EngineSpec(
        "llama-server",
        "managed",
        _MANAGED,
        "tokenrig.engines.managed.engine",
        program="llama-server",
    ),
    EngineSpec("openai", "remote", _REMOTE, "tokenrig.engines.remote.engine"),
    EngineSpec("azure", "remote", _REMOTE, "tokenrig.engines.remote.engine"),
)

ENGINES: dict[str, EngineSpec] = {spec.name: spec for spec in _SPECS}
AUTO_ENGINES = tuple(spec for spec in _SPECS if spec.auto)

# Until `auto` has chosen, a request may use what any candidate offers. The engine that is chosen
# checks the request again.
_AUTO = EngineSpec(
    "auto", "local", frozenset(name for spec in AUTO_ENGINES for name in spec.capabilities)
)


def engine_spec(name: str) -> EngineSpec:
    """Unlike `ENGINES`, this also answers for `auto`."""
    return _AUTO if name == "auto" else ENGINES[name]
