"""What a provider wants back with a reply on the next turn, such as Gemini's thought signatures.

Responses and Messages have no place for a provider's own fields. But each has an opaque text that
comes with reasoning and that clients send back, so the fields travel in that.
"""

import base64
import re
from typing import Any

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.body import nests_deeper

# The deepest nesting that is accepted in a provider's own fields.
MOST_DEPTH = 64
OF_EVERY_CALL = ("id", "type", "function")

_PREFIX = "tokenrig1."
_SIGNATURE_NAME = re.compile(
    r"extra_content|reasoning_(?!content$)|thinking|thought|signature|encrypted"
)


def is_signature(name: str) -> bool:
    """Whether a message's field of this name is for the model, and not for the reader."""
    return bool(_SIGNATURE_NAME.search(name))


class Signatures(msgspec.Struct, omit_defaults=True):
    """Fields of one reply in the chat format: of its message, and of its calls by their ids."""

    message: dict[str, Any] = {}
    calls: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return bool(self.message or self.calls)

    def update(self, later: "Signatures") -> None:
        self.message |= later.message
        for id, fields in later.calls.items():
            self.calls[id] = self.calls.get(id, {}) | fields

    def encode(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()

    @classmethod
    def decode(cls, text: object, param: str) -> "Signatures":
        """A text that another server made means nothing here, and gives no fields."""
        if not (isinstance(text, str) and text.startswith(_PREFIX)):
            return cls()
        try:
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
            if nests_deeper(data, 2 * MOST_DEPTH):
                raise ValueError
            given = msgspec.json.decode(data, type=cls)
        except ValueError:
            message = f"Invalid '{param}': it is damaged. Send it back as it came, or leave it out."
            raise InvalidInput(message, param=param) from None
        calls = {
            id: {name: value for name, value in fields.items() if name not in OF_EVERY_CALL}
            for id, fields in given.calls.items()
        }
        return cls(signatures_in(given.message), calls)


def signatures_in(message: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in message.items() if is_signature(name)}
