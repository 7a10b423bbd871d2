"""A graph made runnable: its buffers allocated, and its operations written out for the kernels."""

import ctypes
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenrig.backends.native import abi, packing
from tokenrig.backends.native.abi import Bytes, Kernels
from tokenrig.backends.native.graph import Arguments, Buffer, Graph, Partials, Scratch, Weights
from tokenrig.models.gguf_file import Tensor


class Limits(NamedTuple):
    """Upper bounds on the size of one step."""

    tokens: int
    # Tokens that want logits.
    outputs: int
    context: int
    threads: int


def working_bytes(graph: Graph, limits: Limits) -> int:
    """What a program of this graph allocates, and uses only as far as its steps need."""
    fields = (value for arguments in _all_arguments(graph) for value in arguments.fields.values())
    memories = {value for value in fields if isinstance(value, Buffer | Scratch | Partials)}
    return sum(sum(_sizes(memory, graph, limits)) for memory in memories)


class Program:
    def __init__(
        self, graph: Graph, kernels: Kernels, weights: Bytes, layout: packing.Layout, limits: Limits
    ) -> None:
        assert len(weights) == layout.size
        self._graph, self._kernels, self._limits = graph, kernels, limits
        self._weights, self._offsets = weights.ctypes.data, layout.offsets
        # Whatever the kernels have an address of must stay alive.
        self._kept = [weights]
        self._memory: dict[Buffer | Scratch | Partials, list[Bytes]] = {}
        self._bound: dict[Arguments, Any] = {}
        for arguments in _all_arguments(graph):
            self._bound[arguments] = self._bind(arguments)
        self._link_matmuls()

        operations = graph.operations
        stores = (index for index, op in enumerate(operations) if op.kernel == "store_kv")
        last_store = max(stores, default=0)
        self._ops = self.new(abi.Op * len(operations))
        address_of = functools.cache(kernels.address_of)
        for index, (kernel, given) in enumerate(operations):
            self._ops[index] = abi.Op(address_of(kernel), self._value(given), index > last_store)
        results = operations[-1].arguments
        assert results is not None
        logits, summaries, masses = (
            self._memory[results.fields[name]][0].reshape(limits.outputs, -1)
            for name in ("logits", "rows", "masses")
        )
        # Each has a row for each token that wants logits.
        self.logits: NDArray[np.float32] = logits.view(np.float32)[:, : graph.vocabulary_size]
        self.summaries = list((abi.RowSummary * limits.outputs).from_buffer(summaries.data))
        self.masses: NDArray[np.float32] = masses.view(np.float32)

    def run(self, step: abi.Step) -> None:
        self._kernels.run(ctypes.addressof(self._ops), len(self._ops), ctypes.addressof(step))

    def new(self, structure: Any) -> Any:
        """A zeroed ctypes value, in memory that the kernels can reach."""
        return structure.from_buffer(self._kernels.allocate(ctypes.sizeof(structure)))

    def _bind(self, arguments: Arguments) -> Any:
        bound = self.new(arguments.structure)
        for name, value in arguments.fields.items():
            assert hasattr(bound, name), name
            setattr(bound, name, self._value(value))
        if isinstance(bound, abi.Routing):
            bound.max_tokens = self._limits.tokens
        return bound

    def _link_matmuls(self) -> None:
        """Tells each matmul which weights to prefetch. The next experts aren't known in time."""
        matmuls = [bound for bound in self._bound.values() if isinstance(bound, abi.Matmul)]
        for matmul, following in itertools.pairwise(matmuls):
            matmul.next = None if following.routing else ctypes.addressof(following)

    def _value(self, value: Any) -> Any:
        match value:
            case Buffer():
                return abi.Activations(*self._addresses(value), value.width)
            case Scratch() | Partials():
                return self._addresses(value)[0]
            case Arguments():
                return ctypes.addressof(self._bound[value])
            case Tensor():
                return self._weights + self._offsets[value.name]
            case Weights(matrix, bias):
                return abi.Matrix(
                    self._value(matrix),
                    self._value(bias),
                    abi.WEIGHT_TYPES.index(matrix.type),
                    packing.strip_count(matrix),
                    matrix.shape[-1],
                    packing.strip_bytes(matrix),
                )
            case list():
                return tuple(map(self._value, value))
            case np.ndarray():
                self._kept.append(copy := self._kernels.allocate(value.nbytes))
                copy[:] = value.view(np.uint8)
                return copy.ctypes.data
        return value

    def _addresses(self, memory: Buffer | Scratch | Partials) -> list[int | None]:
        if memory not in self._memory:
            sizes = _sizes(memory, self._graph, self._limits)
            self._memory[memory] = [self._kernels.allocate(size) for size in sizes]
        return [block.ctypes.data if len(block) else None for block in self._memory[memory]]


def _all_arguments(graph: Graph) -> Iterator[Arguments]:
    """Each once, and after any that it refers to."""
    return iter({op.arguments: None for op in graph.operations if op.arguments is not None})


def _sizes(memory: Buffer | Scratch | Partials, graph: Graph, limits: Limits) -> list[int]:
    if isinstance(memory, Scratch):
        tokens = limits.outputs if memory.of_outputs else limits.tokens
        return [memory.bytes_a_token * tokens + memory.extra_bytes]
    if isinstance(memory, Partials):
        # attention.c splits only steps that have fewer pairs of a token and a KV head than this.
        pairs = 2 * limits.threads
        return [memory.bytes_a_span * pairs * -(-limits.context // abi.SPAN)]
    values = (
        memory.width * memory.rows * (limits.outputs if memory is graph.output else limits.tokens)
    )
    return [
        4 * values * memory.floats,
        values // abi.GROUP * abi.QUANTIZED_GROUP_BYTES * memory.quantized,
    ]
