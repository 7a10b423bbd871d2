"""Qwen3: Qwen2 with a norm on each query and key head."""

from tokenrig.backends.native.architectures.llama import decoder
from tokenrig.backends.native.graph import Graph


def build(graph: Graph) -> None:
    decoder(graph, graph.rope(), head_norms=True)
