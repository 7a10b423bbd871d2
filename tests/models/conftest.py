import shutil

import pytest

from tests.support.tiny_transformers import save_model


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENRIG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def pristine_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(pristine_llama, tmp_path):
    """A tiny safetensors model that the test may change."""
    return shutil.copytree(pristine_llama, tmp_path / "llama")
