"""Downloads from Hugging Face, into its usual cache."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from tokenrig.core.errors import ModelNotFound, TokenrigError, Unavailable

constants.HF_HUB_DISABLE_TELEMETRY = True


class Repository:
    """One revision of a repository. With no network, whatever the cache has of it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._revision: str | None = None
        self.folder: Path | None = None
        # Why the hub could not be asked, if it couldn't.
        self.outage: TokenrigError | None = None
        try:
            with self._translated():
                info = huggingface_hub.model_info(name, timeout=30)
        except TokenrigError as error:
            self.folder = self._cached_folder()
            if self.folder is None:
                raise
            self.outage = error
            found = (path for path in self.folder.rglob("*") if path.is_file())
            self.listing = [path.relative_to(self.folder).as_posix() for path in found]
        else:
            self._revision = info.sha
            self.listing = [file.rfilename for file in info.siblings or ()]

    def fetch(self, files: Sequence[str]) -> Path:
        """The folder that now holds `files`."""
        if self.outage is None:
            for file in files:
                self._announce(file)
                with self._translated():
                    path = huggingface_hub.hf_hub_download(
                        self._name, file, revision=self._revision
                    )
                self.folder = Path(path).parents[file.count("/")]
        assert self.folder is not None
        return self.folder

    def _announce(self, file: str) -> None:
        """The hub's own progress bars show only on a terminal."""
        cached = huggingface_hub.try_to_load_from_cache(self._name, file, revision=self._revision)
        if cached is None and file.lower().endswith((".gguf", ".safetensors")):
            print(f"Downloading {file!r} of {self._name}", file=sys.stderr, flush=True)

    def _cached_folder(self) -> Path | None:
        with contextlib.suppress(errors.CacheNotFound):
            for repository in huggingface_hub.scan_cache_dir().repos:
                if repository.repo_type == "model" and repository.repo_id == self._name:
                    newest = sorted(repository.revisions, key=lambda r: r.last_modified)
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
