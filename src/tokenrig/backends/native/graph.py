"""What an architecture describes its model with. Each method appends operations to a list.

Nothing here takes memory or needs the kernels. program.py gives the list its addresses.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenrig.backends.backend import MASS_BLOCK
from tokenrig.backends.native import abi, packing
from tokenrig.backends.native.abi import Epilogue
from tokenrig.backends.native.model_file import ModelFile, unsupported
from tokenrig.models.convert.architecture import Rope
from tokenrig.models.gguf_file import Tensor
from tokenrig.models.rope import frequencies


@dataclass(eq=False)
class Buffer:
    """Activations. All layers use the same few buffers."""

    width: int
    # For each token: one, or one for each of its experts.
    rows: int = 1
    # The forms in which later operations read it.
    floats: bool = False
    quantized: bool = False


class Weights(NamedTuple):
    matrix: Tensor
    bias: Tensor | None = None


class Scratch(NamedTuple):
    """Memory besides activations. Equal ones are the same memory."""

    name: str
    bytes_a_token: int
    extra_bytes: int = 0
    # Whether only the tokens that want logits have a part of it.
    of_outputs: bool = False


class Partials(NamedTuple):
    """Scratch for attention that is split among threads, which grows with both them and context."""

    bytes_a_span: int


@dataclass(eq=False)
class Arguments:
    """One of abi.py's structures, with objects of this module where it will have addresses."""

    structure: type[Any]
    fields: dict[str, Any] = field(default_factory=dict)


class Operation(NamedTuple):
    kernel: str
    arguments: Arguments | None


class Rotation(NamedTuple):
    angles: Arguments
    interleaved: bool


class Graph:
    """Tensors are named as in the file, without `.weight`. A bias is used wherever there is one."""

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        if file.setting("pooling_type", 0) or not file.setting("attention.causal", True):
            raise unsupported("pooling or two-way attention, which is for embeddings")
        self.layers = [f"blk.{n}" for n in range(file.size("block_count", most=2**12))]
        self.context = file.size("context_length", most=2**31)
        self.width = file.size("embedding_length")
        self.heads = file.size("attention.head_count")
        self.kv_heads = file.size("attention.head_count_kv", self.heads)
        self.head_size = file.size("attention.key_length", self.width // self.heads)
        self.epsilon = file.number("attention.layer_norm_rms_epsilon")
        file.require("attention.value_length", self.head_size)
        file.require("rope.dimension_count", self.head_size)
        if self.heads % self.kv_heads:
            raise file.damaged(f"{self.heads} heads can't share {self.kv_heads} KV heads")
        if self.head_size % 16 or self.head_size > abi.MAX_HEAD_SIZE:
            raise unsupported(f"heads of {self.head_size}")
        if self.heads // self.kv_heads > abi.MAX_QUERIES:
            raise unsupported(f"more than {abi.MAX_QUERIES} heads for a KV head")

        self.operations = [Operation("copy_pages", None)]
        # The f16 values that a token takes in the KV cache.
        self.cache_values = 0
        self.vocabulary_size = 0
        self._buffers: dict[tuple[str, int, int], Buffer] = {}
        self.output: Buffer | None = None

    def embed(self, name: str = "token_embd", *, scale: float = 1) -> Buffer:
        table = self.file.matrix(f"{name}.weight", None, self.width)
        self.vocabulary_size = table.shape[0]
        out = self._buffer("residual", self.width, floats=True)
        self._add("embed", abi.Embed, table=Weights(table), out=out, scale=scale)
        return out

    def rope(self, *, interleaved: bool = False, base: float | None = None) -> Rotation:
        """With a `base`, the file's own base and scaling don't apply."""
        rope = self._file_rope() if base is None else Rope(rope_theta=base)
        if rope.rope_theta <= 1:
            raise self.file.damaged(f"its rotary base is {rope.rope_theta}")
        speeds, gain = frequencies(rope, self.head_size, self.context)
        if base is None and self.file.has("rope_freqs.weight"):
            divisors = packing.read_vector(self.file.vector("rope_freqs.weight", len(speeds)))
            if not (divisors >= np.finfo(np.float16).tiny).all():
                raise self.file.damaged("rope_freqs.weight holds a factor that is not positive")
            speeds /= divisors
        table = Scratch(f"angles {len(self.operations)}", 4 * self.head_size)
        angles = self._add(
            "rope", abi.Rope, frequencies=speeds, table=table, pairs=len(speeds), gain=gain
        )
        return Rotation(angles, interleaved)

    def norm(self, x: Buffer, name: str, *, add_to: Buffer | None = None) -> Buffer:
        out = add_to or self._buffer("normed", x.width)
        gains = self.file.vector(f"{name}.weight", x.width)
        options = {"epsilon": self.epsilon, "adds": add_to is not None}
        self._add("norm", abi.Norm, input=x, out=out, gains=gains, **options)
        return out

    def linear(self, x: Buffer, name: str, *, add_to: Buffer | None = None) -> Buffer:
        """A linear layer that projects back to the model's width."""
        out = add_to or self._buffer("projected", self.width, floats=True)
        epilogue = Epilogue.ADD if add_to else Epilogue.STORE
        self._matmul(x, out, [self._weights(name, self.width, x.width)], epilogue=epilogue)
        return out

    def gated(self, x: Buffer, layer: str, *, gelu: bool = False) -> Buffer:
        """The first half of a feed-forward block: activation(gate(x)) * up(x)."""
        gate = self._weights(f"{layer}.ffn_gate", None, x.width)
        up = self._weights(f"{layer}.ffn_up", *gate.matrix.shape)
        out = self._buffer("gated", gate.matrix.shape[0])
        self._matmul(
            x, out, [gate, up], epilogue=Epilogue.GELU_GATED if gelu else Epilogue.SILU_GATED
        )
        return out

    def experts(self, x: Buffer, layer: str, *, add_to: Buffer) -> None:
        """A whole feed-forward block. The chosen experts' weights add up to 1."""
        file = self.file
        count = file.size("expert_count")
        used = file.size("expert_used_count", most=count)
        file.require("expert_shared_feed_forward_length", 0)
        if count > abi.MAX_EXPERTS:
            raise unsupported(f"more than {abi.MAX_EXPERTS} experts")
        gate = file.matrix(f"{layer}.ffn_gate_exps.weight", count, None, x.width)
        up = file.matrix(f"{layer}.ffn_up_exps.weight", *gate.shape)
        down = file.matrix(f"{layer}.ffn_down_exps.weight", count, self.width, gate.shape[1])
        file.require("expert_feed_forward_length", gate.shape[1])

        scores = self._buffer("scores", _padded(count), floats=True)
        hidden = self._buffer("gated", gate.shape[1], used)
        results = self._buffer("results", self.width, used, floats=True)
        self._matmul(x, scores, [self._weights(f"{layer}.ffn_gate_inp", count, x.width)])
        batch = np.dtype(abi.ExpertBatch).itemsize
        routing = self._add(
            "route",
            abi.Routing,
            scores=scores,
            results=results,
            out=add_to,
            experts=count,
            used=used,
            weights=Scratch("expert weights", 4 * used),
            choices=Scratch("choices", 4 * count),
            counts=Scratch("counts", 0, 4 * count),
            batches=Scratch("batches", math.ceil(batch * used / abi.MAX_CHUNK), batch * count),
        )
        self.operations.append(Operation("expert_batches", routing))
        gating = [Weights(gate), Weights(up)]
        self._matmul(x, hidden, gating, epilogue=Epilogue.SILU_GATED, routing=routing)
        self._matmul(hidden, results, [Weights(down)], routing=routing)
        self.operations.append(Operation("combine_experts", routing))

    def attention(
        self,
        x: Buffer,
        layer: str,
        rotation: Rotation,
        *,
        head_norms: bool = False,
        window: int = 0,
        scale: float | None = None,
    ) -> Buffer:
        """The heads' results side by side, before the output projection."""
        size = self.head_size
        widths = {"q": self.heads * size, "k": self.kv_heads * size, "v": self.kv_heads * size}
        parts = [self._weights(f"{layer}.attn_{p}", width, x.width) for p, width in widths.items()]
        qkv = self._buffer("qkv", sum(map(_padded, widths.values())), floats=True)
        self._matmul(x, qkv, parts)
        gains = {
            f"{part}_gains": self.file.vector(f"{layer}.attn_{part[0]}_norm.weight", size)
            for part in (("query", "key") if head_norms else ())
        }
        heads = self._buffer("heads", widths["q"], floats=True)
        attention = self._add(
            "store_kv",
            abi.Attention,
            qkv=qkv,
            out=heads,
            rope=rotation.angles,
            partials=Partials(4 * self.heads // self.kv_heads * (size + abi.PARTIAL_EXTRA)),
            cache_offset=abi.PAGE * self.cache_values,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=size,
            window=window,
            interleaved=rotation.interleaved,
            epsilon=self.epsilon,
            scale=scale or size**-0.5,
            **gains,
        )
        self.cache_values += 2 * widths["k"]
        self.operations += [Operation("attention", attention), Operation("merge_spans", attention)]
        out = self._buffer("attended", heads.width)
        self._add("norm", abi.Norm, input=heads, out=out)
        return out

    def logits(self, x: Buffer, *, softcap: float = 0) -> None:
        """Computes the logits. A file with no output layer uses its embedding table instead."""
        name = "output" if self.file.has("output.weight") else "token_embd"
        self.output = Buffer(_padded(self.vocabulary_size), floats=True)
        weights = self._weights(name, self.vocabulary_size, x.width)
        epilogue = Epilogue.SOFTCAP if softcap else Epilogue.STORE
        self._matmul(x, self.output, [weights], epilogue=epilogue, softcap=softcap)
        blocks = math.ceil(self.vocabulary_size / MASS_BLOCK)
        self._add(
            "summarize",
            abi.Summarize,
            logits=self.output,
            rows=Scratch("summaries", np.dtype(abi.RowSummary).itemsize, of_outputs=True),
            masses=Scratch("masses", 4 * blocks, of_outputs=True),
            vocabulary_size=self.vocabulary_size,
        )

    def _file_rope(self) -> Rope:
        file = self.file
        file.require("rope.scaling.type", "none", "linear", "yarn")
        for key, usual in {"attn_factor": 1, "yarn_beta_fast": 32, "yarn_beta_slow": 1}.items():
            file.require(f"rope.scaling.{key}", usual)
        factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 1)) or 1
        return Rope(
            rope_type=str(file.setting("rope.scaling.type", "linear")),
            rope_theta=file.number("rope.freq_base", 10000),
            factor=factor,
            original_max_position_embeddings=file.size(
                "rope.scaling.original_context_length", self.context, least=0, most=2**31
            ),
        )

    def _weights(self, name: str, outputs: int | None, inputs: int) -> Weights:
        matrix, bias = self.file.matrix(f"{name}.weight", outputs, inputs), f"{name}.bias"
        return Weights(
            matrix, self.file.vector(bias, matrix.shape[0]) if self.file.has(bias) else None
        )

    def _matmul(self, x: Buffer, out: Buffer, parts: list[Weights], **options: object) -> None:
        x.quantized |= any(packing.is_quantized(part.matrix) for part in parts)
        x.floats |= not all(packing.is_quantized(part.matrix) for part in parts)
        self._add("matmul", abi.Matmul, input=x, out=out, parts=parts, **options)

    def _buffer(self, role: str, width: int, rows: int = 1, *, floats: bool = False) -> Buffer:
        return self._buffers.setdefault((role, width, rows), Buffer(width, rows, floats))

    def _add(self, kernel: str, structure: type[Any], **fields: object) -> Arguments:
        arguments = Arguments(structure, fields)
        self.operations.append(Operation(kernel, arguments))
        return arguments


def _padded(outputs: int) -> int:
    return outputs + -outputs % abi.STRIP
