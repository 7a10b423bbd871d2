"""The table of engines."""

import importlib.util

from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.engine import Engine
from tokenrig.engines.local.engine import LocalEngine


async def start_engine(name: str, settings: ModelSettings, threads: int) -> Engine:
    """`threads` is this model's share of the cores, used unless its settings say otherwise."""
    if not all(importlib.util.find_spec(module) for module in ("llama_cpp", "gguf")):
        raise InvalidInput(
            f"{name} needs the llamacpp engine, which is not installed. "
            'In the tokenrig checkout, run: pip install ".[llamacpp]"'
        )
    return await LocalEngine.start(name, settings, settings.threads or threads)
