import contextlib
import errno
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.tiny_transformers import edit_json, llamacpp_logits, save_model
from tokenrig.core.errors import InvalidInput, Unavailable
from tokenrig.models.convert import writer
from tokenrig.models.prepare import prepare

PREPARE = (
    "import sys; from tokenrig.models.prepare import prepare; print(prepare(sys.argv[1]).gguf)"
)
# Stops inside the last tensor until standard input ends.
PAUSING = f"""
import sys
from tokenrig.models.convert import writer
slabs = writer._slabs
def pausing(placement, *rest):
    if placement.target == "output.weight":
        print("paused", flush=True)
        sys.stdin.read()
    return slabs(placement, *rest)
writer._slabs = pausing
{PREPARE}
"""


@contextlib.contextmanager
def script(code, folder, stderr=subprocess.PIPE):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
    with subprocess.Popen([sys.executable, "-c", code, folder], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def weights_in(cache):
    return sorted(path.suffix for path in cache.rglob("*.*") if path.suffix != ".lock")


def test_a_model_is_converted_once_with_progress(llama, cache, capsys):
    files = prepare(str(llama))
    progress = capsys.readouterr().err.splitlines()
    assert len(progress) == 5
    assert progress[-1] == f"Converting {llama} to q8_0: 100%"
    assert Path(files.gguf).is_relative_to(cache)
    assert files.original == str(llama)
    assert "q8_0" in files.notes[0]

    assert prepare(f"{llama}/", "q8_0").gguf == files.gguf
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(llama, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    ours, theirs = pty.openpty()
    shown = b""
    with script(PREPARE, llama, stderr=theirs), os.fdopen(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := terminal.read(4096):
                shown += data
    assert "━" in shown.decode()
    assert b"100%" in shown


def test_other_weights_or_changed_files_are_converted_anew(llama):
    first, other = prepare(str(llama)), prepare(str(llama), "f16")
    edit_json(llama / "config.json", rms_norm_eps=0.1)
    assert len({first.gguf, other.gguf, prepare(str(llama)).gguf}) == 3


def test_converting_imports_no_torch(llama):
    with script(f"{PREPARE}; print(*sys.modules)", llama) as process:
        modules = set(process.communicate()[0].split())
    assert "gguf" in modules
    assert not modules & {"torch", "transformers"}


def test_a_killed_conversion_leaves_nothing_usable_and_is_redone(llama, cache):
    with script(PAUSING, llama) as process:
        assert process.stdout.readline() == "paused\n"
    assert process.returncode == -signal.SIGKILL
    assert weights_in(cache) == [".partial"]
    assert llamacpp_logits(prepare(str(llama)).gguf, [1]).std() > 0.5
    assert weights_in(cache) == [".check", ".gguf", ".source"]


def test_a_full_disk_leaves_nothing_and_names_the_remedy(llama, cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(writer, "_encoded", full)
    with pytest.raises(Unavailable, match=r"No space left.*TOKENRIG_CACHE"):
        prepare(str(llama))
    assert weights_in(cache) == []


def test_of_two_at_once_one_converts_and_both_get_the_file(llama):
    with script(PAUSING, llama) as first:
        assert first.stdout.readline() == "paused\n"
        with script(PREPARE, llama) as second:
            said = second.stderr.readline()
            assert said == f"Waiting for another process that is converting {llama}\n"
            (made, progress), (found, no_progress) = first.communicate(), second.communicate()
    assert made == found
    assert "100%" in progress
    assert no_progress == ""
    assert llamacpp_logits(made.strip(), [1]).std() > 0.5


def test_weights_cannot_be_chosen_for_a_gguf_file(llama):
    with pytest.raises(InvalidInput, match=r"GGUF already.*NAME:Q4_K_M"):
        prepare(prepare(str(llama)).gguf, "f16")


@pytest.mark.parametrize(
    "file", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
)
def test_a_file_cut_short_is_named(llama, cache, file):
    os.truncate(llama / file, (llama / file).stat().st_size // 2)
    with pytest.raises(InvalidInput, match=f"{file}.*(Mend or replace|Fetch)"):
        prepare(str(llama))
    assert weights_in(cache) == []


def test_a_missing_shard_is_named(tmp_path):
    folder = save_model(tmp_path / "m", shard_size="100KB")
    shard = max(folder.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(InvalidInput, match=f"lacks {shard.name}.*Fetch it again"):
        prepare(str(folder))


def test_files_saved_with_a_byte_order_mark_convert_alike(llama):
    before = Path(prepare(str(llama)).gguf).read_bytes()
    for path in llama.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert Path(prepare(str(llama)).gguf).read_bytes() == before


def test_a_damaged_conversion_is_made_again(llama):
    converted = Path(prepare(str(llama)).gguf)
    whole = converted.read_bytes()
    converted.write_bytes(whole[:-3000] + bytes(3000))
    assert Path(prepare(str(llama)).gguf).read_bytes() == whole
