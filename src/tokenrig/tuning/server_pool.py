"""Starts and stops candidates' servers. The leading ones stay up, idle, until the final."""

import contextlib
import os
import time
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from tokenrig.config.machine import available_memory, cache_folder
from tokenrig.tuning.candidate_server import MODEL, CandidateServer
from tokenrig.tuning.document import Candidate
from tokenrig.tuning.model_under_test import ModelUnderTest, refuse_embedding
from tokenrig.tuning.workload import Workload

_WARMUP_PROMPTS = 32
# An engine sizes its cache by the memory that is free, so idle servers may take only a little.
_IDLE_SHARE = 0.25


class ServerPool:
    def __init__(
        self, model: ModelUnderTest, workload: Workload, scratch: Path, *, on_gpu: bool
    ) -> None:
        self._model, self._workload, self._scratch = model, workload, scratch
        # What is free on a GPU is not known here, and vLLM takes nearly all of it.
        self._keeps = not on_gpu and not workload.has_own_prompts
        self._servers: dict[Candidate, CandidateServer] = {}
        self.start_s: dict[Candidate, float] = {}
        # What each engine and format of weights has added to the cache.
        self.converted: dict[tuple[str, str | None], set[Path]] = {}

    @property
    def warm(self) -> frozenset[Candidate]:
        return frozenset(self._servers)

    async def server(self, candidate: Candidate) -> CandidateServer:
        if candidate in self._servers:
            return self._servers[candidate]
        began, model = time.monotonic(), self._model
        turned_off = candidate.speculation and self._workload.inflates_speculation
        table = model.table(replace(candidate, speculation=False) if turned_off else candidate)
        before = _conversions(model.settings.source)
        server = self._servers[candidate] = CandidateServer(table, model.context, self._scratch)
        try:
            await server.ready()
        finally:
            made = _conversions(model.settings.source) - before
            self.converted.setdefault(candidate.family, set()).update(made)
        if (await server.ask(f"/v1/models/{MODEL}"))["task"] == "embed":
            raise refuse_embedding(model.name)
        # The first passes read the weights in and compile kernels.
        prompts = [f"{n} comes before" for n in range(min(self._workload.users, _WARMUP_PROMPTS))]
        await server.ask("/v1/completions", {"prompt": prompts, "max_tokens": 3})
        self.start_s[candidate] = time.monotonic() - began
        return server

    async def keep_only(self, wanted: Collection[Candidate] = ()) -> None:
        """Stops every server but those in `wanted` that fit in memory, taken in that order."""
        room = _IDLE_SHARE * available_memory() if self._keeps else 0
        kept = []
        for candidate in wanted:
            if (server := self._servers.get(candidate)) is not None:
                room -= server.resident_bytes()
                if room > 0:
                    kept.append(candidate)
        for candidate in self._servers.keys() - kept:
            await self._servers[candidate].close()
            del self._servers[candidate]


def _conversions(source: str) -> set[Path]:
    found: set[Path] = set()
    for note in cache_folder().absolute().glob("converted/*.source"):
        with contextlib.suppress(OSError):
            if os.fsdecode(note.read_bytes()) == source:
                found.update(note.parent.glob(f"{note.stem}.*"))
    return {path for path in found if path.suffix not in (".lock", ".source", ".partial")}
