"""The server's side: a local engine with another worker."""

from tokenrig.core.capabilities import check_capabilities
from tokenrig.core.errors import CannotRun, InvalidInput
from tokenrig.core.requests import Generation
from tokenrig.engines.engine import EventStream, Launch, load_or_close
from tokenrig.engines.local.engine import LocalEngine
from tokenrig.engines.registry import ENGINES


async def start(launch: Launch) -> "OpenVinoEngine":
    if launch.settings.task == "embed":
        raise CannotRun("The openvino engine gives no embeddings. Use llamacpp or transformers.")
    try:
        _check(Generation((), launch.settings.defaults))
    except InvalidInput as error:
        raise InvalidInput(f"In the defaults of {launch.name}: {error.message}") from None
    engine = OpenVinoEngine(launch, "tokenrig.engines.openvino.worker:run")
    await load_or_close(engine.load(), engine)
    return engine


class OpenVinoEngine(LocalEngine):
    def use_threads(self, count: int) -> None:
        """The pipeline's threads are fixed when it is compiled."""

    async def generate(self, request: Generation) -> EventStream:
        # Under `auto`, it was checked before the engine was known.
        _check(request)
        return await super().generate(request)


def _check(request: Generation) -> None:
    check_capabilities(request, "openvino", ENGINES["openvino"].capabilities)
