"""What went wrong on the way to a remote, as an error with its remedy."""

import os
import socket
import ssl

import aiohttp
from aiohttp.http import HttpProcessingError

from tokenrig.core.errors import TokenrigError, Unavailable, error_with_status
from tokenrig.engines.remote.connection import CONNECT_TIMEOUT, Link
from tokenrig.engines.remote.connection_upstream import Upstream
from tokenrig.protocol.upstream.failures import bad_reply

FAULTS = (aiohttp.ClientError, HttpProcessingError, OSError)
UNREACHABLE = "upstream_unreachable"


def broken(link: Link, fault: Exception) -> TokenrigError:
    """aiohttp's own texts are not used: they repeat URLs, which may hold keys."""
    name, remedy = link.upstream.name, link.upstream.unreachable_remedy
    if link.proxy:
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


def timed_out(upstream: Upstream, *, silent: bool) -> TokenrigError:
    if silent:
        what = f"Nothing came from {upstream.name} for {upstream.idle_timeout:g} s"
    else:
        what = f"The reply of {upstream.name} took over {upstream.timeout:g} s"
    message = f"{what}. If that is to be expected, raise {'idle_' if silent else ''}timeout."
    return error_with_status(504, message, code="upstream_timeout")


def redirected(link: Link, status: int) -> TokenrigError:
    return bad_reply(
        f"The answer of {link.upstream.name} has status {status}. No redirect is followed, since "
        "the key would go with it. Give the final address.",
        "upstream_redirect",
    )


def _cause(error: OSError) -> str:
    if isinstance(error, socket.gaierror):
        return "the host's name was not found"
    if isinstance(error, ssl.SSLError):
        return "the TLS handshake failed, as it does if the server speaks plain http://"
    return os.strerror(error.errno).lower() if error.errno else "no address of the host answered"
