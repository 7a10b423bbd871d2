"""How an endpoint is reached: through which proxy, and trusting which authority."""

import contextlib
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

import msgspec

from tokenrig.config.values import typed_path
from tokenrig.core.errors import InvalidInput
from tokenrig.protocol.proxies import Proxy, find_proxy
from tokenrig.protocol.urls import ApiAddress

# OpenSSL reads SSL_CERT_FILE and SSL_CERT_DIR by itself.
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\sA-Za-z0-9+/=]+-----END CERTIFICATE-----")


class Route(msgspec.Struct, frozen=True):
    address: ApiAddress
    proxy: Proxy | None = None
    # Trusted besides the system's authorities. A path that is not UTF-8 needs to be bytes.
    ca_file: bytes | None = None
    # Likewise, as PEM.
    ca_text: str | None = None

    @property
    def uses_tls(self) -> bool:
        return "https" in (self.address.scheme, self.proxy and self.proxy.address.scheme)

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.uses_tls:
            return None
        context = ssl.create_default_context()
        if self.ca_file:
            context.load_verify_locations(self.ca_file)
        if self.ca_text:
            context.load_verify_locations(cadata=self.ca_text)
        return context

    def portable(self) -> "Route":
        """For another machine, which has none of this one's files."""
        found: list[bytes] = []
        files = (os.fsdecode(self.ca_file or b""), os.environ.get("SSL_CERT_FILE"))
        for file in filter(None, files if self.uses_tls else ()):
            # `ca_file` has been checked, and OpenSSL too passes over the other if it is missing.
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
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
            except OSError as error:
                reason = "no certificate" if isinstance(error, ssl.SSLError) else error.strerror
                raise InvalidInput(
                    f"Cannot read {path}: {reason}. Give {source} a file of PEM certificates."
                ) from None
            return Route(address, route.proxy, os.fsencode(path))
    return route
