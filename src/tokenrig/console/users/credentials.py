"""What a name and a password may be, and how a password is kept."""

import contextlib
import functools
import re
import secrets
import threading
import unicodedata
from collections.abc import Iterator

import argon2

from tokenrig.core.errors import InvalidInput, Overloaded

SHORTEST_PASSWORD = 8
_LONGEST_PASSWORD = 1024
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
_hasher = argon2.PasswordHasher()
# A hash takes 64 MiB, and one that waits holds a thread that pages need.
_running, _admitted = threading.Semaphore(2), threading.Semaphore(16)


def plain_name(typed: str) -> str | None:
    """The form in which a name is kept and compared. None if nobody can have it."""
    name = unicodedata.normalize("NFKC", typed.strip()[:200]).lower()
    return name if _NAME.fullmatch(name) else None


def checked_name(typed: str) -> str:
    if (name := plain_name(typed)) is None:
        raise InvalidInput(
            "A name is 1 to 64 letters or digits, with . _ - + or @ between them. Choose another.",
            param="name",
        )
    return name


def hash_password(password: str) -> str:
    if not SHORTEST_PASSWORD <= len(password) <= _LONGEST_PASSWORD:
        raise InvalidInput(
            f"A password needs {SHORTEST_PASSWORD} to {_LONGEST_PASSWORD:,} characters. "
            "Choose another.",
            param="password",
        )
    with _turn():
        return _hasher.hash(_bytes(password))


def is_password(password: str, password_hash: str | None) -> bool:
    """It takes as long with no hash, so that the time does not tell which names exist."""
    with _turn():
        decoy = _decoy()
        try:
            _hasher.verify(password_hash or decoy, _bytes(password[: _LONGEST_PASSWORD + 1]))
        except (argon2.exceptions.VerificationError, argon2.exceptions.InvalidHashError):
            return False
    return password_hash is not None


def _bytes(password: str) -> bytes:
    """Keyboards differ in how they compose an accent."""
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")


@functools.cache
def _decoy() -> str:
    return _hasher.hash(secrets.token_bytes())


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    if not _admitted.acquire(blocking=False):
        raise Overloaded("Too many people are signing in at once. Try again in a moment.")
    try:
        with _running:
            yield
    finally:
        _admitted.release()
