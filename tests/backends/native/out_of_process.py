"""The kernels in a program of their own: for another CPU, or with sanitizers."""

import contextlib
import ctypes
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tokenrig.backends.native.compiler import FLAGS, SOURCES

WARNINGS = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]
# Free in Python, under qemu and under each sanitizer.
_START, _SIZE = 0x6000_0000, 2**28
# Left between blocks, for ASan to notice a read or write past one.
_GAP = 4096


def need(*things):
    for thing in things:
        if not (shutil.which(thing) or Path(thing).exists()):
            skip = pytest.fail if os.environ.get("TOKENRIG_TESTS_NEED_EMULATORS") else pytest.skip
            skip(f"{thing} is not installed")


def build_server(compiler, flags, program):
    sources = [*SOURCES.glob("*.c"), Path(__file__).with_name("kernel_server.c")]
    options = [*FLAGS, *WARNINGS, *flags, f"-I{SOURCES}", "-rdynamic", "-o", program]
    subprocess.run([compiler, *options, *sources, "-lm", "-ldl"], check=True)
    return program


@contextlib.contextmanager
def served_kernels(*command):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    start, size = ctypes.c_void_p(_START), ctypes.c_size_t(_SIZE)
    with tempfile.NamedTemporaryFile() as file, contextlib.ExitStack() as stack:
        file.truncate(_SIZE)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        mapped = libc.mmap(start, size, access, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
        stack.callback(libc.munmap, ctypes.c_void_p(mapped), size)
        assert mapped == _START
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, file.name, str(_START), str(_SIZE)], **pipes) as server:
            yield _Served(server)
        assert server.returncode == 0


class _Served:
    def __init__(self, server):
        self._server, self._used = server, _GAP

    def allocate(self, size):
        address = _START + self._used
        self._used += size + -size % 64 + _GAP
        assert self._used <= _SIZE
        self._ask("allocated", address, size)
        return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)

    def address_of(self, kernel):
        address = self._ask(f"{kernel}_kernel")
        assert address
        return address

    def use_threads(self, count):
        self._ask("threads", count)

    def run(self, ops, count, step):
        self._ask("run", ops, count, step)

    def _ask(self, word, a=0, b=0, c=0):
        print(word, a, b, c, file=self._server.stdin, flush=True)
        if not (answer := self._server.stdout.readline()):
            raise ChildProcessError("The kernels' process ended. Its standard error says why.")
        return int(answer)
