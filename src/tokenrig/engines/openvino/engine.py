"""The server's side of the openvino engine: a local engine whose thread count is fixed."""

from tokenrig.core.errors import CannotRun
from tokenrig.engines.engine import Launch, load_or_close
from tokenrig.engines.local.engine import LocalEngine


async def start(launch: Launch) -> "OpenVinoEngine":
    if launch.settings.task == "embed":
        raise CannotRun("The openvino engine gives no embeddings. Use llamacpp or transformers.")
    engine = OpenVinoEngine(launch)
    await load_or_close(engine.load(), engine)
    return engine


class OpenVinoEngine(LocalEngine):
    def use_threads(self, count: int) -> None:
        """Does nothing, because the pipeline's threads are fixed when it is compiled."""
