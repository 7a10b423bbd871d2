"""One request to a remote, over all of its attempts."""

import asyncio
import logging
import os
import random
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

import aiohttp
from aiohttp.http import HttpProcessingError

from tokenrig.core.errors import TokenrigError, Unavailable, error_with_status
from tokenrig.core.request_memory import CURRENT
from tokenrig.engines.remote.connection import CONNECT_TIMEOUT, ConnectionPool, Upstream
from tokenrig.protocol.retry_after import parse_retry_after
from tokenrig.protocol.upstream.failures import (
    LONGEST_WAIT,
    backoff,
    bad_reply,
    is_retryable,
    passed_headers,
    read_error,
)
from tokenrig.protocol.upstream.reader import MAX_BODY_BYTES, too_large

FAULTS = (aiohttp.ClientError, HttpProcessingError, OSError)
UNREACHABLE = "upstream_unreachable"

log = logging.getLogger("tokenrig")

T = TypeVar("T")

_MAX_ERROR_BYTES = 2**16
# How long the end of a body may lag behind its [DONE], for the connection to be used again.
_LINGER = 1.0


def _connection_error(pool: ConnectionPool, fault: Exception) -> TokenrigError:
    """Explains a failure to connect or read. aiohttp's texts repeat URLs, which may hold keys."""
    name, remedy = pool.upstream.name, pool.upstream.unreachable_remedy
    if pool.proxy:
        remedy += " The environment names a proxy for it: NO_PROXY lists the hosts that need none."
    if isinstance(fault, aiohttp.ClientConnectorCertificateError):
        cause = getattr(fault.certificate_error, "verify_message", "it is not valid")
        return bad_reply(
            f"The certificate of {name} is not trusted: {cause}. If a private authority signed "
            "it, name that authority's file in ca_bundle.",
            "untrusted_certificate",
        )
    if isinstance(fault, aiohttp.ClientHttpProxyError):
        cause = f"the proxy answered with status {fault.status}"
    elif isinstance(fault, aiohttp.ConnectionTimeoutError):
        cause = f"no answer in {CONNECT_TIMEOUT} s"
    elif isinstance(fault, aiohttp.ClientConnectorError):
        cause = _cause(fault.os_error)
    elif isinstance(fault, aiohttp.ClientResponseError):
        return bad_reply(f"The answer of {name} is not HTTP. {remedy}")
    else:
        return bad_reply(
            f"The connection to {name} broke before the reply ended.", "incomplete_reply"
        )
    return Unavailable(f"Could not connect to {name}: {cause}. {remedy}", code=UNREACHABLE)


def _timeout_error(upstream: Upstream, *, silent: bool) -> TokenrigError:
    if silent:
        what = f"Nothing came from {upstream.name} for {upstream.idle_timeout:g} s"
    else:
        what = f"The reply of {upstream.name} took over {upstream.timeout:g} s"
    message = f"{what}. If that is to be expected, raise {'idle_' if silent else ''}timeout."
    return error_with_status(504, message, code="upstream_timeout")


def _redirect_error(pool: ConnectionPool, status: int) -> TokenrigError:
    return bad_reply(
        f"The answer of {pool.upstream.name} has status {status}. No redirect is followed, since "
        "the key would go with it. Give the final address.",
        "upstream_redirect",
    )


def _cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the host's name was not found"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed, as it does if the server speaks plain http://"
    return os.strerror(error.errno).lower() if error.errno else "no address of the host answered"


class RemoteRequest:
    """The caller must close it. One timer serves both timeouts, and no read resets it."""

    def __init__(
        self,
        pool: ConnectionPool,
        method: str,
        url: str,
        body: bytes | None,
        trace: Mapping[str, str],
        *,
        streamed: bool = False,
        respell: Callable[[TokenrigError], Awaitable[bytes | TokenrigError]] | None = None,
    ) -> None:
        """`respell` takes a refusal, and returns another body to send or the final error."""
        self._pool, self._upstream = pool, pool.upstream
        self._method, self._url, self._body, self._trace = method, url, body, trace
        self._respell = respell
        self._retries = 0
        self._memory = CURRENT.get()
        # The bytes that have been read and have not yet become events.
        self._held = 0
        # The headers of the last response that are passed on to our client.
        self.headers: dict[str, str] = {}
        self._response: aiohttp.ClientResponse | None = None
        self._scope: asyncio.Timeout | None = None
        self._aborted: TokenrigError | None = None
        self._loop = asyncio.get_running_loop()
        self._deadline = time.monotonic() + self._upstream.timeout
        self._max_silence = self._upstream.idle_timeout if streamed else self._upstream.timeout
        # None while we are not waiting for the remote, as when our own client is slow.
        self._silent_since: float | None = None
        self._timer = self._loop.call_later(
            min(self._max_silence, self._upstream.timeout), self._check_timeouts
        )
        pool.aborts.add(self._abort)

    async def open(self) -> str:
        """Returns the reply's content type, once an attempt has a status of success."""
        while True:
            should_retry = None
            try:
                response = await self._attempt()
                self.headers = passed_headers(response.headers, self._pool.secrets)
                if 200 <= response.status < 300:
                    return response.headers.get("content-type", "").lower()
                should_retry = response.headers.get("x-should-retry")
                error = await self._refusal(response)
            except TokenrigError as fault:
                error = fault
            await self.wait_to_retry(error, should_retry)

    async def read(self) -> bytes:
        """The next bytes of the body, or b"" at its end.

        They count against the request's memory until `release`, which bounds endless replies.
        """
        data = await self._read()
        try:
            self._memory.take(len(data), "Ask for less at a time")
        except TokenrigError as error:
            # It is our own refusal, so nothing is tried again or learnt from it.
            self._abort(error)
            raise
        self._held += len(data)
        return data

    def release(self) -> None:
        self._memory.give_back(self._held)
        self._held = 0

    async def _read(self) -> bytes:
        if self._aborted:
            raise self._aborted
        assert self._response is not None
        content, self._silent_since = self._response.content, time.monotonic()
        try:
            return await content.readany()
        except FAULTS as fault:
            # aiohttp raises before it returns the bytes that preceded the fault, and has no public
            # way to get them.
            if not self._aborted and (data := content._read_nowait(-1)):
                return data
            raise self._aborted or _connection_error(self._pool, fault) from None
        finally:
            self._silent_since = None

    async def whole(self) -> bytes:
        """Sends the request, and gives all of its reply."""
        while True:
            await self.open()
            try:
                body = await self._read_up_to(MAX_BODY_BYTES)
            except TokenrigError as error:
                await self.wait_to_retry(error)
                continue
            if len(body) > MAX_BODY_BYTES:
                raise too_large()
            return body

    async def wait_to_retry(self, error: TokenrigError, should_retry: str | None = None) -> None:
        """Raises the error if there is to be no other attempt."""
        self._drop()
        if self._respell and not self._aborted and should_retry != "true":
            if isinstance(outcome := await self._respell(error), bytes):
                self._body = outcome
                return
            error = outcome
        wait = backoff(self._retries, error.retry_after, random.random())
        if (
            self._aborted
            or self._retries >= self._upstream.retries
            or not is_retryable(error, should_retry)
            or (error.retry_after or 0) > LONGEST_WAIT
            or time.monotonic() + wait >= self._deadline
        ):
            error.headers = self.headers
            raise error
        self._retries += 1
        log.info("Trying %s again in %.2f s: status %d.", self._upstream.name, wait, error.status)
        await self._unless_aborted(asyncio.sleep(wait))

    def close(self, *, complete: bool = False) -> None:
        """Unless the reply is `complete`, the remote sees its connection close, and can stop."""
        self._timer.cancel()
        self._pool.aborts.discard(self._abort)
        if complete and (response := self._response) and not response.content.is_eof():
            response.content.on_eof(self._loop.call_later(_LINGER, response.close).cancel)
            self._response = None
        # Another task may be reading, and must not take this for a fault to retry.
        self._abort(Unavailable("The request was cancelled."))

    async def _attempt(self) -> aiohttp.ClientResponse:
        self._drop()
        self.headers = {}
        if self._aborted:
            raise self._aborted
        self._silent_since = time.monotonic()
        try:
            sending = self._pool.send(self._method, self._url, self._body, self._trace)
            self._response = await self._unless_aborted(sending)
        except FAULTS as fault:
            raise self._aborted or _connection_error(self._pool, fault) from None
        finally:
            self._silent_since = None
        if self._aborted:
            # It came just as the reply did.
            self._drop()
            raise self._aborted
        return self._response

    async def _refusal(self, response: aiohttp.ClientResponse) -> TokenrigError:
        if not 400 <= response.status < 600:
            return _redirect_error(self._pool, response.status)
        try:
            body = await self._read_up_to(_MAX_ERROR_BYTES)
        except TokenrigError:
            # The status says more than the fault does.
            body = b""
        remedy = self._upstream.key_remedy if response.status == 401 else ""
        error = read_error(response.status, body, self._pool.secrets, remedy)
        error.retry_after = parse_retry_after(response.headers.get, time.time())
        return error

    async def _read_up_to(self, limit: int) -> bytes:
        """A longer body gives somewhat more than `limit`."""
        body = bytearray()
        while len(body) <= limit and (data := await self.read()):
            body += data
        return bytes(body)

    async def _unless_aborted(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(None) as self._scope:
                return await work
        except TimeoutError:
            if self._aborted:
                raise self._aborted from None
            raise
        finally:
            self._scope = None

    def _check_timeouts(self) -> None:
        now = time.monotonic()
        silence_ends = (self._silent_since or now) + self._max_silence
        if now >= self._deadline:
            self._abort(_timeout_error(self._upstream, silent=False))
        elif now >= silence_ends:
            self._abort(_timeout_error(self._upstream, silent=True))
        else:
            wait = max(min(self._deadline, silence_ends) - now, 0.001)
            self._timer = self._loop.call_later(wait, self._check_timeouts)

    def _abort(self, error: TokenrigError) -> None:
        if self._aborted is None:
            self._aborted = error
            if self._scope is not None:
                self._scope.reschedule(0)
            self._drop()

    def _drop(self) -> None:
        """A connection whose reply was read to its end is already back in the pool."""
        self.release()
        if self._response is not None:
            self._response.close()
