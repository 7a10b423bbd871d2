"""The only way in which OpenVINO is imported: with its telemetry kept out of the process.

`import openvino` loads its model converter, which reports the import to Google Analytics and
writes an id under ~/intel. We need no converter, and the package goes on without one.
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
    """Its messages start with the lines of its source that they passed through."""
    return (str(error).strip().splitlines() or [repr(error)])[-1].rstrip(".")
