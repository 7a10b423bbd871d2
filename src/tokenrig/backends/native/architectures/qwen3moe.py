"""Qwen3 with a mixture of experts in each layer."""

from tokenrig.backends.native.architectures.llama import decoder
from tokenrig.backends.native.graph import Graph


def build(graph: Graph) -> None:
    decoder(graph, graph.rope(), head_norms=True, experts=True)
