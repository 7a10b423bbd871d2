"""A runtime over engines that do only what a test tells them, on a clock that the test moves."""

import asyncio
import contextlib

from tokenrig.backends.engine_info import EngineInfo
from tokenrig.config.settings import ModelSettings, ServerSettings, Settings
from tokenrig.core.errors import Unavailable
from tokenrig.core.events import Finish, Text, Usage, Vectors
from tokenrig.core.limits import Limits
from tokenrig.core.requests import Generation, RawText
from tokenrig.engines.engine import load_or_close
from tokenrig.engines.stream import BufferedStream
from tokenrig.runtime.runtime import Runtime

MIB = 2**20
LOAD_S, CLOSE_S, DRAIN_S = 2, 1, 30
REQUEST = Generation((RawText("a"),))


class StillLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now

    def advance(self, seconds=0.0):
        """Runs all that is due by then, in order."""
        end = self.now + seconds
        while True:
            self.call_soon(self.stop)
            self.run_forever()
            if not self._ready:
                due = min((t.when() for t in self._scheduled if not t.cancelled()), default=end + 1)
                if due > end:
                    break
                self.now = due
        self.now = end


class FakeEngine:
    activity = None

    def __init__(self, rig, launch):
        self.rig, self.launch, self.name = rig, launch, launch.name
        self.info = EngineInfo("fake", "embed" if "embed" in launch.name else "generate")
        self.size, self.threads = 0, launch.threads
        self.streams, self.requests = [], []
        self.serving = False

    async def load(self):
        """Claims as a worker does: for its weights, and then for its cache too."""
        size = int(self.launch.settings.source) * MIB
        for part in (size // 2, size):
            await self.launch.claim(part)
            self.size = part
            await asyncio.sleep(LOAD_S / 2)
        if self.name in self.rig.broken:
            raise self.rig.broken[self.name]
        self.serving = True

    def resident_bytes(self):
        return self.size

    def use_threads(self, count):
        self.threads = count

    async def generate(self, request):
        if not self.serving:
            raise Unavailable("It is lost.")
        self.requests.append(request)
        stream = BufferedStream(lambda: stream in self.streams and self.streams.remove(stream))
        self.streams.append(stream)
        return stream

    async def embed(self, request):
        return Vectors([b"\0\0\x80?"], 1)

    def finish(self):
        self.streams.pop(0).put([Text(0, self.name), Finish(0, "stop"), Usage(1, 1)])

    def fail(self, error):
        while self.streams:
            self.streams.pop().fail(error)

    def crash(self):
        async def crash():
            if self.serving:
                self.serving = False
                self.fail(Unavailable("It crashed."))
                self.launch.on_lost("It crashed.")

        self.rig.do(crash())

    async def close(self):
        self.serving = False
        if self.streams:
            self.rig.cut.append((self.name, self.rig.loop.now))
        self.fail(Unavailable("It was unloaded."))
        await asyncio.sleep(CLOSE_S)
        self.rig.engines.remove(self)


class Rig:
    """A model's `source` is its size in MiB."""

    def __init__(self, models, *, limit=None, idle=None, waiting=1024):
        self.loop = StillLoop()
        self.engines, self.started, self.cut, self.broken, self.surprises = [], [], [], {}, []
        self.loop.set_exception_handler(lambda _, context: self.surprises.append(context))
        server = ServerSettings(
            memory_limit=limit and limit * MIB, idle_unload=idle, drain_timeout=DRAIN_S
        )
        given = {
            name: ModelSettings(str(model)) if isinstance(model, int) else model
            for name, model in models.items()
        }
        self.runtime = Runtime(
            Settings(server, Limits(waiting_requests=waiting), given), self._start
        )

    async def _start(self, launch):
        engine = FakeEngine(self, launch)
        self.engines.append(engine)
        self.started.append(launch.name)
        await load_or_close(engine.load(), engine)
        return engine

    def engine(self, name):
        (engine,) = (engine for engine in self.engines if engine.name == name)
        return engine

    def state(self, name):
        return self.runtime.status(name).state

    def do(self, work, wait=0):
        task = self.loop.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self.loop.advance(wait)
        return task

    def ask(self, name, wait=0, request=REQUEST):
        """A task that gives the name of the model that answered."""

        async def ask():
            with contextlib.closing(await self.runtime.generate(name, request)) as answer:
                texts = [e.text async for events in answer for e in events if isinstance(e, Text)]
            assert texts == [answer.model]
            return answer.model

        return self.do(ask(), wait)

    def use(self, name):
        """One whole request."""
        task = self.ask(name, wait=LOAD_S + CLOSE_S)
        self.engine(name).finish()
        self.loop.advance(1)
        assert task.result() == name

    def close(self):
        closing = self.do(self.runtime.close(), wait=10 * CLOSE_S)
        assert closing.result() is None
        assert (self.engines, self.surprises, asyncio.all_tasks(self.loop)) == ([], [], set())
        self.loop.close()
