import contextlib
import resource

import pytest

from tokenrig.console.secret_store import SecretStore
from tokenrig.core.errors import TokenrigError


@contextlib.contextmanager
def files_of_at_most(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("room", [0, 10])
def test_a_full_disk_at_the_first_secret_is_explained_and_leaves_no_part_of_a_key(tmp_path, room):
    secret_store = SecretStore(tmp_path)
    with pytest.raises(TokenrigError, match="Free some space") as caught, files_of_at_most(room):
        secret_store.seal("secret")
    assert (caught.value.status, list(tmp_path.iterdir())) == (507, [])
    assert secret_store.open(secret_store.seal("secret"), "It") == "secret"
    (key,) = tmp_path.iterdir()
    assert (key.name, key.stat().st_mode & 0o777) == ("secret.key", 0o600)
