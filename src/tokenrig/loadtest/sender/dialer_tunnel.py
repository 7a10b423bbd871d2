"""Reaches an HTTPS endpoint through a proxy."""

import asyncio
import re
import ssl

from tokenrig.protocol.proxies import Proxy
from tokenrig.protocol.urls import ApiAddress

_LONGEST_ANSWER = 2**16
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")


class TunnelRefused(Exception):
    """Its message goes on from "The proxy"."""


class _Handshake(asyncio.Protocol):
    def __init__(self) -> None:
        self.answer = b""
        self.ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.answer += data
        if b"\r\n\r\n" in self.answer or len(self.answer) > _LONGEST_ANSWER:
            self.ended.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


async def open_tunnel(
    proxy: Proxy, target: ApiAddress, tls: ssl.SSLContext, protocol: asyncio.Protocol
) -> None:
    loop, hop = asyncio.get_running_loop(), proxy.address
    transport, handshake = await loop.create_connection(
        _Handshake, hop.host, hop.port, ssl=tls if hop.scheme == "https" else None
    )
    try:
        where = f"[{target.host}]" if ":" in target.host else target.host
        head = f"CONNECT {where}:{target.port} HTTP/1.1\r\nHost: {where}:{target.port}\r\n"
        login = f"Proxy-Authorization: {proxy.authorization}\r\n" if proxy.authorization else ""
        transport.write(f"{head}{login}\r\n".encode())
        await handshake.ended.wait()
        status = _STATUS.match(handshake.answer)
        if status is None:
            raise TunnelRefused("gave no HTTP answer")
        if not status[1].startswith(b"2"):
            raise TunnelRefused(f"answered {int(status[1])} when asked for {target.authority}")
        secured = await loop.start_tls(transport, protocol, tls, server_hostname=target.host)
    except BaseException:
        transport.abort()
        raise
    if secured is not None:
        protocol.connection_made(secured)
