"""A managed engine over the stand-in program, and what that program has seen."""

import asyncio
import contextlib
import json
import sys
import time
from pathlib import Path

import psutil

from tests.support.tiny_gguf import write_tiny_gguf
from tokenrig.config.settings import ModelSettings
from tokenrig.core.requests import Generation, RawText, Sampling
from tokenrig.engines.engine import Launch
from tokenrig.engines.managed.engine import start

_SCRIPT = Path(__file__).with_name("stand_in.py")
CONFIG = {"architectures": ["LlamaForCausalLM"], "vocab_size": 256, "hidden_size": 64}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}


class StandIn:
    def __init__(self, folder):
        self.folder = folder
        self.command = (sys.executable, "-S", str(_SCRIPT), str(folder))
        self.gguf = write_tiny_gguf(folder / "model.gguf", "plain")
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(CONFIG))
        (folder / "model/model.safetensors").write_bytes(bytes(1000))
        self.claims, self.losses = [], []

    def settings(self, engine="vllm", **changes):
        source = self.folder / "model" if engine == "vllm" else self.gguf
        usual = {"source": str(source), "engine": engine, "command": self.command}
        return ModelSettings(**usual | changes)

    async def start(self, engine="vllm", **changes):
        async def claim(size, *, on_gpu=False):
            self.claims.append((size, len(self.read("starts"))))

        settings = self.settings(engine, **changes)
        return await start(Launch("m", settings, 3, None, claim, self.losses.append))

    @contextlib.asynccontextmanager
    async def running(self, engine="vllm", **changes):
        async with asyncio.timeout(60):
            started = await self.start(engine, **changes)
            try:
                yield started
            finally:
                await started.close()

    def set(self, *faults, on=True):
        for fault in faults:
            (self.folder / fault).touch() if on else (self.folder / fault).unlink()

    def give(self, name, value):
        (self.folder / name).write_text(json.dumps(value))

    def read(self, name):
        path = self.folder / name
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))

    @property
    def last(self):
        return self.read("starts")[-1]

    @property
    def bodies(self):
        return [request["body"] for request in self.read("requests")]

    def survivors(self):
        pids = (pid for run in self.read("starts") for pid in (run["pid"], *run["children"]))
        return list(filter(_is_alive, pids))


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def asking(*prompts, sampling=None, **options):
    given = tuple(RawText(prompt) if isinstance(prompt, str) else prompt for prompt in prompts)
    return Generation(given or (RawText("hi"),), Sampling(**sampling or {}), **options)


async def rest(stream):
    with contextlib.closing(stream):
        return [event async for events in stream for event in events]


async def answer(engine, *prompts, **options):
    return await rest(await engine.generate(asking(*prompts, **options)))


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)
