"""Makes a model's files ready for its engine. It runs in a process of its own."""

import contextlib
import functools
import signal
import sys

from tokenrig.backends.native.prepare import prepare_native
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, InvalidInput, TokenrigError
from tokenrig.engines import prepare_worker_readiness
from tokenrig.engines.prepare import Order, Prepared, Purpose
from tokenrig.models import usage
from tokenrig.models.files import ModelFiles
from tokenrig.models.leftovers import sweep
from tokenrig.models.locate import Check, Form, locate, updating
from tokenrig.models.openvino.prepare import prepare_graph
from tokenrig.models.prepare import prepare
from tokenrig.models.progress import Progress, Report
from tokenrig.process.channel import Channel, FrameReader


def prepare_for(settings: ModelSettings, report: Report = None) -> ModelFiles:
    form = _form_for(settings)
    if settings.engine == "native":
        return prepare_native(settings, report)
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
                prepare_worker_readiness.check_files(settings, files)
        usage.record(settings, files)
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
    if settings.engine in ("transformers", "vllm"):
        return "safetensors and code" if settings.trust_remote_code else "safetensors"
    return "openvino" if settings.engine == "openvino" else "gguf"


def _check_for(settings: ModelSettings) -> Check:
    """A model that is to be converted is checked by its converter."""
    if _form_for(settings) in ("gguf", "openvino"):
        return None
    return functools.partial(prepare_worker_readiness.check_description, settings)
