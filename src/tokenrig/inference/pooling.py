"""Takes embedding requests through the model, many inputs a pass and each request in its turn."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenrig.backends.encoder import Encoder, Matrix
from tokenrig.backends.engine_info import Activity
from tokenrig.config.settings import ModelSettings
from tokenrig.core.errors import Failure, TokenrigError, Unavailable
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding
from tokenrig.inference.messages import Answer, Failed, Progress, Report, failed
from tokenrig.inference.pooling_inputs import Reader
from tokenrig.inference.pooling_policy import fill_pass


@dataclass(eq=False)
class _Job:
    id: int
    count: int
    dimensions: int | None
    unread: Iterator[list[Sequence[int]]]
    inputs: list[Sequence[int]] = field(default_factory=list)
    # The indexes still to embed, once all are read. The next, and longest, is at the end.
    left: list[int] = field(default_factory=list)
    rows: dict[int, bytes] = field(default_factory=dict)
    begun: bool = False

    def lengths(self) -> Iterator[int]:
        return (len(self.inputs[index]) for index in reversed(self.left))


class Batcher:
    def __init__(
        self, encoder: Encoder, settings: ModelSettings, send: Callable[[Report], None]
    ) -> None:
        self.reader = Reader(encoder, truncate=settings.truncate)
        self._encoder = encoder
        self._settings = settings
        self._send = send
        # Whoever has waited longest for a pass comes first.
        self._jobs: dict[int, _Job] = {}
        self._ends: list[Answer | Failed] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, id: int, request: Embedding) -> None:
        unread = self.reader.portions(request)
        self._jobs[id] = _Job(id, len(request.inputs), request.dimensions, unread)

    def cancel(self, id: int) -> None:
        self._jobs.pop(id, None)
        self._report()

    def step(self) -> None:
        """Raises only if the model can't go on."""
        for job in [job for job in self._jobs.values() if len(job.inputs) < job.count]:
            self._read(job)
        batch = self._take()
        self._report()
        if batch:
            self._run(batch)
        if self._ends:
            self._report()

    def _read(self, job: _Job) -> None:
        try:
            job.inputs += next(job.unread)
        except Exception as error:
            self._end(failed(job.id, error))
        if len(job.inputs) == job.count:
            job.left = sorted(range(job.count), key=lambda index: len(job.inputs[index]))

    def _take(self) -> list[tuple[_Job, int]]:
        ready = [job for job in self._jobs.values() if job.left]
        counts = fill_pass(
            (job.lengths() for job in ready),
            slots=self._settings.slots,
            batch_tokens=self._settings.batch_tokens,
            pads=self._encoder.pads,
        )
        batch = []
        for job, count in zip(ready, list(counts), strict=False):
            if count:
                job.begun = True
                batch += [(job, job.left.pop()) for _ in range(count)]
                self._jobs[job.id] = self._jobs.pop(job.id)
        return batch

    def _run(self, batch: list[tuple[_Job, int]]) -> None:
        try:
            matrix = self._encoder.embed([job.inputs[index] for job, index in batch])
        except Exception as error:  # The libraries raise nothing narrower.
            traceback.print_exc()
            cause = error.message if isinstance(error, TokenrigError) else repr(error)
            self._check_model(cause)
        else:
            if np.isfinite(matrix).all():
                self._deliver(batch, matrix)
                return
            cause = "Its vector is not finite. Use weights of a higher precision, or another file."
        if len(batch) == 1:
            job, index = batch[0]
            self._end(Failed(job.id, Failure(500, f"The model failed on input {index}. {cause}")))
            return
        # One input's NaN can spread to the others of its pass, which are not to suffer for it.
        for job, index in batch:
            if job.id in self._jobs:
                self._report()
                self._run([(job, index)])

    def _check_model(self, cause: str) -> None:
        """After some failures, a GPU's above all, nothing works until the process is replaced."""
        try:
            self._encoder.embed([[0]])
        except Exception:
            raise Unavailable(cause) from None

    def _deliver(self, batch: list[tuple[_Job, int]], matrix: Matrix) -> None:
        for (job, index), whole in zip(batch, matrix, strict=True):
            row = whole[: job.dimensions].astype(np.float64)
            if self._encoder.normalized:
                row /= np.linalg.norm(row) or 1
            job.rows[index] = row.astype("<f4").tobytes()
            if len(job.rows) == job.count:
                rows = [job.rows[place] for place in range(job.count)]
                self._end(Answer(job.id, vectors=Vectors(rows, sum(map(len, job.inputs)))))

    def _end(self, report: Answer | Failed) -> None:
        del self._jobs[report.id]
        self._ends.append(report)

    def _report(self) -> None:
        """Whoever gets an answer finds it already counted."""
        running = sum(job.begun for job in self._jobs.values())
        self._send(Progress([], Activity(running, len(self._jobs) - running)))
        for report in self._ends:
            self._send(report)
        self._ends.clear()
