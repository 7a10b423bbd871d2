import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from tokenrig.core.errors import InvalidInput
from tokenrig.models.convert.safetensors import read_index

SAMPLE = save({"a": torch.ones(3, 2), "b": torch.ones(4).half()}, metadata={"format": "pt"})
SHAPES = st.lists(st.integers(1, 5), min_size=1, max_size=3)
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def index(folder, data):
    (folder / "w.safetensors").write_bytes(data)
    return read_index(folder / "w.safetensors")


def with_header(header):
    return len(header).to_bytes(8, "little") + header + bytes(64)


@given(kinds=st.lists(st.tuples(SHAPES, DTYPES), min_size=1, max_size=3), data=st.data())
def test_any_rows_read_back_as_the_library_wrote_them(tmp_path, kinds, data):
    random = torch.Generator().manual_seed(0)
    tensors = {
        f"t{place}": torch.randn(shape, generator=random).to(dtype)
        for place, (shape, dtype) in enumerate(kinds)
    }
    stored = index(tmp_path, save(tensors))
    assert stored.keys() == tensors.keys()
    for name, tensor in tensors.items():
        start = data.draw(st.integers(0, len(tensor) - 1))
        stop = data.draw(st.integers(start + 1, len(tensor)))
        assert np.array_equal(stored[name].rows(start, stop), tensor[start:stop].float().numpy())


def test_a_file_cut_anywhere_is_refused(tmp_path):
    for length in range(len(SAMPLE)):
        with pytest.raises(InvalidInput, match=r"cut short.*Fetch it again"):
            index(tmp_path, SAMPLE[:length])


@given(place=st.integers(0, len(SAMPLE) - 1), byte=st.sampled_from(b'019-"{[ \xff\0'))
def test_a_damaged_byte_is_refused_or_leaves_whole_tensors(tmp_path, place, byte):
    try:
        stored = index(tmp_path, SAMPLE[:place] + bytes([byte]) + SAMPLE[place + 1 :])
    except InvalidInput:
        return
    assert all(t.rows(0, t.shape[0]).shape == t.shape for t in stored.values())


@pytest.mark.parametrize(
    "header",
    [
        b"[]",
        b'{"a":' + b"[" * 100_000,
        json.dumps({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}}).encode(),
    ],
    ids=["not a table", "nested without end", "size and shape differ"],
)
def test_a_wrong_header_is_refused(tmp_path, header):
    with pytest.raises(InvalidInput, match="not safetensors"):
        index(tmp_path, with_header(header))


def test_quantized_tensors_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"a as I8.*unquantized"):
        index(tmp_path, save({"a": torch.ones(2, dtype=torch.int8)}))


def test_a_clone_without_git_lfs_is_recognized(tmp_path):
    with pytest.raises(InvalidInput, match="git lfs pull"):
        index(tmp_path, b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
