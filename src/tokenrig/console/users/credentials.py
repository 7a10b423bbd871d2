"""Validates names and passwords, and hashes passwords."""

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
# Each running hash takes 64 MiB, and each waiting one holds a thread that pages need.
_running, _admitted = threading.Semaphore(2), threading.Semaphore(16)


def plain_name(typed: str) -> str | None:
    """Normalizes a name for storing and comparing. Returns None if it is not a valid name."""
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
    with _hashing_slot():
        return _hasher.hash(_bytes(password))


def is_password(password: str, password_hash: str | None) -> bool:
    """Takes as long without a hash, so that timing does not reveal which names exist."""
    with _hashing_slot():
        dummy_hash = _dummy_hash()
        try:
            _hasher.verify(password_hash or dummy_hash, _bytes(password[: _LONGEST_PASSWORD + 1]))
        except (argon2.exceptions.VerificationError, argon2.exceptions.InvalidHashError):
            return False
    return password_hash is not None


def _bytes(password: str) -> bytes:
    """Normalizes the password, because keyboards differ in how they compose an accent."""
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")


@functools.cache
def _dummy_hash() -> str:
    return _hasher.hash(secrets.token_bytes())


@contextlib.contextmanager
def _hashing_slot() -> Iterator[None]:
    if not _admitted.acquire(blocking=False):
        raise Overloaded("Too many people are signing in at once. Try again in a moment.")
    try:
        with _running:
            yield
    finally:
        _admitted.release()
