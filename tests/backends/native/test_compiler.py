"""Compiling once, checking the result, and stepping down from kernels that don't work."""

import os
import shutil
import subprocess
import sys

import pytest

from tokenrig.backends.native import compiler
from tokenrig.core.errors import CannotRun, InvalidInput

HERE = [target for target in compiler.TARGETS if compiler.supported(target)]
several = pytest.mark.skipif(len(HERE) < 2, reason="this CPU has only the plain kernels")
CHOOSE = "from tokenrig.backends.native.compiler import *; print(choose_kernels().path)"
# Compiling takes seconds, so this hands out real builds that are already made.
COPYING_COMPILER = """#!{python}
import shutil, sys, time
flags = [word for word in sys.argv if word.startswith(("-D", "-m"))]
name, library = {builds!r}[" ".join(flags)]
print(name, file=open({log!r}, "a"), flush=True)
if library is None:
    sys.exit("cc: error: unrecognized option")
time.sleep(0.2)
shutil.copy(library, sys.argv[sys.argv.index("-o") + 1])
"""


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Gives an empty cache and a compiler, whose output for any target can be replaced."""
    real = {target: compiler.build(target) for target in (*compiler.TARGETS, compiler.REFERENCE)}

    def install(**replaced):
        made = {t.flags: (t.name, replaced.get(t.name, str(path))) for t, path in real.items()}
        script = COPYING_COMPILER.format(python=sys.executable, builds=made, log=str(log))
        (tmp_path / "cc").write_text(script)
        (tmp_path / "cc").chmod(0o755)
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
        monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path / "cache"))
        return log

    log = tmp_path / "compiled"
    return install


def faulty(tmp_path, statement):
    """The best kernels, but for a statement that runs before each step."""
    source, library = tmp_path / "faulty.c", str(tmp_path / "faulty.so")
    source.write_text(
        '#include <dlfcn.h>\n#include <signal.h>\n#include "ops.h"\n'
        "void pool_run(void *pool, Op *ops, int count, Step *step) {\n"
        f'  void *real = dlopen("{compiler.build(HERE[0])}", RTLD_NOW); {statement};\n'
        '  ((void (*)(void *, Op *, int, Step *))dlsym(real, "pool_run"))(pool, ops, count, step);}'
    )
    flags = ["-shared", "-fPIC", f"-I{compiler.SOURCES}", "-Wl,--no-as-needed"]
    subprocess.run(["cc", *flags, source, compiler.build(HERE[0]), "-o", library], check=True)
    return library


def without_compilers(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "ziglang", None)


def test_this_cpu_gets_its_best_kernels():
    choice = compiler.choose_kernels()
    assert (choice.target, choice.notes) == (HERE[0], [])


def test_processes_that_start_together_compile_once(builds):
    log = builds()
    starts = [
        subprocess.Popen([sys.executable, "-c", CHOOSE], stdout=subprocess.PIPE) for _ in "abc"
    ]
    (path,) = {start.communicate()[0].decode().strip() for start in starts}
    assert path == str(compiler.choose_kernels().path)
    assert sorted(log.read_text().split()) == sorted({HERE[0].name, compiler.REFERENCE.name})


@several
@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("raise(SIGILL)", "crashed in their self-check (Illegal instruction"),
        ("((Embed *)ops[1].arguments)->scale = 1.000001f", "differ from the plain kernels'"),
    ],
)
def test_kernels_that_fail_are_passed_over(builds, tmp_path, statement, words):
    log = builds(**{HERE[0].name: faulty(tmp_path, statement)})
    choice = compiler.choose_kernels()
    assert choice.target == HERE[1]
    (note,) = choice.notes
    assert note.startswith(f"the {HERE[0].name} kernels")
    assert words in note
    compiled = log.read_text()
    assert compiler.choose_kernels() == choice
    assert log.read_text() == compiled


@several
def test_kernels_that_did_not_compile_are_tried_again_at_the_next_start(builds):
    log = builds(**{HERE[0].name: None})
    for _ in range(2):
        choice = compiler.choose_kernels()
        assert choice.target == HERE[1]
        assert "did not compile (cc: error: unrecognized option)" in choice.notes[0]
    assert log.read_text().split().count(HERE[0].name) == 2


def test_a_cc_that_does_not_work_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "cc").symlink_to(shutil.which("false"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert compiler.find_compiler()[0] in map(shutil.which, ("gcc", "clang"))


def test_a_compiler_that_builds_nothing_is_named_as_the_cause(builds):
    builds(**dict.fromkeys(target.name for target in compiler.TARGETS))
    with pytest.raises(CannotRun, match=r"plain kernels did not compile.*compiler extra"):
        compiler.choose_kernels()


def test_a_damaged_library_is_compiled_again(builds):
    builds()
    library = compiler.choose_kernels().path
    whole = library.read_bytes()
    library.write_bytes(bytes(len(whole)))
    assert compiler.choose_kernels().target == HERE[0]
    assert library.read_bytes() == whole


def test_without_a_compiler_the_error_names_the_extra(builds, monkeypatch):
    builds()
    without_compilers(monkeypatch)
    with pytest.raises(CannotRun, match=r"needs a C compiler.*\[compiler\]") as raised:
        compiler.choose_kernels()
    assert raised.value.code == "no_compiler"


def test_kernels_built_ahead_serve_any_cpu_with_no_compiler(builds, monkeypatch):
    builds()
    command = [sys.executable, "-m", "tokenrig", "kernels"]
    said = subprocess.run(
        command, env=os.environ, capture_output=True, text=True, check=True
    ).stdout
    assert said.endswith(f"This machine uses {HERE[0].name}.\n")
    without_compilers(monkeypatch)
    for target in HERE:
        monkeypatch.setenv("TOKENRIG_KERNELS", target.name.upper())
        assert compiler.choose_kernels().target == target


def test_unknown_kernels_are_refused(monkeypatch):
    monkeypatch.setenv("TOKENRIG_KERNELS", "fast")
    with pytest.raises(InvalidInput, match=r"TOKENRIG_KERNELS is 'fast'.*plain"):
        compiler.choose_kernels()
