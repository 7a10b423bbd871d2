"""Whether an installed engine can use this machine's GPU.

Only the engine's library can tell for sure. It is asked in a child, so that it stays out of this
process, and only if the machine's devices and the library's files leave the answer open.
"""

import importlib.util
import os
import sys
from pathlib import Path

from tokenrig.config.machine import has_gpu
from tokenrig.config.settings import ModelSettings
from tokenrig.engines.local.environment import worker_environment
from tokenrig.process.channel import Channel, FrameReader
from tokenrig.process.child import Child

# By engine: its package, and words in the names of the libraries that a GPU build adds to it.
_GPU_BUILDS = {
    "llamacpp": ("llama_cpp", ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan")),
    "transformers": ("torch", ("torch_cuda", "torch_hip")),
}
_answers: dict[str, bool] = {}


async def uses_gpu(engine: str) -> bool:
    if not may_use_gpu(engine):
        return False
    if engine not in _answers:
        _answers[engine] = await _ask(engine)
    return _answers[engine]


def may_use_gpu(engine: str) -> bool:
    """Only looks at files."""
    if engine not in _GPU_BUILDS:
        return False
    on_a_mac = sys.platform == "darwin"
    # Through Vulkan or SYCL, llama.cpp also runs on cards that PyTorch can't use.
    other_card = engine == "llamacpp" and any(Path("/dev/dri").glob("renderD*"))
    if not (on_a_mac or other_card or has_gpu(os.environ)):
        return False
    package, words = _GPU_BUILDS[engine]
    if (spec := importlib.util.find_spec(package)) is None or spec.origin is None:
        return False
    libraries = [path.name for path in Path(spec.origin).parent.glob("lib/*")]
    # A build that uses the system's libraries has none of its own to judge by.
    return on_a_mac or not libraries or any(word in name for name in libraries for word in words)


async def _ask(engine: str) -> bool:
    answers: list[bool] = []
    environment = worker_environment(os.environ, every_core=False)
    child = Child(f"{__name__}:run", FrameReader[bool](bool), answers.append, environment)
    try:
        await child.connect()
        child.send(engine)
        await child.ended()
    finally:
        await child.close()
    return any(answers)


def run(channel: Channel) -> None:
    """Entry point."""
    if channel.receive_one(str) == "llamacpp":
        from tokenrig.backends.llamacpp import backend

        channel.send(backend.has_gpu())
    else:
        from tokenrig.backends.transformers.device import choose_device

        channel.send(choose_device(ModelSettings("any")).type != "cpu")
