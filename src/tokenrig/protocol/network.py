"""How an outgoing connection reaches its server: by which proxy, and trusting which certificate
authorities. The gateway, the load tester and the console's webhooks all follow these rules.
"""

import base64
import ipaddress
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import msgspec

from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.urls import ApiAddress, parse_address


class Proxy(msgspec.Struct, frozen=True):
    address: ApiAddress
    # The value for the Proxy-Authorization header.
    authorization: str | None

    @property
    def url(self) -> str:
        """Without the login."""
        return f"{self.address.scheme}://{self.address.authority}"


def find_proxy(address: ApiAddress, environment: Mapping[str, str]) -> Proxy | None:
    """Reads HTTPS_PROXY, HTTP_PROXY, ALL_PROXY and NO_PROXY. A lower-case name comes first."""
    name, typed = _proxy_variable(address, environment, "all_proxy")
    if not typed:
        return None
    try:
        parts = urlsplit(typed)
        proxy = parse_address(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
    except (ValueError, InvalidInput):
        # The message leaves the URL out, since it may hold a password.
        raise InvalidInput(
            f"{name} is not an http:// or https:// proxy's URL. Mend it, or add {address.host} "
            "to NO_PROXY."
        ) from None
    if parts.username is None:
        return Proxy(proxy, None)
    login = os.fsencode(f"{unquote(parts.username)}:{unquote(parts.password or '')}")
    return Proxy(proxy, f"Basic {base64.b64encode(login).decode()}")


def proxy_url_for(url: str, environment: Mapping[str, str]) -> str | None:
    """The proxy's URL with its login, for any http(s) URL. ALL_PROXY is not read."""
    parts = urlsplit(url)
    secure = parts.scheme == "https"
    port = parts.port or (443 if secure else 80)
    address = ApiAddress("https" if secure else "http", parts.hostname or "", port, "")
    return _proxy_variable(address, environment)[1] or None


def _proxy_variable(
    address: ApiAddress, environment: Mapping[str, str], *fallbacks: str
) -> tuple[str, str]:
    """The variable that applies and the URL in it, or two empty strings."""

    def first_set(*names: str) -> tuple[str, str]:
        spellings = (spelt for name in names for spelt in (name, name.upper()))
        return next(((n, environment[n]) for n in spellings if environment.get(n)), ("", ""))

    name, typed = first_set(f"{address.scheme}_proxy", *fallbacks)
    if not typed or _is_exempt(address, first_set("no_proxy")[1]):
        return "", ""
    return name, typed.strip() if "://" in typed else f"http://{typed.strip()}"


def _is_exempt(address: ApiAddress, no_proxy: str) -> bool:
    """Reads NO_PROXY as curl does: hosts with their subdomains, host:port, networks, or a star."""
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


def tls_context(ca_file: str | bytes | None = None, ca_text: str | None = None) -> ssl.SSLContext:
    """Trusts the system's authorities, and also those in a PEM file and in a PEM text."""
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    if ca_text:
        context.load_verify_locations(cadata=ca_text)
    return context


def ca_file_problem(path: str | Path) -> str | None:
    """Why the file cannot be read as PEM certificates, in a few words. None if it can."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        return "no certificate"
    except OSError as error:
        return error.strerror or "unreadable"
    except ValueError:
        return "not a path"
    return None
