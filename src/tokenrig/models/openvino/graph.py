"""Builds a Llama-family decoder as an OpenVINO graph, with its weights quantized as constants.

The pipeline rewrites the graph for paged attention, and the CPU plugin fuses its norms and rotary
embeddings. Both work by pattern matching, so we use the same operations, in the same order, as an
export from PyTorch. Projections of the same input are fused into one matmul, as in Phi-3, because
each matmul has a fixed cost.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from tokenrig.config.settings import Weights
from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert.architecture import Architecture
from tokenrig.models.convert.safetensors import StoredTensor
from tokenrig.models.openvino.library import Node, ops, ov
from tokenrig.models.rope import frequencies

Rows = NDArray[np.float32]

_SLAB_VALUES = 2**22
_GROUP = 32

_HEADS_FIRST = (0, 2, 1, 3)


class Constants:
    """Turns weights into graph constants.

    They are kept in the file `spill`, so that a model need not fit in memory to be converted.
    """

    def __init__(
        self,
        stored: Mapping[str, StoredTensor],
        weights: Weights,
        spill: IO[bytes],
        advance: Callable[[int], None],
    ) -> None:
        self._stored = stored
        self._weights = weights
        self._spill = spill
        self._advance = advance
        self._mapped: list[NDArray[Any]] = []

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def rows(self, name: str) -> int:
        return self._stored[name].shape[0]

    def vector(self, name: str) -> Rows:
        return np.concatenate(list(self._slabs((name,))))

    def matrix(self, *names: str, vocabulary: bool = False) -> Node:
        """The rows of all of `names`, as f32."""
        shape = sum(map(self.rows, names)), self._stored[names[0]].shape[1]
        slabs, weights = self._slabs(names), self._weights
        # The embedding and output matrices lose the most quality at four bits.
        if weights == "q4_0" and not vocabulary and shape[1] % _GROUP == 0:
            return ops.reshape(self._rounded(slabs, shape, 4, _GROUP), shape, False)
        if weights in ("q8_0", "q4_0"):
            return self._rounded(slabs, shape, 8, shape[1])
        narrowed = (_narrowed(rows, weights, names[0]) for rows in slabs)
        constant = self._constant(narrowed, shape, getattr(ov.Type, weights))
        if weights == "f32":
            return constant
        widened = ops.convert(constant, np.float32)
        # Without this mark, OpenVINO folds the constant to f32 when it loads the model.
        widened.get_rt_info()["decompression_0"] = ""
        return widened

    def _rounded(
        self, slabs: Iterator[Rows], shape: tuple[int, int], bits: int, group: int
    ) -> Node:
        """Quantizes a matrix. Each `group` values of a row share a scale and a zero point."""
        top, scales, zeros = 2**bits - 1, [], []

        def levels() -> Iterator[NDArray[np.uint8]]:
            for rows in slabs:
                groups = rows.reshape(-1, group)
                low = np.minimum(groups.min(axis=1, keepdims=True), 0)
                high = np.maximum(groups.max(axis=1, keepdims=True), 0)
                scale = np.maximum((high - low) / top, np.float32(1e-30))
                zero = np.rint(-low / scale)
                scales.append(scale)
                zeros.append(_packed(zero, 8))
                yield _packed(np.clip(np.rint(groups / scale) + zero, 0, top), bits)

        kind = ov.Type.u8 if bits == 8 else ov.Type.u4
        outer = shape[:1] if bits == 8 else (shape[0], shape[1] // group)
        values = self._constant(levels(), (*outer, group), kind)
        zero = self._constant(iter([_packed(np.concatenate(zeros), bits)]), (*outer, 1), kind)
        centred = ops.subtract(ops.convert(values, np.float32), ops.convert(zero, np.float32))
        return ops.multiply(centred, self._constant(iter(scales), (*outer, 1), ov.Type.f32))

    def _constant(self, parts: Iterator[NDArray[Any]], shape: tuple[int, ...], kind: Any) -> Node:
        start = self._spill.seek(-(-self._spill.seek(0, 2) // 64) * 64)
        size = sum(self._spill.write(part.tobytes()) for part in parts)
        self._spill.flush()
        mapped = np.memmap(self._spill, np.uint8, "r+", start, size)
        self._mapped.append(mapped)
        return ov.op.Constant(ov.Tensor(mapped, ov.Shape(shape), kind), shared_memory=True)

    def _slabs(self, names: tuple[str, ...]) -> Iterator[Rows]:
        for name in names:
            tensor = self._stored[name]
            step = max(1, _SLAB_VALUES // math.prod(tensor.shape[1:]))
            for start in range(0, tensor.shape[0], step):
                rows = tensor.rows(start, min(tensor.shape[0], start + step))
                if not np.isfinite(rows).all():
                    raise InvalidInput(f"{name} holds NaN or infinity. Fetch the model again.")
                yield rows
                self._advance(rows.size)


def _packed(levels: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    flat = levels.astype(np.uint8).ravel()
    if bits == 8:
        return flat
    flat = np.pad(flat, (0, len(flat) % 2))
    return (flat[::2] | flat[1::2] << 4).astype(np.uint8)


def _narrowed(rows: Rows, weights: Weights, name: str) -> NDArray[Any]:
    if weights == "bf16":
        bits = rows.view(np.uint32)
        # Round to nearest, with ties to even.
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if weights == "f16" and np.abs(rows).max() > np.finfo(np.float16).max:
        raise InvalidInput(f"{name} overflows f16. Use --weights bf16.")
    return rows.astype(np.float16) if weights == "f16" else rows


class Decoder:
    def __init__(self, architecture: Architecture, constants: Constants) -> None:
        self._shape = architecture
        self._config = architecture.config
        self._constants = constants
        self._states: list[Node] = []
        self._ids = _input("input_ids", [-1, -1], np.int64)
        self._mask = _input("attention_mask", [-1, -1], np.int64)
        self._positions = _input("position_ids", [-1, -1], np.int64)
        self._beams = _input("beam_idx", [-1], np.int32)
        self._batch = ops.gather(ops.shape_of(self._ids), [0], 0)
        self._cos, self._sin = self._angles()

    def build(self) -> Any:
        constants = self._constants
        table = constants.matrix("model.embed_tokens.weight", vocabulary=True)
        hidden = ops.gather(table, ops.convert(self._ids, np.int32), 0)
        for layer in range(self._config.num_hidden_layers):
            at = f"model.layers.{layer}"
            normed = self._norm(hidden, f"{at}.input_layernorm")
            hidden = ops.add(hidden, self._attention(normed, f"{at}.self_attn", layer))
            normed = self._norm(hidden, f"{at}.post_attention_layernorm")
            gate, up = self._fused_linear(normed, f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj")
            wide = ops.multiply(ops.swish(gate), up)
            hidden = ops.add(hidden, self._linear(wide, f"{at}.mlp.down_proj"))
        if "lm_head.weight" in constants:
            table = constants.matrix("lm_head.weight", vocabulary=True)
        logits = ops.matmul(self._norm(hidden, "model.norm"), table, False, True)
        logits.output(0).set_names({"logits"})
        inputs = [self._ids, self._mask, self._positions, self._beams]
        return ov.Model([ops.result(logits)], self._states, inputs, "decoder")

    def _attention(self, hidden: Node, at: str, layer: int) -> Node:
        size, heads = self._shape.head_size, self._config.num_attention_heads
        projected = self._fused_linear(hidden, *(f"{at}.{name}_proj" for name in "qkv"))

        def split(name: str, count: int) -> Node:
            part = ops.reshape(projected["qkv".index(name)], [0, 0, count, size], True)
            if f"{at}.{name}_norm.weight" in self._constants:
                part = self._norm(part, f"{at}.{name}_norm", rank=4)
            return ops.transpose(part, _HEADS_FIRST)

        query = self._rotated(split("q", heads))
        key = self._with_kv_cache(self._rotated(split("k", self._shape.kv_heads)), f"{layer}.key")
        value = self._with_kv_cache(split("v", self._shape.kv_heads), f"{layer}.value")
        # Paged attention ignores the mask and is causal by itself. The graph always runs with paged
        # attention.
        mask = ops.unsqueeze(ops.convert(self._mask, np.float32), [1, 2])
        mixed = ops.scaled_dot_product_attention(query, key, value, mask, _scalar(size**-0.5, 0))
        joined = ops.reshape(ops.transpose(mixed, _HEADS_FIRST), [0, 0, heads * size], True)
        return self._linear(joined, f"{at}.o_proj")

    def _with_kv_cache(self, new: Node, name: str) -> Node:
        """All keys or values so far, with each head repeated for the queries that share it."""
        size, kept = self._shape.head_size, self._shape.kv_heads
        info = ov.op.util.VariableInfo()
        info.data_shape, info.data_type = ov.PartialShape([-1, kept, -1, size]), ov.Type.f32
        info.variable_id = f"past_key_values.{name}present.{name}"
        variable = ov.op.util.Variable(info)
        nothing = ops.broadcast(_scalar(0, 0), ops.concat([self._batch, _ints(kept, 0, size)], 0))
        past = ops.gather(ops.read_value(nothing, variable), self._beams, 0)
        whole = ops.concat([past, new], -2)
        self._states.append(ops.assign(whole, variable))
        heads = self._config.num_attention_heads
        if heads == kept:
            return whole
        copies = _ints(1, 1, heads // kept, 1, 1)
        repeated = ops.broadcast(ops.unsqueeze(whole, 2), copies, broadcast_spec="BIDIRECTIONAL")
        return ops.reshape(repeated, [0, heads, -1, size], True)

    def _angles(self) -> tuple[Node, Node]:
        shape = self._shape
        speeds, gain = frequencies(shape.rope, shape.head_size, shape.context)
        positions = ops.convert(ops.unsqueeze(self._positions, [1, 3]), np.float32)
        angles = ops.multiply(positions, np.tile(speeds, 2).reshape(1, 1, 1, -1))
        cos, sin = (ops.multiply(wave(angles), _scalar(gain, 4)) for wave in (ops.cos, ops.sin))
        return cos, sin

    def _rotated(self, part: Node) -> Node:
        half, end = self._shape.head_size // 2, np.iinfo(np.int64).max
        first = ops.slice(part, _ints(0), _ints(half), _ints(1), _ints(3))
        second = ops.slice(part, _ints(half), _ints(end), _ints(1), _ints(3))
        turned = ops.concat([ops.multiply(second, _scalar(-1, 4)), first], -1)
        return ops.add(ops.multiply(part, self._cos), ops.multiply(turned, self._sin))

    def _norm(self, hidden: Node, name: str, rank: int = 3) -> Node:
        mean = ops.reduce_mean(ops.power(hidden, _scalar(2, rank)), _ints(-1), True)
        root = ops.sqrt(ops.add(mean, _scalar(self._config.rms_norm_eps, rank)))
        normed = ops.multiply(hidden, ops.divide(_scalar(1, rank), root))
        gain = self._constants.vector(f"{name}.weight").reshape(*[1] * (rank - 1), -1)
        return ops.multiply(ops.constant(gain), normed)

    def _fused_linear(self, hidden: Node, *names: str) -> list[Node]:
        widths = [self._constants.rows(f"{name}.weight") for name in names]
        return list(ops.variadic_split(self._linear(hidden, *names), -1, widths).outputs())

    def _linear(self, hidden: Node, *names: str) -> Node:
        constants = self._constants
        weights = constants.matrix(*(f"{name}.weight" for name in names))
        product = ops.matmul(hidden, weights, False, True)
        if all(f"{name}.bias" not in constants for name in names):
            return product
        biases = [
            constants.vector(f"{name}.bias")
            if f"{name}.bias" in constants
            else np.zeros(constants.rows(f"{name}.weight"), np.float32)
            for name in names
        ]
        return ops.add(product, np.concatenate(biases).reshape(1, 1, -1))


def _input(name: str, shape: list[int], kind: type) -> Node:
    parameter = ops.parameter(shape, kind, name=name)
    parameter.output(0).set_names({name})
    return parameter


def _scalar(value: float, rank: int) -> Node:
    return ops.constant(np.full([1] * rank, value, np.float32))


def _ints(*values: int) -> Node:
    return ops.constant(np.array(values, np.int64))
