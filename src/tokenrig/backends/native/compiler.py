"""Compiles the kernels into the cache, and chooses the best build that works on this CPU."""

import contextlib
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenrig.core.errors import CannotRun, InvalidInput, TokenrigError
from tokenrig.core.install_hints import install_line
from tokenrig.models import cache

SOURCES = Path(__file__).with_name("kernels")
# Left to fuse products and sums, a compiler would round a token differently in different tiles.
FLAGS = (
    "-std=gnu11",
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-pthread",
)
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden")
_TIMEOUT_S = 600


class Target(NamedTuple):
    """An instruction set."""

    name: str
    flags: str = ""
    # As Linux names them in /proc/cpuinfo.
    features: str = ""


PLAIN = Target("plain")
_AVX2 = "-mavx2 -mfma -mf16c"
_AVX512 = "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni"
# Best first.
X86 = (
    Target("avx512", f"-DISA_AVX512 {_AVX2} {_AVX512}", "avx512bw avx512dq avx512vl avx512_vnni"),
    Target("avx-vnni", f"-DISA_AVX2 {_AVX2} -mavxvnni", "avx2 fma f16c avx_vnni"),
    Target("avx2", f"-DISA_AVX2 {_AVX2}", "avx2 fma f16c"),
    PLAIN,
)
ARM = (Target("neon", "-DISA_NEON -march=armv8.2-a+dotprod", "asimddp"), PLAIN)
TARGETS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), (PLAIN,))
# The plain kernels with fused multiply-add, whose results the others must match to the bit.
REFERENCE = Target("reference", "-mfma") if TARGETS is X86 else PLAIN


class Choice(msgspec.Struct):
    target: Target
    # The checksum of the compiled library.
    checksum: int
    # Why better targets were passed over.
    notes: list[str]

    @property
    def path(self) -> Path:
        return _library(self.target)


class KernelsFailed(TokenrigError):
    """`lasting` is True if trying again can't help. It is False for a full disk, for example."""

    def __init__(self, message: str, *, lasting: bool = False) -> None:
        super().__init__(message)
        self.lasting = lasting


def choose_kernels(announce: Callable[[], None] = lambda: None) -> Choice:
    """Compiles and checks only the first time for this CPU and compiler, after an `announce`."""
    candidates = _candidates()
    key = (_build_key(), candidates, _cpu(), _compiler_stamps())
    record = cache.entry("kernels", "chosen", key, ".json")
    if known := _recorded(record):
        return known
    announce()
    failures: dict[Target, KernelsFailed] = {}
    for target in candidates:
        try:
            library = _checked(target)
            break
        except KernelsFailed as failure:
            failures[target] = failure
    else:
        raise _no_kernels(failures[PLAIN])
    notes = [f"the {failed.name} kernels {failure}" for failed, failure in failures.items()]
    choice = Choice(target, zlib.crc32(library.read_bytes()), notes)
    if all(failure.lasting for failure in failures.values()):
        # The cache of an image may be read-only. Then the check runs at each start.
        with contextlib.suppress(TokenrigError), cache.making(record) as scratch:
            scratch.write_bytes(msgspec.json.encode(choice))
    return choice


def build_all() -> dict[str, Path | KernelsFailed]:
    """Builds for every instruction set, since an image may later run on a different CPU."""

    def attempt(target: Target) -> Path | KernelsFailed:
        try:
            return build(target)
        except KernelsFailed as failure:
            return failure

    targets = dict.fromkeys((*TARGETS, REFERENCE))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip((t.name for t in targets), pool.map(attempt, targets), strict=True))


def build(target: Target) -> Path:
    library = _library(target)
    if not library.exists():
        with cache.making(library) as scratch:
            # Another process may have made it while we waited for our turn.
            if not library.exists():
                _compile(find_compiler(), target, scratch)
    return library


def find_compiler() -> list[str]:
    """A `cc` may be there and not work: on a Mac without Xcode's tools, or with no C headers."""
    compilers = _compilers()
    if not compilers:
        raise KernelsFailed("did not compile (there is no C compiler)")
    for compiler in compilers[:-1]:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            if _run([*compiler, "-E", str(SOURCES / "thread_pool.c")]).returncode == 0:
                return compiler
    return compilers[-1]


def supported(target: Target) -> bool:
    """Where the system doesn't list the CPU's features, the self-check finds out."""
    listed = _cpu().get("flags", _cpu().get("Features"))
    return listed is None or set(target.features.split()) <= set(listed.split())


def _library(target: Target) -> Path:
    return cache.entry("kernels", target.name, (_build_key(), target), ".so")


def _candidates() -> list[Target]:
    names = [target.name for target in TARGETS]
    best = os.environ.get("TOKENRIG_KERNELS", "").strip().lower() or names[0]
    if best not in names:
        raise InvalidInput(f"TOKENRIG_KERNELS is {best!r}. Use {', '.join(names)}, or unset it.")
    return list(filter(supported, TARGETS[names.index(best) :]))


def _recorded(record: Path) -> Choice | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        choice = msgspec.json.decode(record.read_bytes(), type=Choice)
        if zlib.crc32(choice.path.read_bytes()) == choice.checksum:
            return choice
        choice.path.unlink()
    return None


def _checked(target: Target) -> Path:
    with ThreadPoolExecutor(2) as pool:
        library, reference = pool.map(build, (target, PLAIN if target is PLAIN else REFERENCE))
    _self_check(library, reference)
    return library


def _no_kernels(failure: KernelsFailed) -> CannotRun:
    remedy = (
        "Name another in CC, or unset CC and take"
        if os.environ.get("CC")
        else "Install gcc or clang, or"
    )
    return CannotRun(
        f"The native engine needs a C compiler that works, once: its plain kernels {failure}. "
        f"{remedy} the compiler extra. {install_line('compiler')}",
        code="no_compiler",
    )


def _compile(compiler: list[str], target: Target, library: Path) -> None:
    flags = target.flags.split()
    if any(Path(word).name in ("zig", "ziglang") for word in compiler):
        # Zig builds for the CPU that it runs on unless told otherwise, and has its own names.
        cpu = "-mcpu=baseline" + "+dotprod" * (target.name == "neon")
        flags = [cpu, *(flag for flag in flags if not flag.startswith("-march"))]
    sources = map(str, sorted(SOURCES.glob("*.c")))
    command = [*compiler, *FLAGS, *_LIBRARY_FLAGS, *flags, *sources, "-o", str(library), "-lm"]
    try:
        ran = _run(command)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelsFailed(f"did not compile ({error})") from None
    if ran.returncode or not library.exists():
        lines = ran.stderr.splitlines() or [f"{compiler[0]} wrote no library"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise KernelsFailed(f"did not compile ({cause[-200:]})")


def _self_check(library: Path, reference: Path) -> None:
    """Compares a build with the reference, in a child process, because a bad build may crash."""
    module = "tokenrig.backends.native.self_check"
    try:
        ran = _run([sys.executable, "-P", "-m", module, str(library), str(reference)])
    except subprocess.TimeoutExpired:
        raise KernelsFailed("hung in their self-check") from None
    if ran.returncode < 0:
        cause = f"crashed in their self-check ({signal.strsignal(-ran.returncode)})"
        raise KernelsFailed(cause, lasting=-ran.returncode in (signal.SIGILL, signal.SIGSEGV))
    if ran.returncode:
        cause = ran.stderr.strip().rpartition("\n")[2][:200]
        lasting = "Traceback" not in ran.stderr
        raise KernelsFailed(f"failed their self-check ({cause})", lasting=lasting)


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT_S
    )


@functools.cache
def _build_key() -> tuple[object, ...]:
    """The key leaves out the compiler, so that a build is still found after that is uninstalled."""
    sources = [(path.name, path.read_text()) for path in sorted(SOURCES.glob("*.[ch]"))]
    return sources, FLAGS, sys.platform, platform.machine(), platform.libc_ver()


def _compilers() -> list[list[str]]:
    if named := os.environ.get("CC", "").strip():
        return [shlex.split(named)]
    found = [[path] for path in map(shutil.which, ("cc", "gcc", "clang")) if path]
    has_zig = importlib.util.find_spec("ziglang") is not None
    return found + [[sys.executable, "-m", "ziglang", "cc"]] * has_zig


def _compiler_stamps() -> list[object]:
    programs = ((shutil.which(program), flags) for program, *flags in _compilers())
    return [(flags, path and Path(path).stat().st_mtime_ns) for path, flags in programs]


@functools.cache
def _cpu() -> dict[str, str]:
    """What identifies the first CPU, on Linux."""
    wanted = ("model name", "flags", "CPU implementer", "CPU part", "Features")
    found = {}
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if not line.strip():
                break
            key, _, value = line.partition(":")
            found[key.strip()] = value.strip()
    return {key: found[key] for key in wanted if key in found}
