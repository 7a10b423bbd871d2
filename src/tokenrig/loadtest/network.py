"""How to reach the endpoint under test: its address, its proxy and the CAs to trust."""

import contextlib
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

import msgspec

from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.network import Proxy, ca_file_problem, find_proxy, tls_context
from tokenrig.protocol.urls import ApiAddress

# OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR by itself.
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


class Route(msgspec.Struct, frozen=True):
    address: ApiAddress
    proxy: Proxy | None = None
    # CAs to trust besides the system's. The path is bytes because it may not be UTF-8.
    ca_file: bytes | None = None
    # More authorities, as PEM text.
    ca_text: str | None = None

    @property
    def uses_tls(self) -> bool:
        return "https" in (self.address.scheme, self.proxy and self.proxy.address.scheme)

    def tls_context(self) -> ssl.SSLContext | None:
        return tls_context(self.ca_file, self.ca_text) if self.uses_tls else None

    def portable(self) -> "Route":
        """A copy for another machine, which holds the certificates in place of their paths."""
        found: list[bytes] = []
        files = (os.fsdecode(self.ca_file or b""), os.environ.get("SSL_CERT_FILE"))
        for file in filter(None, files if self.uses_tls else ()):
            # `ca_file` has been checked, and OpenSSL itself ignores a missing SSL_CERT_FILE.
            with contextlib.suppress(OSError):
                found += _CERTIFICATE.findall(Path(file).read_bytes())
        return Route(self.address, self.proxy, ca_text=b"\n".join(found).decode() or None)


def find_route(address: ApiAddress, ca_file: str | None, environment: Mapping[str, str]) -> Route:
    route = Route(address, find_proxy(address, environment))
    if not route.uses_tls:
        if ca_file is not None:
            raise InvalidInput("--ca-file is for an https:// URL. Give one, or leave it out.")
        return route
    sources = {"--ca-file": ca_file, **{name: environment.get(name) for name in _CA_VARIABLES}}
    for source, typed in sources.items():
        if typed:
            path = typed_path(typed).absolute()
            if reason := ca_file_problem(path):
                raise InvalidInput(
                    f"Cannot read {path}: {reason}. Give {source} a file of PEM certificates."
                )
            return Route(address, route.proxy, os.fsencode(path))
    return route
