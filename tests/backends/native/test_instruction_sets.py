"""Every instruction set gives the plain kernels' logits, to the bit, and stays in bounds."""

import contextlib
import ctypes
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.backends.native.models import VOCABULARY, all_logits, same_bits
from tests.backends.native.out_of_process import WARNINGS, build_server, need, served_kernels
from tokenrig.backends.backend import MASS_BLOCK, MOST_RANKED, Slice
from tokenrig.backends.native import abi, compiler, packing, self_check
from tokenrig.backends.native.architectures import graph_of
from tokenrig.backends.native.backend import NativeBackend
from tokenrig.backends.native.program import Limits
from tokenrig.models.gguf_file import read_gguf

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host")
HERE = [target for target in compiler.TARGETS if compiler.supported(target)]
LENGTH = 416


@pytest.fixture(scope="module")
def exercise(tiny_models, tmp_path_factory):
    """Gives all the logits of the self-check's model and of each tiny one, filled to its limits."""
    packed = tmp_path_factory.mktemp("packed") / "weights"
    models = []
    for path in tiny_models.values():
        file = read_gguf(path)
        packing.write_packed(file.tensors, packed, lambda done, total: None)
        models.append(
            (graph_of(file), packing.layout_of(file.tensors), np.fromfile(packed, np.uint8))
        )
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=LENGTH).tolist()

    def run(kernels, threads=3):
        rows = [self_check.logits(kernels, threads)]
        for graph, layout, data in models:
            weights = kernels.allocate(len(data))
            weights[:] = data
            limits = Limits(tokens=311, outputs=100, context=LENGTH, threads=threads)
            backend = NativeBackend(
                graph, kernels, weights, layout, limits, capacity=LENGTH, max_seqs=2
            )
            rows.append(all_logits(backend, tokens[:100]))
            rows.append(np.array(backend.forward([Slice(0, 100, tokens[100:411], True)])))
            backend.copy(0, 1, 401)
            both = [Slice(1, 401, tokens[:3], True), Slice(0, 411, tokens[411:415], True, 3)]
            rows.append(np.array(backend.forward(both)))
            rows.append(np.array(backend.forward([Slice(0, 415, [VOCABULARY - 1], True)])))
        return np.concatenate([some.ravel() for some in rows])

    return run


def in_process(exercise, target):
    with contextlib.closing(abi.Library(str(compiler.build(target)))) as kernels:
        return exercise(kernels)


@pytest.fixture(scope="module")
def reference(exercise):
    logits = in_process(exercise, compiler.REFERENCE)
    assert np.isfinite(logits).all()
    return logits


@pytest.mark.parametrize("target", HERE[:-1], ids=lambda target: target.name)
def test_this_cpus_kernels(exercise, reference, target):
    assert same_bits(in_process(exercise, target), reference)


def test_plain_kernels_without_fused_multiply_add_are_close(exercise, reference):
    difference = in_process(exercise, compiler.PLAIN) - reference
    assert np.quantile(np.abs(difference), 0.9) < 0.03 * np.median(np.abs(reference))


@on_x86
def test_neon_under_qemu(exercise, reference, tmp_path):
    need("aarch64-linux-gnu-gcc", "qemu-aarch64")
    program = build_server("aarch64-linux-gnu-gcc", compiler.ARM[0].flags.split(), tmp_path / "k")
    with served_kernels("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program) as kernels:
        assert same_bits(exercise(kernels), reference)


@on_x86
@pytest.mark.skipif(HERE[0].name == "avx512", reason="this CPU runs them itself")
def test_avx512_through_simde(exercise, reference, tmp_path):
    need("/usr/include/simde")
    shim = Path(__file__).with_name("simde")
    flags = [
        "-DISA_AVX512",
        "-isystem",
        shim,
        "-mfma",
        "-O1",
        "-fno-inline",
        "-DNO_UNROLLING",
        "-Wno-psabi",
    ]
    with served_kernels(build_server("gcc", flags, tmp_path / "k")) as kernels:
        assert same_bits(exercise(kernels), reference)


@pytest.mark.parametrize("target", [HERE[0], compiler.REFERENCE], ids=lambda target: target.name)
def test_under_asan_and_ubsan(exercise, reference, tmp_path, target):
    need("gcc")
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1"]
    program = build_server("gcc", [*target.flags.split(), *sanitizers], tmp_path / "k")
    with served_kernels(program) as kernels:
        assert same_bits(exercise(kernels), reference)

    def with_the_last_weights_missing():
        with served_kernels(program) as kernels:
            whole = kernels.allocate

            def short(size):
                kernels.allocate = whole
                start = whole(size - 2048).ctypes.data
                return np.frombuffer((ctypes.c_uint8 * size).from_address(start), np.uint8)

            kernels.allocate = short
            self_check.logits(kernels)

    # The sanitizer does see past the end of a block.
    with pytest.raises(ChildProcessError):
        with_the_last_weights_missing()


@pytest.mark.parametrize("target", compiler.TARGETS, ids=lambda target: target.name)
def test_the_sources_give_no_warning(target):
    flags = [*compiler.FLAGS, *WARNINGS, *target.flags.split(), "-fsyntax-only"]
    command = [*compiler.find_compiler(), *flags, *compiler.SOURCES.glob("*.c")]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_python_and_c_agree_on_structures_and_constants(tmp_path):
    facts = {
        name: getattr(abi, name) for name in ("GROUP", "STRIP", "PAGE", "SPAN", "PARTIAL_EXTRA")
    }
    facts |= {name: value for name, value in vars(abi).items() if name.startswith("MAX_")}
    facts |= {"MASS_BLOCK": MASS_BLOCK, "MOST_RANKED": MOST_RANKED}
    facts |= {name: number for number, name in enumerate(abi.WEIGHT_TYPES)}
    facts |= {epilogue.name: int(epilogue) for epilogue in abi.Epilogue}
    facts["sizeof(QuantizedGroup)"] = abi.QUANTIZED_GROUP_BYTES
    for name, structure in vars(abi).items():
        for field, _ in getattr(structure, "_fields_", ()):
            facts[f"sizeof({name})"] = ctypes.sizeof(structure)
            facts[f"offsetof({name}, {field})"] = getattr(structure, field).offset
    lines = [f'_Static_assert({fact} == {value}, "{fact}");' for fact, value in facts.items()]
    (tmp_path / "facts.c").write_text("\n".join(['#include "ops.h"', *lines]))
    command = [*compiler.find_compiler(), f"-I{compiler.SOURCES}", "-fsyntax-only", "facts.c"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
