"""Lists a Hugging Face repository, and downloads its files into the usual Hugging Face cache.

The hub's client can't resume a download in a new process, and over HTTP it checks only the size. So
we download the blob ourselves, under that client's lock, and let the client link it into the
snapshot.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

from tokenrig.core.errors import InvalidInput, ModelNotFound, TokenrigError, Unavailable
from tokenrig.models import cache, leftovers
from tokenrig.models.integrity import has_checksum, is_intact_download, record_download
from tokenrig.models.progress import Progress, Report, display, say_waiting
from tokenrig.models.selection import is_weights

# The hub's CDN sends no more than 50 GB in answer to one request.
_LONGEST_RANGE = 32 * 2**30

# A progress callback. It gets the bytes downloaded so far, and the file's size if that is known.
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
    """Returns the path of the verified blob. `storage` is the repository's folder in the cache."""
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


constants.HF_HUB_DISABLE_TELEMETRY = True


class RevisionGone(ModelNotFound):
    pass


class Repository:
    """One revision of a repository. Without a network, it has only the files in the cache."""

    def __init__(self, name: str, report: Report = None, revision: str | None = None) -> None:
        """Without a `revision`, the newest is used."""
        self._name = name
        self._report = report
        self._sizes: dict[str, int] = {}
        # Why the hub could not be asked, if it couldn't.
        self.outage: TokenrigError | None = None
        try:
            info = self._describe(None)
            if revision not in (None, info.sha):
                info = self._describe(revision)
        except TokenrigError as error:
            cached = self._cached_folder(revision)
            if cached is None:
                raise
            self.folder, self.outage = cached, error
            found = (path for path in self.folder.rglob("*") if path.is_file())
            self.listing = [path.relative_to(self.folder).as_posix() for path in found]
        else:
            storage = repo_folder_name(repo_id=name, repo_type="model")
            self.folder = Path(
                constants.HF_HUB_CACHE, storage, "snapshots", str(info.sha)
            ).absolute()
            self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
            self.listing = list(self._sizes)

    def fetch(self, files: Sequence[str]) -> Path:
        """Downloads any of `files` that are missing or damaged, and returns their folder."""
        shown = contextlib.nullcontext(self._report) if self._report else display(self._name)
        with shown as report:
            for number, file in enumerate(files):
                if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                    raise InvalidInput(f"{self._name} lists {file!r}, which is outside of it.")
                if is_intact_download(self.folder / file, report):
                    continue
                if self.outage is not None:
                    raise Unavailable(f"{self.folder / file} is damaged. {self.outage.message}")
                with self._translated():
                    if is_weights(file):
                        self._download_weights(file, self._advance(files, number, report), report)
                    else:
                        self._link(file, again=(self.folder / file).exists())
        return self.folder

    def _describe(self, revision: str | None) -> huggingface_hub.ModelInfo:
        try:
            with self._translated():
                return huggingface_hub.model_info(
                    self._name, revision=revision, timeout=30, files_metadata=True
                )
        except ModelNotFound:
            if revision is None:
                raise
        raise RevisionGone(f"Hugging Face no longer has revision {revision} of {self._name}.")

    def _download_weights(self, file: str, advance: Advance, report: Report) -> None:
        url = huggingface_hub.hf_hub_url(self._name, file, revision=self.folder.name)
        blob = download_blob(self._name, url, self.folder.parents[1], advance, report)
        path = self.folder / file
        if path.is_symlink() and path.resolve() != blob.resolve():
            path.unlink()
        self._link(file)
        if path.is_symlink():
            record_download(path)
        else:
            # On a file system without links, the client has made a copy.
            blob.unlink(missing_ok=True)

    def _link(self, file: str, *, again: bool = False) -> None:
        """The client puts the file in the snapshot, and downloads it unless its blob is there."""
        huggingface_hub.hf_hub_download(
            self._name,
            file,
            revision=self.folder.name,
            force_download=again,
            tqdm_class=counting(lambda count, size: None),
        )

    def _advance(self, files: Sequence[str], number: int, report: Report) -> Advance:
        """Reports the progress of one of `files` as that of all the weights among them."""
        sizes = [self._sizes.get(file, 0) if is_weights(file) else 0 for file in files]

        def advance(count: int, size: int | None) -> None:
            if report is None:
                return
            if sizes[number]:
                report(Progress("downloading", sum(sizes[:number]) + count, sum(sizes)))
            else:
                # A mirror may list no sizes.
                report(Progress("downloading", count, size))

        return advance

    def _cached_folder(self, revision: str | None) -> Path | None:
        with contextlib.suppress(errors.CacheNotFound):
            for repository in huggingface_hub.scan_cache_dir().repos:
                if repository.repo_type == "model" and repository.repo_id == self._name:
                    kept = (r for r in repository.revisions if revision in (None, r.commit_hash))
                    newest = sorted(kept, key=lambda r: r.last_modified)
                    return newest[-1].snapshot_path if newest else None
        return None

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        name = self._name
        try:
            yield
        except errors.GatedRepoError:
            raise ModelNotFound(
                f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN."
            ) from None
        # The hub's errors come from an HTTP library that differs between its releases.
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
                raise ModelNotFound(
                    f"'{name}' is not a file or folder here, and Hugging Face doesn't offer it. "
                    "Check the spelling; for a private model, set HF_TOKEN."
                ) from None
            cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            raise Unavailable(
                f"Cannot download {name}: {cause}. Check the network and the free disk space, "
                "or give a local file or folder."
            ) from None
