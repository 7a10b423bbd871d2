"""Which proxy the environment names for an address."""

import base64
import ipaddress
import os
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.urls import ApiAddress, parse_address


class Proxy(msgspec.Struct, frozen=True):
    address: ApiAddress
    authorization: str | None


def find_proxy(address: ApiAddress, environment: Mapping[str, str]) -> Proxy | None:
    def variable(*names: str) -> tuple[str, str]:
        spellings = (spelt for name in names for spelt in (name, name.upper()))
        return next(((n, environment[n]) for n in spellings if environment.get(n)), ("", ""))

    name, typed = variable(f"{address.scheme}_proxy", "all_proxy")
    if not typed or _is_exempt(address, variable("no_proxy")[1]):
        return None
    try:
        parts = urlsplit(typed.strip() if "://" in typed else f"http://{typed.strip()}")
        proxy = parse_address(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
    except (ValueError, InvalidInput):
        # Not repeated, since it may hold a password.
        raise InvalidInput(
            f"{name} is not an http:// or https:// proxy's URL. Mend it, or add {address.host} "
            "to NO_PROXY."
        ) from None
    if parts.username is None:
        return Proxy(proxy, None)
    login = os.fsencode(f"{unquote(parts.username)}:{unquote(parts.password or '')}")
    return Proxy(proxy, f"Basic {base64.b64encode(login).decode()}")


def _is_exempt(address: ApiAddress, no_proxy: str) -> bool:
    """As curl reads it: hosts with their subdomains, host:port, networks, or a star."""
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.lstrip("*.")
        for host in (address.host, address.authority, f"{address.host}:{address.port}"):
            if entry == "*" or f".{host}".endswith(f".{name}"):
                return True
        try:
            network = ipaddress.ip_network(entry.strip("[]"), strict=False)
            if ipaddress.ip_address(address.host) in network:
                return True
        except ValueError:
            continue
    return False
