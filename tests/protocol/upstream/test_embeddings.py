import base64
import json
import struct

import pytest

from tokenrig.core.errors import TokenrigError
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding, RawText
from tokenrig.protocol.secrets import Secrets
from tokenrig.protocol.upstream.embeddings import read_vectors

ROWS = [struct.pack("<2f", 1, 2), struct.pack("<2f", 3, 4)]


def read(*vectors, dimensions=None, **fields):
    data = [{"index": index, "embedding": vector} for index, vector in vectors]
    request = Embedding((RawText("a"), RawText("b")), dimensions)
    return read_vectors(json.dumps({"data": data, **fields}).encode(), request, Secrets())


def test_floats_and_base64_are_put_in_order():
    second = base64.b64encode(ROWS[1]).decode()
    assert read((1, second), (0, [1, 2.0]), usage={"total_tokens": 3}) == Vectors(ROWS, 3)
    assert read((None, [1, 2]), (None, second)) == Vectors(ROWS, None)


@pytest.mark.parametrize(
    "second",
    [(0, [3, 4]), (2, [3, 4]), (1, [3]), (1, []), (1, "%%"), (1, [3, None]), (1, [1e300, 4])],
)
def test_a_wrong_vector_fails_the_reply(second):
    with pytest.raises(TokenrigError) as failure:
        read((0, [1, 2]), second)
    assert failure.value.status == 502


def test_dimensions_that_were_ignored_are_refused():
    with pytest.raises(TokenrigError) as failure:
        read((0, [1, 2]), (1, [3, 4]), dimensions=1)
    assert (failure.value.status, failure.value.param) == (400, "dimensions")
