import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import durations
from tests.support.browser import chromium
from tests.support.server import Server
from tests.support.smol import SMOL
from tokenrig.backends.native.compiler import choose_kernels
from tokenrig.models.prepare import prepare

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# A shell's `&` has it ignored, which every process that a test starts would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    durations.add_options(parser)


def pytest_configure(config):
    config.pluginmanager.register(durations.Durations(config))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and the SDKs. The garbage collector need never scan all that."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _shared_home(tmp_path_factory):
    """A server that outlives one test must not read the added models of whoever runs it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENRIG_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has a store of its own, and no proxy of whoever runs it for its own servers."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TOKENRIG_HOME", str(folder))
    monkeypatch.delenv("TOKENRIG_DATABASE_URL", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    return folder


@pytest.fixture(scope="session")
def smol():
    """The real model's files. They and the kernels stay in the usual caches, so are made once."""
    choose_kernels()
    return prepare(SMOL)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def server(smol):
    with Server(SMOL, "--context", 2048, "--cache-tokens", 4096) as running:
        yield running
