"""The scheduler for embedding models: batches many inputs in a pass, taking requests in turn."""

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

# Limits on how much of one request is tokenized between two passes. The size counts padding, since
# a tokenizer may pad all texts to the longest.
_PORTION_INPUTS, _PORTION_SIZE = 64, 2**15

# The padding that is cheaper than another pass: this many tokens, plus a share of the real ones.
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
        """Tokenizes the inputs a few at a time, so that other requests can go on in between."""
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
        # An array takes a tenth of a list's memory, and the request may wait for a long time.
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
    """Yields how many inputs of each request go into the pass, and stops when the pass is full.

    `requests` gives the lengths of each request's next inputs. The very first input is always
    taken, however long it is.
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
class _PendingRequest:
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
        self._requests: dict[int, _PendingRequest] = {}
        self._ends: list[Answer | Failed] = []

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, id: int, embedding: Embedding) -> None:
        unread = self.reader.portions(embedding)
        self._requests[id] = _PendingRequest(
            id, len(embedding.inputs), embedding.dimensions, unread
        )

    def cancel(self, id: int) -> None:
        self._requests.pop(id, None)
        self._report()

    def step(self) -> None:
        """Raises only if the model can't go on."""
        for request in [
            request for request in self._requests.values() if len(request.inputs) < request.count
        ]:
            self._read(request)
        batch = self._take()
        self._report()
        if batch:
            self._run(batch)
        if self._ends:
            self._report()

    def _read(self, request: _PendingRequest) -> None:
        try:
            request.inputs += next(request.unread)
        except Exception as error:
            self._end(failed(request.id, error))
        if len(request.inputs) == request.count:
            request.left = sorted(
                range(request.count), key=lambda index: len(request.inputs[index])
            )

    def _take(self) -> list[tuple[_PendingRequest, int]]:
        ready = [request for request in self._requests.values() if request.left]
        counts = fill_pass(
            (request.lengths() for request in ready),
            slots=self._settings.slots,
            batch_tokens=self._settings.batch_tokens,
            pads=self._encoder.pads,
        )
        batch = []
        for request, count in zip(ready, list(counts), strict=False):
            if count:
                request.begun = True
                batch += [(request, request.left.pop()) for _ in range(count)]
                self._requests[request.id] = self._requests.pop(request.id)
        return batch

    def _run(self, batch: list[tuple[_PendingRequest, int]]) -> None:
        try:
            matrix = self._encoder.embed([request.inputs[index] for request, index in batch])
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
            request, index = batch[0]
            self._end(
                Failed(request.id, Failure(500, f"The model failed on input {index}. {cause}"))
            )
            return
        # One input's NaN can spread to the others in its pass, so each is run again alone.
        for request, index in batch:
            if request.id in self._requests:
                self._report()
                self._run([(request, index)])

    def _check_model(self, cause: str) -> None:
        """After some failures, a GPU's above all, nothing works until the process is replaced."""
        try:
            self._encoder.embed([[0]])
        except Exception:
            raise Unavailable(cause) from None

    def _deliver(self, batch: list[tuple[_PendingRequest, int]], matrix: Matrix) -> None:
        for (request, index), whole in zip(batch, matrix, strict=True):
            row = whole[: request.dimensions].astype(np.float64)
            if self._encoder.normalized:
                row /= np.linalg.norm(row) or 1
            request.rows[index] = row.astype("<f4").tobytes()
            if len(request.rows) == request.count:
                rows = [request.rows[place] for place in range(request.count)]
                self._end(Answer(request.id, vectors=Vectors(rows, sum(map(len, request.inputs)))))

    def _end(self, report: Answer | Failed) -> None:
        del self._requests[report.id]
        self._ends.append(report)

    def _report(self) -> None:
        """Sends the activity first, so that metrics are current once a client has its answer."""
        running = sum(request.begun for request in self._requests.values())
        self._send(Progress([], Activity(running, len(self._requests) - running)))
        for report in self._ends:
            self._send(report)
        self._ends.clear()
