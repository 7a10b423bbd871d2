"""Llama, and all that GGUF files under its name, such as Mistral and SmolLM."""

from tokenrig.backends.native.graph import Graph, Rotation


def build(graph: Graph) -> None:
    # Mixtral has this name too.
    graph.file.require("expert_count", 0)
    graph.file.require("expert_used_count", 0)
    decoder(graph, graph.rope(interleaved=True))


def decoder(
    graph: Graph, rope: Rotation, *, head_norms: bool = False, experts: bool = False
) -> None:
    x = graph.embed()
    for layer in graph.layers:
        normed = graph.norm(x, f"{layer}.attn_norm")
        heads = graph.attention(normed, layer, rope, head_norms=head_norms)
        graph.linear(heads, f"{layer}.attn_output", add_to=x)
        normed = graph.norm(x, f"{layer}.ffn_norm")
        if experts:
            graph.experts(normed, layer, add_to=x)
        else:
            graph.linear(graph.gated(normed, layer), f"{layer}.ffn_down", add_to=x)
    graph.logits(graph.norm(x, "output_norm"))
