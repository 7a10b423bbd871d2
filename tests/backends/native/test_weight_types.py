"""Packing and the kernels read each type as the gguf package does."""

import contextlib

import gguf
import numpy as np
import pytest

from tests.backends.native.models import VOCABULARY, all_logits, write_model
from tokenrig.backends.native import abi, packing
from tokenrig.backends.native.backend import NativeBackend, map_weights
from tokenrig.backends.native.compiler import choose_kernels
from tokenrig.backends.native.graph import Graph
from tokenrig.backends.native.model_file import ModelFile
from tokenrig.backends.native.program import Limits
from tokenrig.models.gguf_file import read_gguf


def in_8_bits(rows):
    groups = rows.reshape(len(rows), -1, 32)
    peaks = np.abs(groups).max(axis=2, keepdims=True)
    return (np.rint(groups * (127 / peaks)) * (peaks / 127)).reshape(rows.shape)


@pytest.mark.parametrize("type", abi.WEIGHT_TYPES)
def test_embedding_and_product(tmp_path, monkeypatch, type):
    # Several slabs to a tensor.
    monkeypatch.setattr(packing, "_SLAB_BYTES", 1)
    path = write_model(tmp_path / "m.gguf", width=512, heads=8, head=32, types=[type])
    file = read_gguf(path)
    graph, layout = Graph(ModelFile(file)), packing.layout_of(file.tensors)
    x = graph.embed()
    graph.logits(graph.norm(x, "output_norm"))
    packing.write_packed(file.tensors, tmp_path / "packed", lambda done, total: None)
    weights = map_weights(tmp_path / "packed", layout)
    with contextlib.closing(abi.Library(str(choose_kernels().path))) as kernels:
        limits = Limits(100, 100, 100, 1)
        backend = NativeBackend(graph, kernels, weights, layout, limits, capacity=100, max_seqs=1)
        logits = all_logits(backend, list(range(VOCABULARY)))

    stored = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    rows = stored["token_embd.weight"]
    rows = rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + 1e-5)
    rows *= stored["output_norm.weight"]
    expected = (in_8_bits(rows) if type[0] == "Q" else rows) @ stored["output.weight"].T
    errors = np.abs(logits - expected).max(axis=1) / expected.std()
    # A value that lies between two steps of 8 bits may be rounded either way.
    assert np.median(errors) < 1e-5
    assert errors.max() < 5e-3
