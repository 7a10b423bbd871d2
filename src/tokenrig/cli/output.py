"""Writes a command's results to a file, standard output or the screen, and picks the format."""

import contextlib
import errno
import io
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tokenrig.core.errors import InvalidInput, TokenrigError

_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")
_DEVICES = (Path("/dev"), Path("/dev/fd"))

_BY_EXTENSION = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


def is_standard_output(destination: str | None) -> bool:
    return destination in _STANDARD_OUTPUT


def check_distinct_outputs(json: str | None, html: str | None) -> None:
    if json is None or html is None:
        return
    if all(map(is_standard_output, (json, html))) or Path(json).resolve() == Path(html).resolve():
        raise InvalidInput("--json and --html name the same place. Give each its own.")


def check_writable(option: str, destination: str | None) -> None:
    """Checks that a file can be written, without changing it, since the work may never start."""
    if destination is None or is_standard_output(destination):
        return
    path = Path(destination)
    try:
        # A named pipe is not opened, because its reader would take our closing it as the end of the
        # data.
        if not path.is_fifo():
            existed = path.exists()
            path.open("ab").close()
            if not existed:
                path.resolve().unlink()
    except OSError as error:
        raise InvalidInput(
            f"Cannot write {path}: {error.strerror}. Give {option} a file in a folder that exists "
            "and that you may write to."
        ) from None


def write_output(destination: str, text: str) -> None:
    with opened(destination) as file:
        file.write(text.encode())


def show(text: str, *beside: str | None) -> None:
    """Prints text for a person to read.

    `beside` are the destinations of the command's documents. If one of them is standard output, the
    text goes to standard error instead.
    """
    screen = sys.stderr if any(map(is_standard_output, beside)) else sys.stdout
    encoding = screen.encoding or "ascii"
    # If standard error is closed or full, there is nowhere to report that.
    with contextlib.suppress(OSError) if screen is sys.stderr else _explained("-"):
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=screen, flush=True)


@contextlib.contextmanager
def opened(destination: str) -> Iterator[BinaryIO]:
    with _explained(destination), _open(destination) as file:
        yield file


@contextlib.contextmanager
def _explained(destination: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # The reader stopped early, as `head` does. That doesn't change the command's exit code.
        pass
    except OSError as error:
        place = "standard output" if destination == "-" else destination
        raise TokenrigError(
            f"Cannot write {place}: {error.strerror or error}. Check the disk's free space, or "
            "write to another place."
        ) from None


def _open(destination: str) -> contextlib.AbstractContextManager[BinaryIO]:
    if is_standard_output(destination):
        try:
            # This adds a buffer, because an unbuffered stream may accept only part of a write.
            return os.fdopen(sys.stdout.fileno(), "wb", closefd=False)
        except io.UnsupportedOperation:
            return contextlib.nullcontext(sys.stdout.buffer)
    path = Path(destination)
    # A pipe or a device must not be replaced, nor a log file that /dev/stderr points to.
    if path.parent in _DEVICES or (path.exists() and not path.is_file()):
        return path.open("ab")
    path = path.resolve()
    # A writable file can be in a folder that is not writable.
    return _replacing(path) if os.access(path.parent, os.W_OK) else _overwriting(path)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Writes a temporary file, which replaces the old one only once it is complete."""
    draft = path.with_name(f".tokenrig-{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            draft.replace(path)
        except OSError as error:
            # A file that is mounted by itself, as into a container, can't be replaced.
            if error.errno != errno.EBUSY:
                raise
            with draft.open("rb") as whole:
                _copy_over(whole, path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _overwriting(path: Path) -> Iterator[BinaryIO]:
    """Like `_replacing`, for a file in a folder where we can't create another."""
    with tempfile.TemporaryFile() as draft:
        yield draft
        _copy_over(draft, path)


def _copy_over(whole: BinaryIO, path: Path) -> None:
    """Overwrites a file in place.

    It is extended first, so that a full disk is detected before any of the old bytes change.
    """
    old_size, new_size = path.stat().st_size, whole.seek(0, os.SEEK_END)
    try:
        with path.open("ab") as file:
            whole.seek(old_size)
            shutil.copyfileobj(whole, file)
    except OSError:
        os.truncate(path, old_size)
        raise
    with path.open("r+b") as file:
        whole.seek(0)
        shutil.copyfileobj(whole, file)
        file.truncate(new_size)


def choose_format(asked: str | None, destination: str) -> str:
    if destination == "-":
        if asked == "parquet" and sys.stdout.isatty():
            raise InvalidInput("Parquet is not text. Name a file with --output.")
        return asked or "csv"
    if found := asked or _BY_EXTENSION.get(Path(destination).suffix.lower()):
        return found
    raise InvalidInput(
        f"The name '{destination}' does not tell the format. End it in .csv, .jsonl or .parquet, "
        "or give --format."
    )
