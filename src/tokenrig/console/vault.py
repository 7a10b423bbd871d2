"""Encrypts keys and webhooks' addresses, so that a copy of the database gives none away."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from tokenrig.core.errors import Conflict, TokenrigError


class Vault:
    def __init__(self, home: Path) -> None:
        self._path = home / "secret.key"

    def seal(self, secret: str) -> str:
        if not self._path.exists():
            self._create()
        return self._cipher().encrypt(secret.encode()).decode()

    def open(self, sealed: str, what: str) -> str:
        """`what` names the secret in an error, as in "The key of this target"."""
        with suppress(InvalidToken):
            if self._path.exists():
                return self._cipher().decrypt(sealed).decode()
        raise Conflict(
            f"{what} was encrypted with another {self._path.name}. An admin must enter it again, "
            "or put that file back in TOKENRIG_HOME."
        )

    def _create(self) -> None:
        """Whole or not at all, and of two processes the first wins."""
        with tempfile.NamedTemporaryFile(dir=self._path.parent) as draft, suppress(FileExistsError):
            draft.write(Fernet.generate_key())
            draft.flush()
            os.fsync(draft.fileno())
            self._path.hardlink_to(draft.name)

    def _cipher(self) -> Fernet:
        try:
            return Fernet(self._path.read_bytes().strip())
        except (OSError, ValueError):
            raise TokenrigError(
                f"{self._path.name} in TOKENRIG_HOME can't be read as a key. Restore it, or delete "
                "it and enter the targets' keys and the webhooks again."
            ) from None
