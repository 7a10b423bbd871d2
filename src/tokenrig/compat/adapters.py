"""The list of adapters. The command line hands it to the server, which doesn't import `compat`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenrig.server.app import NativeApi
    from tokenrig.server.endpoint import Endpoint


def compat_endpoints(native: "NativeApi") -> list["Endpoint"]:
    # Imported late, so that the models' workers start before the HTTP libraries are imported.
    from tokenrig.compat.cortex import CortexRoutes

    return CortexRoutes(native).endpoints()
