"""Downloads a file of weights into the Hugging Face cache, going on from where it last stopped.

The hub's own client starts again from nothing in each process, and over HTTP checks only the size.
So we fill the blob ourselves, under that client's lock, and leave the snapshot's link to it.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from tokenrig.models import cache, leftovers
from tokenrig.models.integrity import has_checksum
from tokenrig.models.progress import Report, say_waiting

# The hub's CDN sends no more than 50 GB in answer to one request.
_LONGEST_RANGE = 32 * 2**30

# It is given the bytes that are here, and the file's size if that is known.
Advance = Callable[[int, int | None], None]


def counting(advance: Advance) -> type[tqdm]:
    """A progress bar for the hub's client, which shows nothing and calls `advance`."""

    class Unseen(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            advance(int(self.n), self.total)

    return Unseen


def download_blob(name: str, url: str, storage: Path, advance: Advance, report: Report) -> Path:
    """The blob, which has its checksum. `storage` is the repository's folder in the cache."""
    found = huggingface_hub.get_hf_file_metadata(
        url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True
    )
    etag = found.etag
    if not etag or etag.startswith(".") or "/" in etag:
        raise OSError(f"the hub gives {etag!r} as the file's ETag")
    blob = storage / "blobs" / etag
    partial = leftovers.partial_of(blob)
    blob.parent.mkdir(parents=True, exist_ok=True)
    waiting = say_waiting(report, "downloading")
    with cache.locked(leftovers.lock_of(partial), waiting, of_group=True):
        if blob.exists() and has_checksum(blob, etag, report):
            return blob
        leftovers.note_download(partial, name)
        # What an earlier attempt left may be damaged, as after a power cut. Then we start again.
        for _ in range(2 if partial.exists() else 1):
            _append_the_rest(url, partial, found.size, advance)
            if has_checksum(partial, etag, report):
                partial.replace(blob)
                leftovers.forget_download(partial)
                return blob
            partial.unlink()
        leftovers.forget_download(partial)
    raise OSError(f"what arrived of {url.rpartition('/')[2]} doesn't match its SHA-256")


def _append_the_rest(url: str, partial: Path, size: int | None, advance: Advance) -> None:
    # The client's HTTP library drops the token when it is redirected to another host.
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    bar = counting(lambda count, total: advance(count, size or total))
    with partial.open("ab") as file:
        if size is None or file.tell() > size:
            file.truncate(0)
            file.seek(0)
        advance(file.tell(), size)
        if size is None:
            http_get(url, file, headers=headers, tqdm_class=bar)
        while size is not None and (here := file.tell()) < size:
            end = min(size, here + _LONGEST_RANGE)
            # The client moves the range's start up to `resume_size`.
            limit = {"Range": f"bytes=0-{end - 1}"} if end < size else {}
            http_get(
                url,
                file,
                resume_size=here,
                headers=headers | limit,
                expected_size=end,
                tqdm_class=bar,
            )
        file.flush()
        os.fsync(file.fileno())
