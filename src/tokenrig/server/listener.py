"""The listening socket. It is opened first, so that a wrong address costs no model load."""

import contextlib
import errno
import ipaddress
import socket

from tokenrig.config.machine import home_folder
from tokenrig.core.errors import InvalidInput, TokenrigError
from tokenrig.store.store_probe import StoreProbe, StoreStatus

BACKLOG = 4096


class PortInUse(TokenrigError):
    pass


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InvalidInput(f"'{host}' is no address. Give --host 127.0.0.1, or 0.0.0.0.") from None
    # IPv4 first, because more clients try it.
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (has_key or ipaddress.ip_address(address[0]).is_loopback or look_at_store().has_users):
        raise InvalidInput(
            f"Listening on {host} would let other machines in, so it needs a key or a user. "
            "Set TOKENRIG_API_KEY, run 'tokenrig users add NAME', or leave --host out."
        )
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUse(f"Port {port} is in use. Choose another with --port.") from None
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise InvalidInput(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from None


def look_at_store() -> StoreStatus:
    with contextlib.closing(StoreProbe(home_folder())) as probe:
        return probe.look()


def is_exposed(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def local_url(listener: socket.socket) -> str:
    """Where this machine reaches it, also if it listens on every address."""
    return url_of(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
