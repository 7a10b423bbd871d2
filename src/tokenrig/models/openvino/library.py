"""Imports OpenVINO without its telemetry. All other modules must import it through this one.

`import openvino` loads its model converter, which reports the import to Google Analytics and writes
an id under ~/intel. We don't need the converter, and the package works without it.
"""

import importlib
import os
import sys
from typing import Any


def imported(name: str) -> Any:
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    for unwanted in ("openvino.tools.ovc", "openvino_telemetry"):
        # None makes importing it an ImportError.
        sys.modules.setdefault(unwanted, None)  # type: ignore[arg-type]
    return importlib.import_module(name)


ov = imported("openvino")
ops = ov.opset13
# One of OpenVINO's operations, or its output.
Node = Any


def cause_of(error: Exception) -> str:
    """Returns the last line of an OpenVINO error. The earlier ones are source locations."""
    return (str(error).strip().splitlines() or [repr(error)])[-1].rstrip(".")
