"""The JSONL file that a batch resumes from: a header, then a line for each item as it ends."""

import codecs
import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from tokenrig.client.reply import Reply, SavedReply
from tokenrig.client.requests import as_json, as_messages
from tokenrig.core.errors import Conflict, InvalidInput, TokenrigError

_FORMAT = 1
_KIND = "tokenrig batch"
_OPENING = msgspec.json.encode({"kind": _KIND})[:-1]
_ANOTHER = "Name another file, or delete this one to start again."


class _Header(msgspec.Struct):
    kind: str
    format: int
    model: str = ""
    settings: dict[str, Any] = {}
    options: dict[str, Any] = {}

    @property
    def facts(self) -> dict[str, Any]:
        return {"model": self.model, **self.settings, **self.options}


class _Line(msgspec.Struct):
    index: int
    input: str
    reply: SavedReply | None = None


class ResumeFile:
    """Each line is handed to the system at once, so that killing the process loses none."""

    def __init__(self, path: Path, file: BinaryIO, conversations: Sequence[object]) -> None:
        self.replies: dict[int, Reply] = {}
        self._path = path
        self._file = file
        self._conversations = conversations

    def add(self, index: int, result: Reply | TokenrigError) -> None:
        line: dict[str, object] = {"index": index, "input": self._digest(index)}
        if isinstance(result, Reply):
            line["reply"] = result.to_dict()
        else:
            message = result.message.encode(errors="replace").decode()
            line["error"] = {"status": result.status, "code": result.code, "message": message}
        self._write(msgspec.json.encode(line) + b"\n")

    def resume(self, header: _Header) -> None:
        """Nothing is changed until all of the file has been found to be this batch's."""
        found, kept, ended = None, 0, True
        for number, data in enumerate(self._file, 1):
            text = data.removeprefix(codecs.BOM_UTF8).strip()
            if text and not data.endswith(b"\n") and _is_torn(text, is_first=found is None):
                break
            if text and found is None:
                found = self._header(text)
            elif text and found is not None:
                self._take(number, text, found, header)
            kept, ended = kept + len(data), data.endswith(b"\n")
        if found is None or found.facts != header.facts:
            # It holds no reply, or `_take` would have refused it.
            self._file.truncate(0)
            self._write(msgspec.json.encode(header) + b"\n")
        else:
            self._file.truncate(kept)
            self._write(b"" if ended else b"\n")

    def _header(self, text: bytes) -> _Header:
        found = None
        with contextlib.suppress(ValueError, RecursionError):
            found = msgspec.json.decode(text, type=_Header)
        if found is None or found.kind != _KIND:
            raise InvalidInput(
                f"{self._path} is not a batch's file, as UTF-8 with the first line that tokenrig "
                "wrote. It was left as it is. Name another."
            )
        if found.format != _FORMAT:
            raise InvalidInput(f"{self._path} has format {found.format}. Use a newer tokenrig.")
        return found

    def _take(self, number: int, text: bytes, found: _Header, wanted: _Header) -> None:
        try:
            line = msgspec.json.decode(text, type=_Line)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(
                f"{self._path}, line {number}, can't be read: {error}. Delete that line, and its "
                "conversation will be sent again."
            ) from None
        if line.reply is None:
            return
        if (old := found.facts) != (new := wanted.facts):
            name = next(name for name in old | new if old.get(name) != new.get(name))
            raise InvalidInput(
                f"{self._path} holds replies for {name}={old.get(name)!r:.100}, and this batch "
                f"has {name}={new.get(name)!r:.100}. {_ANOTHER}"
            )
        if 0 <= line.index < len(self._conversations):
            if line.input != self._digest(line.index):
                raise InvalidInput(
                    f"{self._path}, line {number}, answers another conversation than the one at "
                    f"index {line.index}, so they or their order have changed. {_ANOTHER}"
                )
            self.replies[line.index] = line.reply.reply()

    def _digest(self, index: int) -> str:
        try:
            return _digest(_plain({"messages": as_messages(self._conversations[index])}))
        except InvalidInput:
            return ""

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise _unusable(self._path, error, TokenrigError) from None


@contextlib.contextmanager
def open_resume_file(
    path: Path,
    model: str,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
    conversations: Sequence[object],
) -> Iterator[ResumeFile]:
    given = _plain({name: value for name, value in options.items() if value is not None})
    if "extra" in given:
        # It may hold a key.
        given["extra"] = _digest(given["extra"])
    with contextlib.ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise InvalidInput(f"{path} is not a file. Name one, such as replies.jsonl.")
            file = stack.enter_context(path.open("a+b"))
            _lock(file, path, stack)
            file.seek(0)
            resume_file = ResumeFile(path, file, conversations)
            resume_file.resume(_Header(_KIND, _FORMAT, model, _plain(settings), given))
        except OSError as error:
            raise _unusable(path, error, InvalidInput) from None
        yield resume_file


def _lock(file: BinaryIO, path: Path, stack: contextlib.ExitStack) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Conflict(f"Another batch is writing {path}. Wait for it, or name another.") from None
    except OSError:
        # Some clusters' file systems have no locks.
        return
    # Closing alone would leave it locked for as long as a forked child lives.
    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)


def _is_torn(text: bytes, *, is_first: bool) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        # With a carriage return it is several lines, as some editor saved them.
        return b"\r" not in text and (not is_first or _OPENING.startswith(text[: len(_OPENING)]))
    return False


def _plain(fields: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(as_json(fields))
    return plain


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _unusable(path: Path, error: OSError, kind: type[TokenrigError]) -> TokenrigError:
    return kind(f"Cannot write {path}: {error.strerror}.")
