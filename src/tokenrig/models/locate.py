"""From a model's name to its original files, downloading them if need be."""

import contextlib
import os
import re
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from tokenrig.core.errors import CannotRun, InvalidInput, ModelNotFound
from tokenrig.core.textfile import read_json_object
from tokenrig.models import cache, selection
from tokenrig.models.integrity import is_intact_download
from tokenrig.models.model_kind import check_config
from tokenrig.models.progress import Report, on_standard_error

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OR_GGUF = "or run GGUF on the llamacpp engine."

# The files that an engine wants. "gguf" and "openvino" mean that format, or else safetensors to
# convert to it. The other two mean safetensors as they are, without or with the model's own code.
Form = Literal["gguf", "safetensors", "safetensors and code", "openvino"]
# A callback that raises to refuse a safetensors model. It gets a folder with all of the model's
# files except the weights.
Check = Callable[[Path], None] | None


class Located(msgspec.Struct, frozen=True):
    folder: str
    # GGUF parts, or safetensors shards.
    weights: tuple[str, ...]
    descriptions: tuple[str, ...] = ()

    @property
    def is_gguf(self) -> bool:
        return not self.descriptions

    @property
    def paths(self) -> list[Path]:
        return [Path(self.folder, name) for name in (*self.weights, *self.descriptions)]

    @property
    def stamps(self) -> list[tuple[str, int, int]]:
        """Returns a fingerprint of each file, which changes if the file does."""
        return [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in self.paths]

    @property
    def weight_bytes(self) -> int:
        return sum(Path(self.folder, name).stat().st_size for name in self.weights)


def locate(source: str, form: Form = "gguf", report: Report = None, check: Check = None) -> Located:
    """Finds or downloads a model's files. `check` runs only before weights are downloaded."""
    path = _expanded(source)
    if path.is_file():
        if form != "gguf":
            raise CannotRun(f"{source} is one file. Give a safetensors model's folder, {_OR_GGUF}")
        return _single_file(path.absolute())
    name, selector = split_source(source)
    folder = _expanded(name).absolute()
    if name and folder.is_dir():
        return _choose(name, _listing(folder), selector, form, lambda files: folder, None)
    if not _HUB_NAME.fullmatch(name) or name.lower().endswith(".gguf"):
        raise ModelNotFound(
            f"There is no file or folder '{source}'. Give a path, or a Hugging Face name such as "
            "owner/model or owner/model-GGUF:Q4_K_M."
        )
    if known := _received(name, selector, form, report):
        return known
    if form == "gguf" and (known := _received(name, selector, "safetensors", report)):
        # Refusing here lets `auto` move on to the next engine without using the network.
        _check_convertible(name, Path(known.folder), known.descriptions)
    return _at_own_revision(source, form, report, check)


@contextlib.contextmanager
def updating(source: str, form: Form, report: Report, check: Check) -> Iterator[bool]:
    """Downloads a repository's newest revision, and yields whether it differs from the old one.

    If the block fails, the model goes back to the revision that it had.
    """
    name, selector = split_source(source)
    receipt, before = receipt_of(name, selector, form), receipts_of(source)
    newest = _from_hub(name, selector, form, report, check, newest=True)
    outdated = [path for path, known in before.items() if known.folder != newest.folder]
    try:
        yield bool(outdated)
    except BaseException:
        if receipt in before:
            _write(receipt, before[receipt])
        else:
            remove_receipt(receipt, newest)
        raise
    # If these receipts were kept, another engine would still get the old revision.
    for path in set(outdated) - {receipt}:
        remove_receipt(path, before[path])


def split_source(source: str) -> tuple[str, str | None]:
    """Splits NAME:SELECTOR into the folder or repository, and the selector of a file in it."""
    if ":" not in source or _exists(source):
        return source, None
    name, _, selector = source.rpartition(":")
    return name, selector or None


def is_local(source: str) -> bool:
    return _exists(split_source(source)[0])


def is_local_export(source: str) -> bool:
    """Whether it is a folder with a model in OpenVINO's format, and in no other."""
    folder = _expanded(source)
    if not _exists(str(folder / selection.GRAPH)):
        return False
    listing = _listing(folder)
    return not (selection.is_safetensors(listing) or any(n.endswith(".gguf") for n in listing))


def anchored(source: str) -> str:
    """Returns the source in a form that doesn't depend on the working folder."""
    return str(_expanded(source).absolute()) if is_local(source) else source


def check_local(source: str) -> None:
    """Checks quickly, without loading a library, that there is a model. It may still not run."""
    if not is_local(source):
        raise InvalidInput(f"There is no file or folder '{source}' on the server's machine.")
    name, selector = split_source(source)
    try:
        if Path(source).is_file():
            _single_file(Path(source))
            return
        listing = _listing(Path(name))
        if selector or not (selection.is_safetensors(listing) or selection.is_export(listing)):
            selection.choose_gguf(name, listing, selector)
    except OSError as error:
        raise InvalidInput(f"Cannot read {source}: {error.strerror}.") from None


def receipt_of(name: str, selector: str | None, form: Form) -> Path:
    """A receipt records a finished download, so that later starts need no network."""
    return cache.entry("downloads", name, (name, selector, form), ".json")


def receipts_of(source: str) -> dict[Path, Located]:
    paths = (receipt_of(*split_source(source), form) for form in typing.get_args(Form))
    return {path: known for path in paths if (known := _read(path))}


def remove_receipt(receipt: Path, located: Located) -> None:
    for path in (receipt, _ref_of(receipt, located)):
        with contextlib.suppress(OSError):
            path.unlink()


def _exists(name: str) -> bool:
    # pathlib's own method raises for a name that is too long.
    return bool(name) and os.path.exists(_expanded(name))  # noqa: PTH110


def _listing(folder: Path) -> list[str]:
    found = (*folder.glob("*"), *folder.glob("*/*.gguf"))
    return [file.relative_to(folder).as_posix() for file in found if file.is_file()]


def _expanded(name: str) -> Path:
    # pathlib's own method raises for a ~user who doesn't exist.
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _single_file(path: Path) -> Located:
    parts = selection.gguf_parts(path.name)
    for part in parts:
        try:
            with path.with_name(part).open("rb") as file:
                magic = file.read(4)
        except FileNotFoundError:
            raise InvalidInput(
                f"{path.parent} lacks {part}. A split model needs all of its parts."
            ) from None
        if magic != b"GGUF":
            raise InvalidInput(
                f"{path.with_name(part)} is not a GGUF file. "
                "For a safetensors model, give the folder that holds its config.json."
            )
    return Located(str(path.parent), tuple(parts))


def _read(receipt: Path) -> Located | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(receipt.read_bytes(), type=Located)
    return None


def _write(receipt: Path, located: Located) -> None:
    with cache.making(receipt) as scratch:
        scratch.write_bytes(msgspec.json.encode(located))
    folder, ref = Path(located.folder), _ref_of(receipt, located)
    with contextlib.suppress(OSError):
        if folder.is_dir():
            ref.parent.mkdir(exist_ok=True)
            ref.write_text(folder.name)


def _ref_of(receipt: Path, located: Located) -> Path:
    """Returns the path of our own ref, which protects a revision from `hf cache prune`.

    That command deletes revisions that no ref names. We leave the `main` ref to other programs.
    """
    return Path(located.folder, "../../refs", f"tokenrig-{receipt.stem.rpartition('-')[2]}")


def _received(name: str, selector: str | None, form: Form, report: Report) -> Located | None:
    known = _read(receipt_of(name, selector, form))
    report = report or on_standard_error(name)
    if known is None or not all(is_intact_download(path, report) for path in known.paths):
        return None
    # A draft model is never accepted as the model itself, even if a receipt names it.
    return known if not known.is_gguf or selection.is_model(known.weights[0]) else None


def _at_own_revision(source: str, form: Form, report: Report, check: Check) -> Located:
    """Downloads missing or damaged files from the revision that the model already uses."""
    from tokenrig.models.hub import RevisionGone

    receipts = receipts_of(source)
    revision = next((Path(known.folder).name for known in receipts.values()), None)
    try:
        return _from_hub(*split_source(source), form, report, check, revision=revision)
    except RevisionGone as error:
        remedy = f"To take the newest instead, delete {' and '.join(map(str, receipts))}."
        raise ModelNotFound(f"{error.message} {remedy}") from None


def _from_hub(
    name: str,
    selector: str | None,
    form: Form,
    report: Report,
    check: Check,
    *,
    newest: bool = False,
    revision: str | None = None,
) -> Located:
    """Downloads a model. If the hub is unreachable, its cache is used, unless `newest` is set."""
    from tokenrig.models.hub import Repository

    repository = Repository(name, report, revision)
    if newest and repository.outage is not None:
        raise repository.outage
    try:
        located = _choose(name, repository.listing, selector, form, repository.fetch, check)
    except InvalidInput as error:
        # During an outage, report the outage: a file that the cache lacks may still be in the
        # repository.
        raise repository.outage or error from None
    if repository.outage is None:
        _write(receipt_of(name, selector, form), located)
    return located


def _choose(
    name: str,
    listing: Collection[str],
    selector: str | None,
    form: Form,
    fetch: Callable[[Sequence[str]], Path],
    check: Check,
) -> Located:
    descriptions = tuple(file for file in selection.DESCRIPTIONS if file in listing)
    if form == "openvino" and selector is None and selection.is_export(listing):
        _check_tokenizer(name, listing)
        graph = (selection.GRAPH, selection.GRAPH_WEIGHTS)
        return Located(str(fetch((*descriptions, *graph))), graph, descriptions)
    if selector is not None or not selection.is_safetensors(listing):
        parts = selection.choose_gguf(name, listing, selector)
        if form != "gguf":
            raise CannotRun(f"{name} is GGUF. Name a safetensors model, {_OR_GGUF}")
        return Located(str(fetch(parts)), tuple(parts))

    if form in ("gguf", "openvino"):
        folder = fetch(descriptions)
        # Refusals come before gigabytes are downloaded.
        (_check_convertible if form == "gguf" else _check_buildable)(name, folder, listing)
    else:
        descriptions = selection.companions(listing, with_code=form != "safetensors")
        folder = fetch(descriptions)
    shards = _shards(folder, listing)
    if missing := [shard for shard in shards if shard not in listing]:
        raise InvalidInput(f"{name} lacks {missing[0]}, which its index names. Fetch it again.")
    if check is not None and not all((folder / shard).exists() for shard in shards):
        check(folder)
    return Located(str(fetch(shards)), shards, descriptions)


def _check_convertible(name: str, folder: Path, listing: Collection[str]) -> None:
    from tokenrig.models.convert.architecture import read_architecture

    if selection.MODULES in listing:
        raise CannotRun(
            f"{name} is a sentence-transformers model, which can't be converted. "
            "Use a GGUF version of it, or the transformers engine."
        )
    check_config(name, folder, listing)
    read_architecture(folder)
    _check_tokenizer(name, listing)


def _check_buildable(name: str, folder: Path, listing: Collection[str]) -> None:
    from tokenrig.models.convert.architecture import INSTEAD, OPENVINO_TYPES, read_architecture

    if selection.MODULES in listing:
        raise CannotRun(
            f"{name} is a sentence-transformers model, and the openvino engine gives no "
            "embeddings. Use the transformers engine."
        )
    check_config(name, folder, listing)
    try:
        read_architecture(folder, OPENVINO_TYPES)
    except CannotRun as error:
        raise CannotRun(error.message.replace(INSTEAD, selection.EXPORTING.format(name))) from None
    _check_tokenizer(name, listing)


def _check_tokenizer(name: str, listing: Collection[str]) -> None:
    if "tokenizer.json" not in listing:
        raise CannotRun(
            f"{name} has no tokenizer.json. Use a GGUF version of the model, or save its "
            "tokenizer again with transformers, which writes one."
        )


def _shards(folder: Path, listing: Collection[str]) -> tuple[str, ...]:
    if selection.SINGLE_WEIGHTS in listing:
        return (selection.SINGLE_WEIGHTS,)
    index = folder / selection.WEIGHTS_INDEX
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise InvalidInput(f"{index} has no weight_map. Fetch the model again.")
    return tuple(sorted({PurePosixPath(str(file)).as_posix() for file in files.values()}))
