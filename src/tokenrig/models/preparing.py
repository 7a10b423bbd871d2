"""Runs `prepare` in a process of its own, which can be interrupted and keeps no memory."""

import os

import msgspec

from tokenrig.cluster.channel import FrameReader
from tokenrig.cluster.child import Child
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, Unavailable
from tokenrig.models.files import ModelFiles


class Prepared(msgspec.Struct):
    files: ModelFiles | None = None
    failure: Failure | None = None


async def prepare_in_child(settings: ModelSettings) -> ModelFiles:
    results: list[Prepared] = []
    reader = FrameReader[Prepared](Prepared)
    child = Child("tokenrig.models.prepare:run", reader, results.append, os.environ)
    try:
        await child.connect()
        child.send(settings)
        how = await child.ended()
    finally:
        await child.close(grace_s=2)
    for result in results:
        if result.failure is not None:
            raise result.failure.to_error()
        if result.files is not None:
            return result.files
    raise Unavailable(f"The process that fetches and converts {settings.source} {how}.")
