"""Gemma 3's text model: a norm after each block too, GELU, and mostly sliding windows."""

from tokenrig.backends.native.graph import Graph

# The 27B model scales its scores by another size than its heads', and GGUF has no key for that.
_LAYERS_OF_27B = 62


def build(graph: Graph) -> None:
    file = graph.file
    window = file.size("attention.sliding_window", 0, least=0, most=2**30)
    global_rope = graph.rope()
    local_rope = graph.rope(base=file.number("rope.freq_base_swa", 10000))
    size = graph.width // graph.heads if len(graph.layers) == _LAYERS_OF_27B else graph.head_size
    x = graph.embed(scale=graph.width**0.5)
    for layer, slides in zip(graph.layers, _sliding_layers(graph), strict=True):
        local = slides and window > 0
        heads = graph.attention(
            graph.norm(x, f"{layer}.attn_norm"),
            layer,
            local_rope if local else global_rope,
            head_norms=True,
            window=window if local else 0,
            scale=max(size, 1) ** -0.5,
        )
        attended = graph.linear(heads, f"{layer}.attn_output")
        graph.norm(attended, f"{layer}.post_attention_norm", add_to=x)
        hidden = graph.gated(graph.norm(x, f"{layer}.ffn_norm"), layer, gelu=True)
        graph.norm(graph.linear(hidden, f"{layer}.ffn_down"), f"{layer}.post_ffw_norm", add_to=x)
    graph.logits(graph.norm(x, "output_norm"), softcap=file.number("final_logit_softcapping", 0))


def _sliding_layers(graph: Graph) -> list[bool]:
    """The file lists them, or says that every n-th layer sees everything."""
    key, count = "attention.sliding_window_pattern", len(graph.layers)
    if isinstance(listed := graph.file.setting(key, None), list):
        if len(listed) != count:
            raise graph.file.damaged(f"{key} lists {len(listed)} layers of {count}")
        return [bool(slides) for slides in listed]
    period = graph.file.size(key, 6, least=0)
    return [period == 0 or (layer + 1) % period > 0 for layer in range(count)]
