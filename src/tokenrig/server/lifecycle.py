"""Starts the server and its first models, and ends them in order."""

import asyncio
import contextlib
import gc
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from tokenrig.config.machine import home_folder, raise_open_file_limit
from tokenrig.config.settings import Settings, seconds
from tokenrig.models.leftovers import sweep
from tokenrig.process.memory import Heap
from tokenrig.runtime.model_admin import ModelAdmin
from tokenrig.runtime.models_file import AddedFile
from tokenrig.runtime.runtime import Runtime
from tokenrig.server.keys import ADMIN_VARIABLE
from tokenrig.server.listener import BACKLOG, is_exposed, local_url
from tokenrig.server.open_files import OpenFileWatch

if TYPE_CHECKING:
    from tokenrig.server.app import Adapter

# Longer than clients keep an idle connection, so that they never reuse one as it is closed.
_IDLE_CONNECTION_S = 120
# While a thread reads a large body, the loop waits this long for the GIL after each system call.
_SWITCH_S = 0.0002


@contextlib.asynccontextmanager
async def serving(
    listener: socket.socket,
    settings: Settings,
    preload: Iterable[str],
    keys: Mapping[str, str],
    for_added: Mapping[str, object] | None = None,
    *,
    adapter: "Adapter | None" = None,
) -> AsyncIterator[list[str]]:
    """Enters once the `preload` models are loaded. The server answers requests meanwhile.

    It yields the names of the served models. `keys` are by environment variable. `for_added` holds
    settings for the pulled and imported models. `adapter` adds the routes of other servers' APIs.
    """
    raise_open_file_limit(2**16)
    sys.setswitchinterval(_SWITCH_S)
    runtime = Runtime(settings)
    admin = ModelAdmin(runtime, AddedFile(home_folder()), for_added)
    sweep()
    loading = asyncio.gather(*map(runtime.load, preload))
    try:
        # Lets the workers start, so that they load while the HTTP libraries are imported.
        await asyncio.wait([loading], timeout=0.02)
        async with _http(listener, admin, settings, keys, loading.done, adapter):
            await loading
            # A full collection would walk all that was imported, while every stream waits.
            gc.freeze()
            releasing = asyncio.create_task(Heap().release_when_quiet())
            try:
                yield list(admin.entries)
            finally:
                releasing.cancel()
    finally:
        loading.cancel()
        await admin.close()
        await runtime.close()
        await asyncio.gather(loading, return_exceptions=True)


@contextlib.asynccontextmanager
async def _http(
    listener: socket.socket,
    admin: ModelAdmin,
    settings: Settings,
    keys: Mapping[str, str],
    is_ready: Callable[[], bool],
    adapter: "Adapter | None",
) -> AsyncIterator[None]:
    import uvicorn

    from tokenrig.server.app import create_app
    from tokenrig.server.connection import bounded_protocol
    from tokenrig.server.console_messages import Setup
    from tokenrig.server.console_proxy import ConsoleProxy
    from tokenrig.server.store_watch import StoreWatch

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            """Signals belong to the caller."""
            yield

    setup = Setup(
        url=local_url(listener),
        admin_key=secrets.token_urlsafe(),
        inference_key=secrets.token_urlsafe(),
        settings=settings.console,
        limits=settings.limits,
        login_key=keys.get(ADMIN_VARIABLE),
        ray_address=settings.cluster.ray_address,
    )
    console, store_watch, open_files = (
        ConsoleProxy(setup),
        StoreWatch(home_folder()),
        OpenFileWatch(),
    )
    exposed = is_exposed(listener)
    app = create_app(
        admin, settings, keys, is_ready, console, store_watch, exposed=exposed, adapter=adapter
    )
    config = uvicorn.Config(
        app,
        http=bounded_protocol(settings.limits, listener, open_files),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        # This makes the scope's client the last address of X-Forwarded-For that is not a trusted
        # proxy's. Without a list of ours, uvicorn would trust loopback or FORWARDED_ALLOW_IPS.
        proxy_headers=bool(settings.server.trusted_proxies),
        forwarded_allow_ips=list(map(str, settings.server.proxy_networks())),
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_IDLE_CONNECTION_S,
    )
    server = Server(config)
    running = asyncio.create_task(server.serve([listener]))
    watching = list(
        map(asyncio.create_task, (store_watch.follow(console.start_if_needed), open_files.follow()))
    )
    try:
        yield
    finally:
        for task in watching:
            task.cancel()
        # The console stops first, or its load tests would record the shutdown as failed requests.
        await console.close()
        server.should_exit = True
        await asyncio.wait([running], timeout=seconds(settings.server.drain_timeout))
        # What is still in flight gets an error, which a client can tell from a finished reply.
        await admin.runtime.close()
        await asyncio.wait([running], timeout=1)
        # These clients have stopped sending or reading.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await running
