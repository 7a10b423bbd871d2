"""Runs a small random model that uses every kernel and weight type, on two builds of the kernels.

python -m tokenrig.backends.native.self_check LIBRARY REFERENCE
"""

import itertools
import sys

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.backend import Slice, SummarizedLogits, SummaryRequest
from tokenrig.backends.native import abi, packing
from tokenrig.backends.native.backend import NativeBackend
from tokenrig.backends.native.graph import Graph
from tokenrig.backends.native.model_file import ModelFile
from tokenrig.backends.native.program import Limits
from tokenrig.models.gguf_file import GgufFile, Tensor

_WIDTH, _VOCABULARY, _EXPERTS, _CONTEXT = 256, 270, 3, 300
_SETTINGS = {
    "block_count": 2,
    "context_length": _CONTEXT,
    "embedding_length": _WIDTH,
    "attention.head_count": 4,
    "attention.head_count_kv": 1,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "expert_count": _EXPERTS,
    "expert_used_count": 2,
}
# The high byte of a float or a scale that keeps weights of each type near 0.05.
_EXPONENTS = {"F32": 0x3D, "BF16": 0x3D, "F16": 0x2A, "Q8_0": 0x12, "Q6_K": 0x02}
_EXPONENTS |= dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1"), 0x1C) | {"Q4_K": 0x05, "Q5_K": 0x02}


def logits(kernels: abi.Kernels, threads: int = 2) -> NDArray[np.float32]:
    tensors = _tensors()
    layout = packing.layout_of(tensors)
    weights = kernels.allocate(layout.size)
    chance = np.random.default_rng(0)
    for name, tensor in tensors.items():
        # Random bytes. Any odd one may be the high byte of a float, so those keep only a sign.
        data = weights[layout.offsets[name] :][: packing.packed_bytes(tensor)]
        data[:] = chance.integers(256, size=len(data), dtype=np.uint8)
        data[1::2] = data[1::2] & 0x80 | (_EXPONENTS[tensor.type] if tensor.shape[1:] else 0x3F)
    limits = Limits(tokens=_CONTEXT, outputs=8, context=_CONTEXT, threads=threads)
    backend = NativeBackend(
        _graph(tensors), kernels, weights, layout, limits, capacity=2 * _CONTEXT, max_seqs=2
    )
    tokens = chance.integers(_VOCABULARY, size=_CONTEXT).tolist()
    length = 260
    (row,) = backend.forward([Slice(0, 0, tokens[:length], True, 0, SummaryRequest(9, 0.7, True))])
    assert isinstance(row, SummarizedLogits)
    rows = [np.array(part, np.float32).ravel() for part in (row, *(row.summary or ()))]
    backend.copy(0, 1, length)
    # Tiles of every size, over a shared prefix and then alone.
    for count in range(1, 7):
        batch = [Slice(0, length, tokens[length : length + count], True, count - 1)]
        if count == 2:
            batch.append(Slice(1, 260, tokens[:1], True))
        rows.append(np.hstack(backend.forward(batch)))
        length += count
    return np.concatenate(rows)


def _tensors() -> dict[str, Tensor]:
    square, head = (_WIDTH, _WIDTH), _WIDTH // 4
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (_VOCABULARY, _WIDTH), "norm": (_WIDTH,)}
    for layer in ("blk.0", "blk.1"):
        shapes |= {f"{layer}.{name}": square for name in ("attn_q", "attn_output", "ffn_gate")}
        shapes |= {f"{layer}.{name}": square for name in ("ffn_up", "ffn_down")}
        shapes |= {f"{layer}.attn_{part}": (head, _WIDTH) for part in "kv"}
        shapes |= {f"{layer}.attn_{part}_norm": (head,) for part in "qk"}
    shapes |= {f"moe.ffn_{part}_exps": (_EXPERTS, *square) for part in ("gate", "up", "down")}
    shapes["moe.ffn_gate_inp"] = (_EXPERTS, _WIDTH)
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    named["blk.0.attn_q.bias"] = (_WIDTH,)
    types = itertools.cycle(reversed(abi.WEIGHT_TYPES))
    return {
        name: Tensor(name, next(types) if shape[1:] else "F32", shape, "", 0, 0)
        for name, shape in named.items()
    }


def _graph(tensors: dict[str, Tensor]) -> Graph:
    metadata = {f"check.{key}": value for key, value in _SETTINGS.items()}
    graph = Graph(
        ModelFile(GgufFile("", [], metadata | {"general.architecture": "check"}, tensors))
    )
    x = graph.embed()
    for layer, odd in zip(graph.layers, (False, True), strict=True):
        rope = graph.rope(interleaved=odd)
        heads = graph.attention(
            graph.norm(x, "norm"), layer, rope, head_norms=odd, window=150 * odd
        )
        graph.linear(heads, f"{layer}.attn_output", add_to=x)
        hidden = graph.gated(graph.norm(x, "norm"), layer, gelu=odd)
        graph.norm(graph.linear(hidden, f"{layer}.ffn_down"), "norm", add_to=x)
    graph.experts(graph.norm(x, "norm"), "moe", add_to=x)
    graph.logits(graph.norm(x, "norm"), softcap=30)
    return graph


def main() -> None:
    checked, reference = (logits(abi.Library(path)) for path in sys.argv[1:])
    if not (np.isfinite(checked).all() and checked.std() > 0):
        sys.exit("their logits are not numbers, or all the same")
    if not np.array_equal(checked, reference):
        sys.exit("their logits differ from the plain kernels'")


if __name__ == "__main__":
    main()
