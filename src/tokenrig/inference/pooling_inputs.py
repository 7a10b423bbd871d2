"""A request's inputs as tokens that the model can take."""

from array import array
from collections.abc import Iterator, Sequence

from tokenrig.backends.encoder import Encoder
from tokenrig.core.capabilities import check_dimensions
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Embedding, Prompt, RawText, TokenIds
from tokenrig.models.tokenizer import MOST_CHARACTERS_A_TOKEN, check_ids

# What is tokenized between two passes, of one request. A tokenizer may pad all to the longest.
_PORTION_INPUTS, _PORTION_SIZE = 64, 2**15


class Reader:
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
