"""One module for each architecture, named as GGUF's `general.architecture` names it.

Each has `build(graph: Graph) -> None`. Nothing else has to know of a new one.
"""

import importlib
import pkgutil

from tokenrig.backends.native.graph import Graph
from tokenrig.backends.native.model_file import ModelFile, unsupported
from tokenrig.models.gguf_file import GgufFile


def graph_of(gguf: GgufFile) -> Graph:
    """Raises `CannotRun` for a model that it lacks, and `InvalidInput` for a damaged one."""
    file = ModelFile(gguf)
    if file.architecture not in {module.name for module in pkgutil.iter_modules(__path__)}:
        raise unsupported(f"the {file.architecture!r:.60} architecture")
    graph = Graph(file)
    importlib.import_module(f"{__name__}.{file.architecture}").build(graph)
    file.check_all_used()
    return graph
