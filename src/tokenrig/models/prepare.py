"""Makes a model ready to load: downloaded, and converted if it is not GGUF."""

import importlib.util
import signal
import sys
from pathlib import Path

from tokenrig.cluster.channel import Channel, FrameReader
from tokenrig.config.settings import ModelSettings, Weights
from tokenrig.core.errors import Failure, InvalidInput, TokenrigError
from tokenrig.models import cache
from tokenrig.models.convert.architecture import read_architecture
from tokenrig.models.files import ModelFiles
from tokenrig.models.ir.prepare import prepare_graph
from tokenrig.models.leftovers import sweep
from tokenrig.models.locate import locate
from tokenrig.models.made import note_conversion
from tokenrig.models.preparing import Order, Prepared
from tokenrig.models.progress import Progress, Report

DEFAULT_WEIGHTS: Weights = "q8_0"
# Raise it when the converter's output changes, so that older files are not reused.
_CONVERTER = 1


def prepare(source: str, weights: Weights | None = None, report: Report = None) -> ModelFiles:
    """As GGUF."""
    if weights == "f32":
        raise InvalidInput("Conversion writes no f32. Use f16, or the transformers engine.")
    located = locate(source, "gguf", report)
    if located.is_gguf:
        if weights is not None:
            raise InvalidInput(
                f"{source} is GGUF already, so weights = {weights} can't apply. "
                "Leave it out; in a GGUF repository, choose a file as NAME:Q4_K_M.",
                code="already_gguf",
            )
        return ModelFiles(str(located.paths[0]), weight_bytes=located.weight_bytes)

    weights = weights or DEFAULT_WEIGHTS
    folder = Path(located.folder)
    architecture = read_architecture(folder)
    label = f"{Path(source).absolute().name}-{weights}"
    target = cache.entry("converted", label, (_CONVERTER, weights, located.stamps), ".gguf")
    if not target.exists():
        if importlib.util.find_spec("gguf") is None:
            raise InvalidInput(
                f"Converting {source} needs the gguf package. Run: pip install gguf, or name a "
                "GGUF version of the model."
            )
        from tokenrig.models.convert.writer import convert

        with cache.making(target) as scratch:
            # Another process may have made it while we waited for our turn.
            if not target.exists():
                convert(
                    folder,
                    located.weights,
                    architecture,
                    weights,
                    scratch,
                    label=source,
                    report=report,
                )
    note_conversion(target, source)
    note = f"using {weights} weights, converted from safetensors ({target})"
    return ModelFiles(
        str(target), located.folder, (note, *architecture.notes), target.stat().st_size
    )


def prepare_for(settings: ModelSettings, report: Report = None) -> ModelFiles:
    if settings.engine == "openvino":
        return prepare_graph(settings.source, settings.weights, report)
    if settings.engine not in ("transformers", "vllm"):
        return prepare(settings.source, settings.weights, report)
    code = settings.trust_remote_code
    located = locate(settings.source, "safetensors and code" if code else "safetensors", report)
    return ModelFiles(None, located.folder, weight_bytes=located.weight_bytes)


def attempt(settings: ModelSettings, report: Report) -> Prepared:
    try:
        sweep()
        return Prepared(files=prepare_for(settings, report))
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

    channel.send(attempt(order.settings, report if order.reporting else None))
