import pytest

from tests.backends.native.models import SHAPES, write_model
from tokenrig.config.machine import cache_folder


@pytest.fixture(scope="module", autouse=True)
def _own_cache(smol, tmp_path_factory):
    """Packed models go to a folder of the tests' own. The kernels are the usual cache's."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(cache_folder() / "kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENRIG_CACHE", str(folder))
        yield


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    return {name: write_model(folder / f"{name}.gguf", name) for name in SHAPES}
