"""What a worker must know of a converted model before it loads it."""

from pathlib import Path

import msgspec

from tokenrig.core.textfile import read_json_object
from tokenrig.core.validation import shaped
from tokenrig.models.convert.architecture import Size

_FILE = "shape.json"


class Shape(msgspec.Struct, frozen=True):
    vocabulary: Size
    context: Size
    # How many values one token takes in the KV cache, over all layers.
    token_values: Size

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(msgspec.json.encode(self))


def read_shape(folder: Path) -> Shape:
    return shaped(read_json_object(folder / _FILE), Shape, folder / _FILE)
