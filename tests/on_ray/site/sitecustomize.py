"""Makes a node's senders as foreign as another machine's: other clocks, and no shared files."""

import os
import sys
import time

_AHEAD_S = {"head": 1000, "second": 86_400}


def _keep_out(event, arguments):
    if event == "open" and "pytest-of-" in str(arguments[0]):
        raise FileNotFoundError(arguments[0])


if any(part.startswith(("tokenrig.loadtest.", "tests.on_ray.")) for part in sys.orig_argv):
    _real, _ahead = time.monotonic_ns, _AHEAD_S[os.environ["TOKENRIG_TESTS_NODE"]] * 10**9
    time.monotonic_ns = lambda: _real() + _ahead
    time.monotonic = lambda: time.monotonic_ns() / 10**9
    sys.addaudithook(_keep_out)
