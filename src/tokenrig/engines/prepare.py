"""Makes a model's files ready for its engine. It runs in a process of its own."""

import signal
import sys

from tokenrig.backends.native.prepare import prepare_native
from tokenrig.cluster.channel import Channel, FrameReader
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, InvalidInput, TokenrigError
from tokenrig.engines.preparing import Order, Prepared
from tokenrig.models.files import ModelFiles
from tokenrig.models.ir.prepare import prepare_graph
from tokenrig.models.leftovers import sweep
from tokenrig.models.locate import locate
from tokenrig.models.prepare import prepare
from tokenrig.models.progress import Progress, Report


def prepare_for(settings: ModelSettings, report: Report = None) -> ModelFiles:
    if settings.engine == "native":
        return prepare_native(settings, report)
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
