"""vllm and llama-server are tested only if their commands are given, as in:

TOKENRIG_TESTS_LLAMA_SERVER=PATH/TO/llama-server pytest tests/conformance -k llama-server
TOKENRIG_TESTS_VLLM="PATH/TO/vllm serve" TOKENRIG_TESTS_VLLM_ARGS=--enforce-eager pytest ...

`make llama-server` installs conda-forge's build, which `make test` then uses.
"""

import os

import pytest

from tests.conformance.subjects import PROGRAMS, computing, remote
from tests.conformance.table import ENGINES
from tests.support.tiny_gguf import write_tiny_encoder


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder") / "encoder.gguf"
    write_tiny_encoder(path)
    return path


@pytest.fixture(scope="module")
def llamacpp(smol, tmp_path_factory, encoder):
    with computing("llamacpp", tmp_path_factory.mktemp("llamacpp"), encoder) as subject:
        yield subject


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    if request.param in PROGRAMS and not os.environ.get(PROGRAMS[request.param]):
        variable = PROGRAMS[request.param]
        needed = os.environ.get(variable.replace("_TESTS_", "_TESTS_NEED_"))
        (pytest.fail if needed else pytest.skip)(f"{variable} names no command")
    return request.param


@pytest.fixture(scope="module")
def subject(engine, request, tmp_path_factory, encoder):
    if engine == "llamacpp":
        yield request.getfixturevalue("llamacpp")
    elif engine in ("openai", "azure"):
        with remote(engine, request.getfixturevalue("llamacpp").server) as relayed:
            yield relayed
    else:
        with computing(engine, tmp_path_factory.mktemp(engine), encoder) as own:
            yield own
