"""Encrypts targets' keys and webhooks' URLs, so that a copy of the database reveals none."""

import errno
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from tokenrig.core.errors import Conflict, TokenrigError
from tokenrig.store.database import INSUFFICIENT_STORAGE


class SecretStore:
    def __init__(self, home: Path) -> None:
        self._path = home / "secret.key"

    def seal(self, secret: str) -> str:
        if not self._path.exists():
            try:
                self._create()
            except OSError as error:
                failure = TokenrigError(
                    f"Cannot write {self._path.name} in TOKENRIG_HOME: {error.strerror}. Nothing "
                    "was saved. Free some space, or make that folder writable, and try again."
                )
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    failure.status = INSUFFICIENT_STORAGE
                raise failure from None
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
        """Creates the key file atomically. If two processes race, both use the first one's key."""
        descriptor, temporary = tempfile.mkstemp(dir=self._path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(Fernet.generate_key())
                file.flush()
                os.fsync(descriptor)
            with suppress(FileExistsError):
                self._path.hardlink_to(temporary)
        finally:
            Path(temporary).unlink()

    def _cipher(self) -> Fernet:
        try:
            return Fernet(self._path.read_bytes().strip())
        except (OSError, ValueError):
            raise TokenrigError(
                f"{self._path.name} in TOKENRIG_HOME can't be read as a key. Restore it, or delete "
                "it and enter the targets' keys and the webhooks again."
            ) from None
