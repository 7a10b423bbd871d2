"""The library's calls, written once.

Each checks its arguments on the caller's thread, and returns a `Call`. `clients.py` blocks on it
or awaits it, and shows these signatures and docstrings as its own.
"""

import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar, Unpack

from tokenrig.client.backend import Backend, Model, reply_memory, whole_reply
from tokenrig.client.batch import Batch, run_batch
from tokenrig.client.in_process import plain_settings
from tokenrig.client.loop import CLOSED, Call, Scope, process_lock
from tokenrig.client.partial_results import BatchResults, forget_partial_results
from tokenrig.client.reply import Reply
from tokenrig.client.requests import (
    ChatOptions,
    Messages,
    chat_request,
    check_model,
    embedding_requests,
)
from tokenrig.client.stream import Stream
from tokenrig.config.engine_specs import EngineName
from tokenrig.config.settings import Weights
from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput, TokenrigError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")


class Session:
    """It closes itself when it is garbage-collected. A call in progress keeps it alive."""

    def __init__(self, backend: Backend) -> None:
        self._closed = False
        self._open(backend)

    def chat(self, model: str, messages: Messages, **options: Unpack[ChatOptions]) -> Call[Reply]:
        """Replies to a text, or to a list of messages in OpenAI's format."""
        request = chat_request(messages, options, self._backend.limits, streamed=False)
        return self.job(model, lambda backend: whole_reply(backend, model, request))

    def stream(self, model: str, messages: Messages, **options: Unpack[ChatOptions]) -> Stream:
        """The events of a reply as they come. Leaving the loop early cancels the request."""
        check_model(model)
        request = chat_request(messages, options, self._backend.limits, streamed=True)
        return Stream(self._scope_here(), lambda: self._backend.generate(model, request))

    def chat_batch(
        self,
        model: str,
        conversations: Iterable[Messages],
        *,
        resume: str | os.PathLike[str] | None = None,
        concurrency: int | None = None,
        progress: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> Call[list[Reply | TokenrigError]]:
        """A reply or an error for each conversation, in their order.

        With `resume`, each is written to that JSONL file as it comes, and those that the file
        already answers are not sent. A failure that would hit them all is raised. After an
        interruption or any other exception, `tokenrig.partial_results()` gives what was finished.
        """
        forget_partial_results()
        chat_request("", options, self._backend.limits, streamed=False)
        if concurrency is not None and not (type(concurrency) is int and concurrency > 0):
            raise InvalidInput("concurrency must be a whole number above 0.", param="concurrency")
        if not isinstance(resume, str | os.PathLike | None):
            raise InvalidInput("resume must be a path, such as 'replies.jsonl'.", param="resume")
        items = _listed(conversations, "conversations")
        if isinstance(conversations, str) or (items and isinstance(items[0], Mapping)):
            raise InvalidInput(
                "conversations must be a list of texts, or of lists of messages. For one "
                "conversation, call chat().",
                param="conversations",
            )
        path = None if resume is None else typed_path(os.fspath(resume)).absolute()
        batch = Batch(model, items, options, concurrency, path, progress)
        check_model(model)
        results = BatchResults(len(items))
        return Call(
            self._scope_here(), lambda: run_batch(self._backend, batch, results.items), results.keep
        )

    def embed(
        self,
        model: str,
        texts: str | Iterable[str] | Iterable[Sequence[int]],
        *,
        dimensions: int | None = None,
        extra: Mapping[str, object] | None = None,
    ) -> "Call[NDArray[np.float32]]":
        """A row for each text or list of token ids, however many. A single text gives a vector."""
        import numpy as np

        items = [texts] if isinstance(texts, str) else _listed(texts, "texts")
        fields = {"input": items, "dimensions": dimensions, "extra": extra}
        requests = embedding_requests(fields, self._backend.limits) if items else []

        async def embed(backend: Backend) -> "NDArray[np.float32]":
            data, count = bytearray(), 0
            for request in requests:
                try:
                    with reply_memory():
                        rows = (await backend.embed(model, request)).rows
                except InvalidInput as error:
                    if count:
                        error.add_note(f"Inputs are counted from texts[{count}] here.")
                    raise
                data += b"".join(rows)
                count += len(rows)
            vectors = np.frombuffer(data, "<f4").astype(np.float32, copy=False)
            if isinstance(texts, str):
                return vectors
            return vectors.reshape(count, -1 if count else dimensions or 0)

        return self.job(model, embed)

    def load(
        self,
        /,
        model: str,
        *,
        source: str | os.PathLike[str] | None = None,
        engine: EngineName | None = None,
        weights: Weights | None = None,
        threads: int | None = None,
        slots: int | None = None,
        context: int | None = None,
        **settings: object,
    ) -> Call[None]:
        """Loads a model now, instead of on first use.

        The settings are those of a model in `tokenrig.toml`, and go over its configured ones.
        If it is loaded with others, it is loaded again. A server takes none.
        """
        settings |= {"source": source, "engine": engine, "weights": weights}
        settings |= {"threads": threads, "slots": slots, "context": context}
        given = plain_settings(settings)

        async def load(backend: Backend) -> None:
            await backend.load(model, given)

        return self.job(model, load)

    def unload(self, model: str) -> Call[None]:
        """Lets the model's requests finish, and frees its memory. The next one loads it again."""
        return self.job(model, lambda backend: backend.unload(model))

    def models(self) -> Call[list[Model]]:
        """Each has an `id`, `aliases`, `loaded` and `context`."""
        return Call(self._scope_here(), lambda: self._backend.models())

    def job(self, model: str, work: Callable[[Backend], Awaitable[T]]) -> Call[T]:
        check_model(model)
        return Call(self._scope_here(), lambda: work(self._backend))

    def close(self) -> Future[None] | None:
        """Returns what to wait for, or None in the child of a fork that has opened nothing."""
        self._closed = True
        return None if self._scope.inherited else self._scope.close()

    def _scope_here(self) -> Scope:
        if self._closed:
            raise TokenrigError(CLOSED)
        with process_lock():
            if self._scope.inherited:
                self._open(self._backend.afresh())
        return self._scope

    def _open(self, backend: Backend) -> None:
        self._backend = backend
        self._scope = Scope(backend.close)
        weakref.finalize(self, self._scope.close).atexit = False


def _listed(given: Iterable[object], name: str) -> list[object]:
    if isinstance(given, Mapping | bytes) or not isinstance(given, Iterable):
        raise InvalidInput(f"{name} must be a list, not a {type(given).__name__}.", param=name)
    return list(given)
