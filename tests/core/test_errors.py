import msgspec
import pytest

from tokenrig.core import errors

KINDS = [k for k in vars(errors).values() if isinstance(k, type) and issubclass(k, Exception)]


def sent(error):
    data = msgspec.msgpack.encode(errors.Failure.of(error))
    return msgspec.msgpack.decode(data, type=errors.Failure).to_error()


@pytest.mark.parametrize("kind", KINDS)
def test_every_error_crosses_between_processes_unchanged(kind):
    error = sent(kind("why", param="n", code="own"))
    assert (type(error), str(error), error.param, error.code) == (kind, "why", "n", "own")


def test_a_file_name_that_is_not_utf8_can_be_sent():
    assert sent(errors.InvalidInput("caf\udce9")).message == r"caf\udce9"
