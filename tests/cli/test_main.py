import subprocess
import sys
from pathlib import Path

import pytest

import tokenrig
from tests.support.server import TOKENRIG, run_tokenrig


def test_the_public_names_are_these():
    assert tokenrig.__all__ == [
        *("AsyncClient", "Client", "Extras", "Finish", "Logprobs", "Reasoning", "Reply", "Text"),
        *("TokenrigError", "ToolCallArguments", "ToolCallStart", "Usage", "__version__"),
        *("bench", "chat", "chat_batch", "embed", "get_response", "partial_results", "stream"),
    ]
    assert all(getattr(tokenrig, name) for name in tokenrig.__all__)
    assert run_tokenrig("--version").stdout == f"tokenrig {tokenrig.__version__}\n"


@pytest.mark.parametrize(
    "module",
    [
        "tokenrig.cli.main",
        "tokenrig.server.lifecycle, tokenrig.server.app",
        "tokenrig.loadtest.sender.process",
    ],
)
def test_heavy_libraries_stay_out_of_the_command_the_server_and_the_sender(module):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"numpy", "llama_cpp", "tokenizers", "huggingface_hub", "aiohttp", "jinja2", "torch"}
    heavy |= {"sqlalchemy", "alembic", "plotly", "pyarrow", "tiktoken"}
    assert "tokenrig" in loaded
    assert not heavy & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve", "--port", 0, "--slots", 0], "--slots"),
        (["serve", "absent.gguf", "--port", 0], "no file or folder 'absent.gguf'"),
        (["serve", "m", "--slots", 0], "--slots"),
        (["serve", "m", "--cache-tokens", 1], "--cache-tokens"),
        (["serve", "m", "--weights", "q3"], "--weights can't be 'q3'. Use one of"),
        (["serve", "--config", "absent.toml"], "absent.toml"),
        (["chat", "m", "hi", "--temperature", 3], "--temperature"),
        (["chat", "m", "hi", "--api-key-env", "K"], "--url"),
        (["serve", "caf\udce9.gguf"], "not plain UTF-8"),
        (["chat", "m"], "prompt is empty"),
    ],
)
def test_wrong_input_gets_one_line_and_exit_code_2(arguments, words):
    result = run_tokenrig(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert words in line


def test_a_port_in_use_is_named(server):
    port = server.url.rpartition(":")[2]
    result = run_tokenrig("serve", "m", "--port", port)
    assert (result.returncode, result.stderr) == (
        1,
        f"Error: Port {port} is in use. Choose another with --port.\n",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_gets_one_line():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run([*TOKENRIG, "--help"], stdout=full, stderr=subprocess.PIPE)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, b"No space left" in line) == (1, True)
