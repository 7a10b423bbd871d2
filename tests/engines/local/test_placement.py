"""Where a worker's threads and weights lie."""

import os
from pathlib import Path

import pytest

from tests.support.server import Server, wait_until
from tests.support.smol import SMOL
from tokenrig.backends.llamacpp import backend
from tokenrig.engines.local.environment import worker_environment
from tokenrig.process.affinity import CORES

LLAMACPP = ("--engine", "llamacpp", "--cache-tokens", 4096)


@pytest.mark.skipif(len(CORES) < 2, reason="needs Linux and two cores")
def test_a_worker_with_every_core_has_the_first_to_itself_while_it_works(smol):
    with Server(SMOL, *LLAMACPP, threads=len(CORES)) as server:
        first = min(CORES)
        assert os.sched_getaffinity(server.worker.pid) == {first}
        body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        connection = server.send("/v1/completions", body)
        assert connection.getresponse().readline().startswith(b"data:")
        assert os.sched_getaffinity(server.process.pid) == CORES - {first}
        connection.close()
        wait_until(lambda: os.sched_getaffinity(server.process.pid) == CORES)


@pytest.mark.skipif(len(CORES) < 2, reason="needs Linux and two cores")
def test_a_worker_with_fewer_threads_is_left_free(smol):
    with Server(SMOL, *LLAMACPP) as server:
        assert os.sched_getaffinity(server.worker.pid) == CORES


@pytest.mark.skipif(len(CORES) < 2, reason="needs Linux and two cores")
def test_native_is_not_bound_and_the_server_keeps_every_core(smol):
    with Server(SMOL, "--cache-tokens", 4096, threads=len(CORES)) as server:
        assert "OMP_PROC_BIND" not in server.worker.environ()
        body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        connection = server.send("/v1/completions", body)
        assert connection.getresponse().readline().startswith(b"data:")
        assert os.sched_getaffinity(server.process.pid) == CORES
        connection.close()


def test_the_users_own_settings_win_and_secrets_stay_behind():
    parent = {"OMP_PROC_BIND": "false", "HF_TOKEN": "a", "LLAMA_API_KEY": "b", "AWS_PROFILE": "c"}
    environment = worker_environment(parent, every_core=True)
    assert environment["OMP_PROC_BIND"] == "false"
    assert environment.keys() & parent.keys() == {"OMP_PROC_BIND"}


@pytest.mark.parametrize(
    ("modes", "memory", "copied"),
    [
        ("always [madvise] never", 1000, True),
        ("always [madvise] never", 500, False),
        ("always madvise [never]", 1000, False),
    ],
)
def test_weights_are_copied_only_into_huge_pages_and_ample_memory(
    tmp_path, monkeypatch, modes, memory, copied
):
    (tmp_path / "modes").write_text(modes)
    for part in (1, 2):
        (tmp_path / f"m-0000{part}-of-00002.gguf").write_bytes(bytes(100))
    monkeypatch.setattr(backend, "_MODES", tmp_path / "modes")
    monkeypatch.setattr(backend, "available_memory", lambda: memory)
    assert backend.is_worth_copying(tmp_path / "m-00001-of-00002.gguf") == copied


@pytest.mark.skipif(not CORES, reason="needs Linux")
@pytest.mark.parametrize("mmap", [True, False])
def test_the_mmap_setting_decides_whether_the_file_is_mapped(smol, mmap):
    config = f'[models.m]\nsource = "{SMOL}"\ncache_tokens = 256\nmmap = {str(mmap).lower()}'
    with Server("m", config=config) as server:
        assert (smol.gguf in Path(f"/proc/{server.worker.pid}/maps").read_text()) == mmap
