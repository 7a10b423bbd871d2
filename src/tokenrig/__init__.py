"""Serve language models behind an OpenAI-compatible API, and measure any such API.

Only the names in `__all__` are public. Every submodule is internal.
"""

import importlib
import typing

from tokenrig.client.bench import bench
from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import (
    Extras,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    ToolCallArguments,
    ToolCallStart,
    Usage,
)
from tokenrig.core.version import __version__

if typing.TYPE_CHECKING:
    from tokenrig.client.clients import AsyncClient, Client, chat, chat_batch, embed, stream
    from tokenrig.client.get_response import get_response
    from tokenrig.client.partial_results import partial_results
    from tokenrig.client.reply import Reply
else:
    # Every worker and every command imports this package, and few of them need the library.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'tokenrig' has no attribute {name!r}")
        modules = {
            "Reply": "reply",
            "get_response": "get_response",
            "partial_results": "partial_results",
        }
        module = modules.get(name, "clients")
        return getattr(importlib.import_module(f"tokenrig.client.{module}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AsyncClient",
    "Client",
    "Extras",
    "Finish",
    "Logprobs",
    "Reasoning",
    "Reply",
    "Text",
    "TokenrigError",
    "ToolCallArguments",
    "ToolCallStart",
    "Usage",
    "__version__",
    "bench",
    "chat",
    "chat_batch",
    "embed",
    "get_response",
    "partial_results",
    "stream",
]
