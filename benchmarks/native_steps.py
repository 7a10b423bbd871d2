"""The native engine's steps without HTTP, each beside what memory and arithmetic allow.

python -m benchmarks.native_steps [MODEL]
"""

import argparse
import ctypes
import math
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from tokenrig.backends.backend import Slice
from tokenrig.backends.native.abi import Library
from tokenrig.backends.native.architectures import graph_of
from tokenrig.backends.native.backend import NativeBackend, map_weights
from tokenrig.backends.native.compiler import find_compiler
from tokenrig.backends.native.packing import WEIGHTS, layout_of
from tokenrig.backends.native.prepare import prepare_native
from tokenrig.backends.sizing import MemoryBudget
from tokenrig.config.machine import usable_cores
from tokenrig.config.settings import ModelSettings
from tokenrig.engines.native.worker import load_backend
from tokenrig.inference.messages import Load
from tokenrig.models.gguf_file import read_gguf

# The middle of a reply of 128 tokens to a prompt of 108.
CONTEXT = 172


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def load(model: str, threads: int) -> tuple[NativeBackend, Load]:
    settings = ModelSettings(model, engine="native")
    order = Load(settings, prepare_native(settings), threads, None)
    return load_backend(order, MemoryBudget(), Library(order.files.kernels)), order


class Hardware:
    def __init__(self, data: np.ndarray, threads: int) -> None:
        self._data, self._threads = data, threads
        self._pool = ThreadPoolExecutor(threads)
        source = Path(__file__).with_name("hardware_limits.c")
        with tempfile.TemporaryDirectory() as folder:
            flags = ["-O2", "-march=native", "-shared", "-fPIC", "-o", f"{folder}/limits.so"]
            subprocess.run([*find_compiler(), source, *flags], check=True)
            self._library = ctypes.CDLL(f"{folder}/limits.so")
        self._library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
        self._library.multiply_bytes.restype = ctypes.c_int64

    def bytes_per_s(self) -> float:
        """Of reading the weights themselves, in the best of several ways."""
        lines, start = len(self._data) // 64 // self._threads, self._data.ctypes.data

        def read(streams: int) -> float:
            def part(index: int) -> None:
                self._library.read_memory(start + 64 * lines * index, lines, streams)

            return seconds(lambda: list(self._pool.map(part, range(self._threads))))

        return len(self._data) / min(map(read, (1, 2, 4, 8)))

    def products_per_s(self) -> float:
        began = time.perf_counter()
        done = sum(self._pool.map(self._library.multiply_bytes, [4_000_000] * self._threads))
        return done / (time.perf_counter() - began) or math.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--users", type=int, nargs="*", default=[1, 8, 32])
    parser.add_argument("--prompts", type=int, nargs="*", default=[108, 2000])
    options = parser.parse_args()
    backend, order = load(options.model, options.threads)
    file = read_gguf(order.files.gguf)
    graph, layout = graph_of(file), layout_of(file.tensors)
    hardware = Hardware(map_weights(Path(order.files.packed, WEIGHTS), layout), options.threads)
    in_layers = sum(math.prod(t.shape) for n, t in file.tensors.items() if n.startswith("blk."))
    # A product of floats takes as long as four of bytes.
    per_position = 4 * 2 * graph.heads * graph.head_size * len(graph.layers)
    tokens = np.random.default_rng(0).integers(graph.vocabulary_size, size=2**14).tolist()

    def row(name: str, step: Callable[[], None], count: int, read: int, products: float) -> None:
        times, memory, arithmetic = [], [], []
        for _ in range(options.rounds):
            bandwidth, rate = hardware.bytes_per_s(), hardware.products_per_s()
            times.append(seconds(step))
            memory.append((read / bandwidth / times[-1], bandwidth))
            arithmetic.append((products / rate / times[-1], rate))
        (share, bandwidth), (used, rate) = np.median(memory, 0), np.median(arithmetic, 0)
        print(
            f"| {name} | {1000 * median(times):.1f} | {count / median(times):.0f} "
            f"| {share:.0%} of {bandwidth / 1e9:.0f} GB/s | {used:.0%} of {rate / 1e9:.0f} G/s |",
            flush=True,
        )

    def prefill(seq_id: int, length: int) -> None:
        backend.truncate(seq_id, 0)
        for start in range(0, length, 512):
            end = min(length, start + 512)
            backend.forward(
                [Slice(seq_id, start, tokens[seq_id + start : seq_id + end], end == length)]
            )

    def decode(users: int) -> None:
        backend.forward([Slice(seq_id, CONTEXT, [tokens[seq_id]], True) for seq_id in range(users)])
        for seq_id in range(users):
            backend.truncate(seq_id, CONTEXT)

    print("| Step | ms | Tokens/s | Of reading memory | Of 8-bit products |\n|---|--:|--:|--:|--:|")
    head = graph.vocabulary_size * graph.width
    for seq_id in range(max(options.users, default=0)):
        prefill(seq_id, CONTEXT)
    for users in options.users:
        read = layout.size + users * CONTEXT * 2 * graph.cache_values
        products = users * (in_layers + head + CONTEXT * per_position)
        row(f"{users} decoding", lambda users=users: decode(users), users, read, products)
    for length in options.prompts:
        read = layout.size * math.ceil(length / 512)
        products = length * (in_layers + length / 2 * per_position) + head
        row(f"Prompt of {length}", lambda n=length: prefill(0, n), length, read, products)


if __name__ == "__main__":
    main()
