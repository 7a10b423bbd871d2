"""A worker's start on a Ray node: it gets the model's files there, and then becomes the worker.

Until then it has the node's environment, with its caches and its token for the hub.
"""

import os
import sys

from tokenrig.core.errors import CannotRun, Failure, InvalidInput
from tokenrig.engines.local.environment import worker_environment
from tokenrig.engines.prepare_process import attempt
from tokenrig.engines.registry import candidates
from tokenrig.inference.messages import LOADING, Failed, Fetch, Fetched, Note
from tokenrig.models.progress import by_quarters
from tokenrig.process.channel import Channel


def run(channel: Channel) -> None:
    """Entry point."""
    order = channel.receive_one(Fetch)
    settings = order.settings
    try:
        candidates(settings.source, settings)
    except InvalidInput as error:
        # Under `auto`, the next engine may be installed.
        channel.send(Failed(LOADING, Failure.of(CannotRun(error.message))))
        return
    report = by_quarters(lambda line: channel.send(Note(line)), settings.source)
    prepared = attempt(settings, report)
    if prepared.files is None:
        assert prepared.failure is not None
        channel.send(Failed(LOADING, prepared.failure))
        return
    channel.send(Fetched(LOADING, prepared.files))

    environment = worker_environment(os.environ, every_core=False)
    if not settings.gpus:
        # Ray may have given the node's GPUs to others.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    *start, _, descriptor = sys.orig_argv
    channel.connection.set_inheritable(True)
    os.execve(sys.executable, [*start, order.worker, descriptor], environment)
