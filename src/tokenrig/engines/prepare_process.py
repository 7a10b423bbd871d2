"""Makes a model's files ready for its engine. It runs in a process of its own.

The engine's spec names the file format, and any functions of the engine's own that prepare or check
the files. Those are imported only when called, since their libraries are optional and slow to load.
"""

import contextlib
import functools
import pkgutil
import signal
import sys
from pathlib import Path

import msgspec

from tokenrig.config.engine_specs import engine_spec
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, InvalidInput, TokenrigError
from tokenrig.engines.prepare import Order, Prepared, Purpose
from tokenrig.models import conversions_in_use
from tokenrig.models.files import ModelFiles
from tokenrig.models.gguf_file import read_gguf
from tokenrig.models.leftovers import sweep
from tokenrig.models.locate import Check, Form, locate, updating
from tokenrig.models.model_kind import check_config
from tokenrig.models.openvino.prepare import prepare_graph
from tokenrig.models.prepare import prepare
from tokenrig.models.progress import Progress, Report
from tokenrig.process.channel import Channel, FrameReader

# The limit that the safetensors format sets.
_LONGEST_HEADER = 100_000_000


class _Stored(msgspec.Struct):
    """An entry in the header of a safetensors file. That of the metadata has no offsets."""

    data_offsets: tuple[int, int] = (0, 0)


def check_description(settings: ModelSettings, folder: Path) -> None:
    """Checks an unconverted safetensors model. Its weights need not be in `folder` yet."""
    if settings.task is None:
        check_config(settings.source, folder, [file.name for file in folder.iterdir()])
    _run_check(engine_spec(settings.engine).check_config, settings, folder)


def check_files(settings: ModelSettings, files: ModelFiles) -> None:
    """Checks files that are used as they came. Converted ones were checked as they were made."""
    if files.packed is not None or files.graph is not None:
        return
    if files.gguf is None:
        assert files.original is not None
        _check_safetensors(settings, Path(files.original))
    elif files.original is None:
        read_gguf(files.gguf)
        _run_check(engine_spec(settings.engine).check_weights, settings, Path(files.gguf))


def _run_check(function: str | None, settings: ModelSettings, path: Path) -> None:
    if function is not None:
        pkgutil.resolve_name(function)(settings, path)


def _check_safetensors(settings: ModelSettings, folder: Path) -> None:
    check_description(settings, folder)
    for shard in locate(str(folder), "safetensors").weights:
        _check_shard(folder / shard)
    _run_check(engine_spec(settings.engine).check_weights, settings, folder)


def _check_shard(path: Path) -> None:
    """A download or a copy that was cut short is the usual damage, and the header shows it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= min(size, _LONGEST_HEADER) else b""
    with contextlib.suppress(ValueError, RecursionError):
        tensors = msgspec.json.decode(header, type=dict[str, _Stored | None]).values()
        if 8 + length + max(tensor.data_offsets[1] for tensor in tensors if tensor) <= size:
            return
    raise InvalidInput(
        f"{path} is cut short, or is not safetensors. Fetch it again, in a clone with "
        "`git lfs pull`."
    )


def prepare_for(settings: ModelSettings, report: Report = None) -> ModelFiles:
    if (function := engine_spec(settings.engine).prepare) is not None:
        files: ModelFiles = pkgutil.resolve_name(function)(settings, report)
        return files
    form = _form_for(settings)
    if form == "openvino":
        return prepare_graph(settings.source, settings.weights, report)
    if form == "gguf":
        return prepare(settings.source, settings.weights, report)
    located = locate(settings.source, form, report, _check_for(settings))
    return ModelFiles(None, located.folder, weight_bytes=located.weight_bytes)


def attempt(settings: ModelSettings, report: Report, purpose: Purpose = "load") -> Prepared:
    revision: contextlib.AbstractContextManager[bool] = contextlib.nullcontext(False)
    if purpose == "update":
        revision = updating(settings.source, _form_for(settings), report, _check_for(settings))
    try:
        sweep()
        with revision as updated:
            files = prepare_for(settings, report)
            # In a load, the engine is about to find out the same for itself.
            if purpose != "load":
                check_files(settings, files)
        conversions_in_use.record(settings, files)
        return Prepared(files=files, updated=updated)
    except TokenrigError as error:
        return Prepared(failure=Failure.of(error))
    except OSError as error:
        cause = InvalidInput(f"Cannot read {error.filename or settings.source}: {error.strerror}.")
        return Prepared(failure=Failure.of(cause))


def run(channel: Channel) -> None:
    """Entry point."""
    # Unwinding removes half-written files, and gives a terminal its cursor back.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    order = next(channel.receive(FrameReader[Order](Order)))

    def report(progress: Progress) -> None:
        channel.send(Prepared(progress=progress))

    channel.send(attempt(order.settings, report if order.reporting else None, order.purpose))


def _form_for(settings: ModelSettings) -> Form:
    file_format = engine_spec(settings.engine).file_format
    if file_format == "safetensors" and settings.trust_remote_code:
        return "safetensors and code"
    return file_format


def _check_for(settings: ModelSettings) -> Check:
    """A model that is to be converted is checked by its converter."""
    if _form_for(settings) in ("gguf", "openvino"):
        return None
    return functools.partial(check_description, settings)
