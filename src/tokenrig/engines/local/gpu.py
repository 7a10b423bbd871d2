"""Whether an installed engine can use this machine's GPU.

Only the engine's library can tell for sure. It is asked in a child, so that it stays out of this
process, and only if the machine's devices and the library's files leave the answer open.
"""

import importlib.util
import os
import pkgutil
import sys
from pathlib import Path

from tokenrig.config.engine_specs import ENGINES
from tokenrig.config.machine import has_gpu
from tokenrig.engines.local.environment import worker_environment
from tokenrig.process.channel import Channel, FrameReader
from tokenrig.process.child import Child

_answers: dict[str, bool] = {}


async def uses_gpu(engine: str) -> bool:
    if not may_use_gpu(engine):
        return False
    if engine not in _answers:
        _answers[engine] = await _ask(engine)
    return _answers[engine]


def may_use_gpu(engine: str) -> bool:
    """A quick answer from files alone. False is certain, and True is not."""
    gpu = ENGINES[engine].gpu
    if gpu is None:
        return False
    on_a_mac = sys.platform == "darwin"
    other_card = gpu.any_vendor and any(Path("/dev/dri").glob("renderD*"))
    if not (on_a_mac or other_card or has_gpu(os.environ)):
        return False
    if (spec := importlib.util.find_spec(gpu.package)) is None or spec.origin is None:
        return False
    libraries = [path.name for path in Path(spec.origin).parent.glob("lib/*")]
    # A build that uses the system's libraries has none of its own to judge by.
    if on_a_mac or not libraries:
        return True
    return any(word in name for name in libraries for word in gpu.library_words)


async def _ask(engine: str) -> bool:
    gpu = ENGINES[engine].gpu
    assert gpu is not None
    answers: list[bool] = []
    environment = worker_environment(os.environ, every_core=False)
    child = Child(f"{__name__}:run", FrameReader[bool](bool), answers.append, environment)
    try:
        await child.connect()
        child.send(gpu.probe)
        await child.ended()
    finally:
        await child.close()
    return any(answers)


def run(channel: Channel) -> None:
    """Entry point."""
    probe = pkgutil.resolve_name(channel.receive_one(str))
    channel.send(probe())
