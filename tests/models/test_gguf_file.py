import math
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.core.errors import InvalidInput
from tokenrig.models.gguf_file import Array, read_gguf

F32, Q8_0 = 0, 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_tiny_gguf(path, "hybrid_window", settings={"long": list(range(1025))})
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def number(key, value):
    return string(key) + struct.pack("<II", 4, value)


def tensor(name=b"a", shape=(8,), kind=F32, offset=0):
    layout = f"<I{len(shape)}QIQ"
    return string(name) + struct.pack(layout, len(shape), *reversed(shape), kind, offset)


def raw(keys=(), tensors=(), *, version=3, counts=None):
    """A file with 128 bytes of data, which the gguf package might refuse to write."""
    header = struct.pack("<4sIQQ", b"GGUF", version, *(counts or (len(tensors), len(keys))))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + 128)


def write_all(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_split(folder, names="abc"):
    folder.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama", split_max_tensors=2)
    for name in names:
        writer.add_tensor(name, np.full(8, ord(name), np.float32))
    write_all(writer)
    return sorted(folder.iterdir())


def test_it_reads_what_the_gguf_package_reads(model):
    theirs, ours = gguf.GGUFReader(model), read_gguf(str(model))
    lazy = {key: value.read() for key, value in ours.metadata.items() if isinstance(value, Array)}
    assert set(lazy) == {"tokenizer.ggml.tokens", "lfm2.long"}
    assert len(ours.metadata["lfm2.long"]) == 1025
    assert ours.metadata | lazy == {
        name: field.contents() for name, field in theirs.fields.items() if name[:5] != "GGUF."
    }
    assert [(t.name, t.type, t.shape, t.offset, t.nbytes) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type.name, t.data.shape, t.data_offset, t.n_bytes) for t in theirs.tensors
    ]


def test_every_tensor_type_has_the_size_that_the_gguf_package_gives(tmp_path):
    # The package's size for Q8_1 is out of date. Models are never stored in that type.
    kinds = [kind for kind in gguf.GGML_QUANT_SIZES if kind.name != "Q8_1" and kind <= 41]
    writer, expected = gguf.GGUFWriter(tmp_path / "m.gguf", "llama"), []
    writer.add_custom_alignment(64)
    for kind in kinds:
        shape = gguf.quant_shape_to_byte_shape((3, 512), kind)
        writer.add_tensor(kind.name, np.zeros(shape, np.uint8), raw_dtype=kind)
        expected.append((kind.name, (3, 512), math.prod(shape), 0))
    write_all(writer)
    tensors = read_gguf(str(tmp_path / "m.gguf")).tensors.values()
    assert [(t.type, t.shape, t.nbytes, t.offset % 64) for t in tensors] == expected


def test_an_unknown_tensor_type_is_no_error(tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(raw(tensors=[tensor(kind=77)]))
    found = read_gguf(str(path)).tensors["a"]
    assert (found.type, found.nbytes) == ("type 77", 0)


def test_it_loads_neither_numpy_nor_the_gguf_package():
    code = "import sys, tokenrig.models.gguf_file; print({'numpy', 'gguf'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


DAMAGE = {
    "it is empty": b"",
    "not a GGUF file": b"<html>Not found</html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1",
    "version 1": raw(version=1),
    "big-endian": raw(version=3 << 24),
    "tensors, more than it can hold": raw(counts=(2**60, 0)),
    "keys, more than it can hold": raw(counts=(0, 2**60)),
    "the limit is": raw(counts=(0, 10_000)) + bytes(200_000),
    "'k', more than it can hold": raw([string(b"k") + struct.pack("<IIQ", 9, 8, 2**40)]),
    "header runs past": raw([string(b"k") + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1)]),
    "unknown type 13": raw([string(b"k") + struct.pack("<I", 13)]),
    "a name of 0 bytes": raw([number(b"", 1)]),
    "key 'k' twice": raw([number(b"k", 1)] * 2),
    "tensor 'a' twice": raw(tensors=[tensor(), tensor(offset=32)]),
    "power of two": raw([number(b"general.alignment", 24)]),
    "not aligned": raw(tensors=[tensor(offset=4)]),
    "5 dimensions": raw(tensors=[tensor(shape=(1,) * 5)]),
    r"shape \(0, 8\)": raw(tensors=[tensor(shape=(0, 8))]),
    r"shape \(4294967296,\)": raw(tensors=[tensor(shape=(2**32,), kind=77)]),
    "whole blocks of 32": raw(tensors=[tensor(shape=(2, 16), kind=Q8_0)]),
    "'a' ends at": raw(tensors=[tensor(shape=(33,))]),
    "'a' and 'b' overlap": raw(tensors=[tensor(shape=(9,)), tensor(b"b", offset=32)]),
    "named as part 1 of 1": raw([number(b"split.count", 2)]),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_the_error_names_the_damage(tmp_path, cause):
    (path := tmp_path / "m.gguf").write_bytes(DAMAGE[cause])
    with pytest.raises(InvalidInput, match=cause):
        read_gguf(str(path))


def test_a_damaged_length_in_a_large_file_is_not_read_into_memory(tmp_path):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(raw([string(b"k") + struct.pack("<IQ", 8, 2**31)]))
        file.truncate(2**32)
    with pytest.raises(InvalidInput, match="header runs past 128 MiB"):
        read_gguf(str(path))


def test_a_split_model_is_read_from_any_of_its_parts(tmp_path):
    parts = write_split(tmp_path / "split")
    file = read_gguf(str(parts[1]))
    assert (file.path, file.paths) == (str(parts[0]), [str(part) for part in parts])
    assert file.metadata["general.architecture"] == "llama"
    firsts = [np.fromfile(t.path, np.float32, 1, offset=t.offset)[0] for t in file.tensors.values()]
    assert firsts == list(b"abc")


@pytest.mark.parametrize(
    ("names", "part", "cause"),
    [
        ("abc", 0, "named as part 2 of 2"),
        ("vwxyz", 1, "split.count = 3"),
        ("xya", 1, "also holds the tensor 'a'"),
        ("wxyz", 1, "counts 3 tensors, and the parts hold 4"),
    ],
)
def test_a_part_of_another_model_is_refused(tmp_path, names, part, cause):
    first, second = write_split(tmp_path / "split")
    write_split(tmp_path / "other", names)[part].replace(second)
    with pytest.raises(InvalidInput, match=cause):
        read_gguf(str(first))


def test_a_missing_part_is_named(tmp_path):
    first, second = write_split(tmp_path / "split")
    second.unlink()
    with pytest.raises(InvalidInput, match=f"Cannot read .*{second.name}"):
        read_gguf(str(first))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.data())
def test_a_file_that_is_cut_anywhere_is_refused(model, data):
    size = data.draw(st.integers(0, 13_000) | st.integers(0, model.stat().st_size - 1))
    (cut := model.with_name("cut.gguf")).write_bytes(model.read_bytes()[:size])
    with pytest.raises(InvalidInput, match="cut short"):
        read_gguf(str(cut))


def test_changed_bytes_are_refused_or_leave_every_tensor_within_the_file(model):
    whole, chance = model.read_bytes(), np.random.default_rng(0)
    header_size = min(t.offset for t in read_gguf(str(model)).tensors.values())
    path, refused = model.with_name("damaged.gguf"), 0
    for _ in range(1000):
        data = bytearray(whole)
        for place in chance.integers(header_size, size=2):
            data[place] ^= int(chance.integers(1, 256))
        path.write_bytes(data)
        try:
            file = read_gguf(str(path))
            arrays = [value for value in file.metadata.values() if isinstance(value, Array)]
            assert all(len(array.read()) == len(array) for array in arrays)
        except InvalidInput:
            refused += 1
        else:
            assert all(t.offset + t.nbytes <= len(whole) for t in file.tensors.values())
    assert 100 < refused < 900
