"""Gets a GGUF model ready for the native engine: checked, its weights packed, the kernels built."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from tokenrig.backends.native.compiler import Choice, choose_kernels
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import CannotRun, Unavailable
from tokenrig.models import cache
from tokenrig.models.conversions import ensure_conversion
from tokenrig.models.files import ModelFiles
from tokenrig.models.locate import locate
from tokenrig.models.prepare import prepare
from tokenrig.models.progress import Progress, Report, on_standard_error

# Raise it when packing.py's layout or the tokenizer's files change.
_LAYOUT = 1
# Packing this much is over in a moment, and not worth reporting.
_QUICK_BYTES = 2**28


def prepare_native(settings: ModelSettings, report: Report = None) -> ModelFiles:
    if settings.task == "embed":
        raise CannotRun("The native engine gives no embeddings. Use llamacpp or transformers.")
    files = prepare(settings.source, settings.weights, report)
    assert files.gguf is not None
    report = report or on_standard_error(settings.source)
    own_vocabulary = files.original is None
    key = (_LAYOUT, own_vocabulary, locate(files.gguf).stamps)
    packed = cache.entry("converted", Path(files.gguf).stem, key, ".packed")
    try:
        write = partial(_pack, files.gguf, own_vocabulary, report)
        ensure_conversion(packed, settings.source, write, report)
        kernels = _kernels(report)
    except Unavailable as error:
        # The cache is full or read-only. An engine that reads the file as it is can still serve.
        raise CannotRun(error.message) from None
    notes = (*files.notes, *kernels.notes, f"using the {kernels.target.name} kernels")
    return msgspec.structs.replace(
        files, packed=str(packed), kernels=str(kernels.path), notes=notes
    )


def _kernels(report: Callable[[Progress], None]) -> Choice:
    return choose_kernels(lambda: report(Progress("compiling")))


def _pack(
    gguf: str, own_vocabulary: bool, report: Callable[[Progress], None], folder: Path
) -> None:
    # These bring numpy, which a model that is ready doesn't need here.
    from tokenrig.backends.native.architectures import graph_of
    from tokenrig.backends.native.packing import WEIGHTS, write_packed
    from tokenrig.models.gguf_file import read_gguf
    from tokenrig.models.gguf_vocabulary import write_tokenizer

    def advance(done: int, total: int) -> None:
        if total > _QUICK_BYTES:
            report(Progress("packing", done, total))

    file = read_gguf(gguf)
    graph_of(file)
    # Without kernels, the packing would be for nothing.
    _kernels(report)
    folder.mkdir()
    if own_vocabulary:
        write_tokenizer(file, folder)
    write_packed(file.tensors, folder / WEIGHTS, advance)
