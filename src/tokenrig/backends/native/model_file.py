"""A GGUF file's settings and tensors, each checked as an architecture asks for it.

The kernels trust what they are given, so nothing reaches them that has not come through here.
What no architecture asked for might change the model's arithmetic, so such a file is refused.
"""

import math

from tokenrig.backends.native import packing
from tokenrig.backends.native.abi import GROUP, WEIGHT_TYPES
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.models.gguf_file import GgufFile, Tensor, damaged

# These say nothing that the tensors don't, or nothing about the arithmetic.
_IGNORED = ("vocab_size", "feed_forward_length", "rope.scaling.finetuned")
# Outside an architecture's own keys, these do change it.
_FOREIGN = ("prism.", "adapter.")
# The kernels count in 32 bits.
_MAX_SIZE = 2**20


class ModelFile:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.architecture = file.metadata.get("general.architecture")
        if not isinstance(self.architecture, str):
            raise self.damaged("it has no general.architecture")
        self._prefix = f"{self.architecture}."
        self._read_keys = {self._prefix + key for key in _IGNORED}
        self._used_tensors: set[str] = set()

    def setting(self, key: str, default: object) -> object:
        self._read_keys.add(self._prefix + key)
        return self._file.metadata.get(self._prefix + key, default)

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = _MAX_SIZE
    ) -> int:
        value = self._required(key, default)
        if isinstance(value, list):
            raise unsupported(f"a different {key} for each layer")
        if type(value) is not int or not least <= value <= most:
            raise self._bad_setting(key, value)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Returns a numeric setting, which must not be negative."""
        value = self._required(key, default)
        if not isinstance(value, int | float) or not (math.isfinite(value) and value >= 0):
            raise self._bad_setting(key, value)
        return value

    def require(self, key: str, *allowed: object) -> None:
        """Refuses the file unless the setting is absent or has a value that the engine supports."""
        if (value := self.setting(key, None)) is not None and value not in allowed:
            raise unsupported(f"{self._prefix}{key} = {value!r:.60}")

    def has(self, name: str) -> bool:
        return name in self._file.tensors

    def vector(self, name: str, size: int) -> Tensor:
        tensor = self._tensor(name, (size,))
        if packing.is_quantized(tensor):
            raise unsupported(f"a quantized vector, {name}")
        return tensor

    def matrix(self, name: str, *shape: int | None) -> Tensor:
        """The last size is that of the inputs. One that is None may be anything."""
        tensor = self._tensor(name, shape)
        if tensor.shape[-1] % GROUP:
            raise unsupported(f"{name} with {tensor.shape[-1]} inputs, not a multiple of {GROUP}")
        return tensor

    def check_all_used(self) -> None:
        for key in self._file.metadata:
            if key.startswith((self._prefix, *_FOREIGN)) and key not in self._read_keys:
                raise unsupported(f"the setting {key!r:.80}")
        for name in self._file.tensors:
            if name not in self._used_tensors:
                raise unsupported(f"the tensor {name!r:.80}")

    def damaged(self, cause: str) -> InvalidInput:
        return damaged(self._file.path, cause)

    def _tensor(self, name: str, shape: tuple[int | None, ...]) -> Tensor:
        if (tensor := self._file.tensors.get(name)) is None:
            # It may be a variant that stores it in another form, such as fused with others.
            raise unsupported(f"no tensor {name}")
        if len(tensor.shape) != len(shape) or any(
            size > _MAX_SIZE or wanted not in (None, size)
            for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            implied = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.damaged(f"{name} has the shape {tensor.shape}, and should have ({implied})")
        if tensor.type not in WEIGHT_TYPES:
            raise unsupported(f"{tensor.type} weights")
        self._used_tensors.add(name)
        return tensor

    def _required(self, key: str, default: object) -> object:
        if (value := self.setting(key, default)) is None:
            # Ollama's own files leave some to its code.
            raise unsupported(f"no setting {self._prefix}{key}")
        return value

    def _bad_setting(self, key: str, value: object) -> InvalidInput:
        return self.damaged(f"it has {self._prefix}{key} = {value!r:.60}")


def unsupported(what: str) -> CannotRun:
    return CannotRun(f"The native engine can't run a model with {what}. Use the llamacpp engine.")
