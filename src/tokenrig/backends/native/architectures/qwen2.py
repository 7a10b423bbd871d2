"""Qwen2 and Qwen2.5: Llama with biases, whose heads rotate by halves."""

from tokenrig.backends.native.architectures.llama import decoder
from tokenrig.backends.native.graph import Graph


def build(graph: Graph) -> None:
    decoder(graph, graph.rope())
