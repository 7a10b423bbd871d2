"""`Session`'s calls in three forms: blocking methods, coroutines, and plain functions."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack, get_args

from tokenrig.client.in_process import Config, InProcess, plain_settings, read_config
from tokenrig.client.loop import Call, on_loop_thread, process_lock
from tokenrig.client.requests import ConnectionOptions
from tokenrig.client.session import Session
from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import suggest

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def _shown_as(call: Callable[..., Any], *, skip: int = 0) -> Callable[[F], F]:
    """Gives a wrapper the name, docstring and signature of `call`, for `help` and notebooks."""

    def decorate(wrapper: F) -> F:
        functools.update_wrapper(wrapper, call, assigned=("__name__", "__doc__"))
        signature = inspect.signature(call)
        result = next(iter(get_args(signature.return_annotation)), signature.empty)
        shown = signature.replace(parameters=list(signature.parameters.values())[skip:])
        vars(wrapper)["__signature__"] = shown.replace(return_annotation=result)
        # Pickle finds a function by this name, to send it to another process.
        wrapper.__qualname__ = call.__name__
        return wrapper

    return decorate


def _direct(call: Callable[Concatenate[Session, P], T]) -> Callable[Concatenate["_Base", P], T]:
    @_shown_as(call)
    def method(self: "_Base", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return call(self._session, *args, **kwargs)

    return method


def _blocking(
    call: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate["_Base", P], T]:
    @_shown_as(call)
    def method(self: "_Base", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return call(self._session, *args, **kwargs).wait()

    return method


def _awaitable(
    call: Callable[Concatenate[Session, P], Call[T]],
) -> Callable[Concatenate["_Base", P], Coroutine[Any, Any, T]]:
    @_shown_as(call)
    async def method(self: "_Base", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await call(self._session, *args, **kwargs).finish()

    return method


class _Base:
    def __init__(
        self,
        config: Config | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        **connection: Unpack[ConnectionOptions],
    ) -> None:
        """With `url` it asks that server. Otherwise it runs models itself, with the settings in
        `config`: the path of a `tokenrig.toml`, or a dict of the same tables."""
        known = ("config", "url", "api_key", *ConnectionOptions.__annotations__)
        for name in connection.keys() - known:
            raise InvalidInput(f"There is no option {name!r}. {suggest(name, known)}", param=name)
        given = plain_settings(connection)
        if url is None:
            for name in [*given] if api_key is None else ["api_key"]:
                raise InvalidInput(f"{name} is for a server. Add url, or leave it out.", param=name)
            if isinstance(config, str) and "://" in config:
                raise InvalidInput("config is a file. Give a server as url=...", param="config")
            self._session = Session(InProcess(read_config(config)))
            return
        if config is not None:
            raise InvalidInput("With url, the server's own configuration counts. Drop config.")
        # aiohttp takes a fifth of a second to import.
        from tokenrig.client.over_http import OverHttp, upstream_at

        self._session = Session(OverHttp(upstream_at(url, api_key, given)))

    stream = _direct(Session.stream)


class Client(_Base):
    """Models run by this process, or by the server at `url`. Any thread may use it."""

    chat = _blocking(Session.chat)
    chat_batch = _blocking(Session.chat_batch)
    embed = _blocking(Session.embed)
    load = _blocking(Session.load)
    unload = _blocking(Session.unload)
    models = _blocking(Session.models)

    def close(self) -> None:
        """Cancels the calls in progress, and ends the models that this client loaded."""
        if (closing := self._session.close()) and not on_loop_thread():
            closing.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base):
    """`Client` for asyncio. It belongs to no event loop, so it can go from one to the next."""

    chat = _awaitable(Session.chat)
    chat_batch = _awaitable(Session.chat_batch)
    embed = _awaitable(Session.embed)
    load = _awaitable(Session.load)
    unload = _awaitable(Session.unload)
    models = _awaitable(Session.models)

    async def close(self) -> None:
        """Cancels the calls in progress, and ends the models that this client loaded."""
        if closing := self._session.close():
            await asyncio.wrap_future(closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@functools.cache
def _shared_client() -> Client:
    return Client()


def _shared(method: Callable[Concatenate[Client, P], T]) -> Callable[P, T]:
    @_shown_as(inspect.unwrap(method), skip=1)
    def function(*args: P.args, **kwargs: P.kwargs) -> T:
        with process_lock():
            client = _shared_client()
        return method(client, *args, **kwargs)

    return function


chat = _shared(Client.chat)
chat_batch = _shared(Client.chat_batch)
embed = _shared(Client.embed)
stream = _shared(Client.stream)
