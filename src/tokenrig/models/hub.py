"""Downloads from Hugging Face, into its usual cache."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from tokenrig.core.errors import InvalidInput, ModelNotFound, TokenrigError, Unavailable
from tokenrig.models.hub_download import Advance, counting, download_blob
from tokenrig.models.integrity import is_intact_download, record_download
from tokenrig.models.progress import Progress, Report, display
from tokenrig.models.selection import is_weights

constants.HF_HUB_DISABLE_TELEMETRY = True


class RevisionGone(ModelNotFound):
    pass


class Repository:
    """One revision of a repository. With no network, whatever the cache has of it."""

    def __init__(self, name: str, report: Report = None, revision: str | None = None) -> None:
        """Without a `revision`, it is the newest."""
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
        """The folder that now holds `files`. Those that were there but damaged are replaced."""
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
