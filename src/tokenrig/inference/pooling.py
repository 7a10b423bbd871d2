"""Takes embedding requests through the model, many inputs a pass and each request in its turn."""

import traceback
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenrig.backends.encoder import Encoder, Matrix
from tokenrig.backends.engine_info import Activity
from tokenrig.config.settings import ModelSettings
from tokenrig.core.capabilities import check_dimensions
from tokenrig.core.errors import Failure, InvalidInput, TokenrigError, Unavailable
from tokenrig.core.events import Vectors
from tokenrig.core.requests import Embedding, Prompt, RawText, TokenIds
from tokenrig.inference.messages import Answer, Failed, Progress, Report, failed
from tokenrig.models.tokenizer import MOST_CHARACTERS_A_TOKEN, check_ids

# What is tokenized between two passes, of one request. A tokenizer may pad all to the longest.
_PORTION_INPUTS, _PORTION_SIZE = 64, 2**15

# Padding that costs less than another pass would: so many tokens, and a share of the real ones.
_FREE_PADDING, _PADDING_SHARE = 32, 0.2


class EmbeddingInputs:
    def __init__(self, encoder: Encoder, *, truncate: bool) -> None:
        self._encoder = encoder
        self._truncate = truncate
        self._most_characters = encoder.context * MOST_CHARACTERS_A_TOKEN
        empty, word = encoder.read(["", "a"])
        # What the model puts after every text, such as [SEP].
        self._ending = next(
            empty[start:]
            for start in range(len(empty) + 1)
            if word[len(word) - len(empty) + start :] == empty[start:]
        )
        if len(empty) >= encoder.context:
            raise InvalidInput(
                f"The model's own prompt fills its context of {encoder.context} tokens. "
                "Raise --context."
            )

    def portions(self, request: Embedding) -> Iterator[list[Sequence[int]]]:
        """In order, and a few at a time, so that other requests can go on in between."""
        check_dimensions(request.dimensions, self._encoder.width)
        first = longest = 0
        for index, item in enumerate(request.inputs):
            size, count = len(item.text if isinstance(item, RawText) else item.ids), index - first
            longest = max(longest, size)
            if count == _PORTION_INPUTS or (count and (count + 1) * longest > _PORTION_SIZE):
                yield self._read(request.inputs[first:index], first)
                first, longest = index, size
        yield self._read(request.inputs[first:], first)

    def tokenize(self, prompt: Prompt, *, add_start: bool) -> list[int]:
        if isinstance(prompt, TokenIds):
            check_ids(prompt.ids, self._encoder.vocabulary_size, "prompt")
            return list(prompt.ids)
        if not isinstance(prompt, RawText):
            raise InvalidInput(
                "An embedding model reads no conversations. Send the text as prompt.",
                param="messages",
            )
        text = prompt.text
        return self._encoder.read([text])[0] if add_start else self._encoder.read_bare(text)

    def detokenize(self, tokens: Sequence[int]) -> str:
        check_ids(tokens, self._encoder.vocabulary_size, "tokens")
        return self._encoder.write(tokens)

    def _read(self, items: Sequence[RawText | TokenIds], first: int) -> list[Sequence[int]]:
        numbered = list(enumerate(items, first))
        texts = [self._bounded(item.text, i) for i, item in numbered if isinstance(item, RawText)]
        read = iter(self._encoder.read(texts) if texts else ())
        return [
            self._fitted(next(read) if isinstance(item, RawText) else item.ids, i)
            for i, item in numbered
        ]

    def _bounded(self, text: str, index: int) -> str:
        if len(text) > self._most_characters and not self._truncate:
            raise self._too_long(index, f"{len(text)} characters")
        return text[: self._most_characters]

    def _fitted(self, tokens: Sequence[int], index: int) -> Sequence[int]:
        context = self._encoder.context
        if not tokens:
            raise InvalidInput(
                f"Input {index} holds nothing that the model can read. Leave it out.", param="input"
            )
        check_ids(tokens, self._encoder.vocabulary_size, "input", f"Input {index}")
        if len(tokens) > context:
            if not self._truncate:
                raise self._too_long(index, f"{len(tokens)} tokens")
            ending = self._ending if list(tokens[-len(self._ending) :]) == self._ending else []
            tokens = [*tokens[: context - len(ending)], *ending]
        # A tenth of a list's memory, for as long as the request waits.
        return array("i", tokens)

    def _too_long(self, index: int, size: str) -> InvalidInput:
        return InvalidInput(
            f"This model's maximum context length is {self._encoder.context} tokens, and input "
            f"{index} has {size}. Split it, or set truncate = true for the model.",
            param="input",
            code="context_length_exceeded",
        )


def fill_pass(
    requests: Iterable[Iterable[int]], *, slots: int, batch_tokens: int, pads: bool
) -> Iterator[int]:
    """How many of its next inputs each request gives, from their lengths. It may end early.

    The first request's first input always goes, however long.
    """
    count = total = longest = 0
    for lengths in requests:
        before = count
        for length in lengths:
            real = total + length
            cost = max(longest, length) * (count + 1) if pads else real
            wasteful = cost - real > _FREE_PADDING + _PADDING_SHARE * real
            if count and (count == slots or cost > batch_tokens or wasteful):
                break
            count, total, longest = count + 1, real, max(longest, length)
        yield count - before
        if count == slots or total >= batch_tokens:
            return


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


class EmbeddingBatcher:
    def __init__(
        self, encoder: Encoder, settings: ModelSettings, send: Callable[[Report], None]
    ) -> None:
        self.reader = EmbeddingInputs(encoder, truncate=settings.truncate)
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
