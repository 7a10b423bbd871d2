"""Starts a child that runs an entry point and ends with its parent, and describes its exit."""

import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping

# Only the parent should handle these signals, since it decides when its children end.
_FROM_OUTSIDE = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Builds a child's environment from that of the machine where it runs. Pass `dict` to keep all of
# it.
Filter = Callable[[Mapping[str, str]], Mapping[str, str]]

_SECRET = re.compile("KEY|TOKEN|SECRET|PASSWORD")


def spawn(
    entry: str, environment: Mapping[str, str], *, own_session: bool
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """A child in its parent's session is suspended with it, and shares its scheduling group."""
    ours, theirs = socket.socketpair()
    # The child inherits the signal mask, so these are blocked from its first instruction.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if own_session else _FROM_OUTSIDE)
    try:
        process = subprocess.Popen(
            # -P: a file in the working folder must not shadow a library.
            [sys.executable, "-P", "-m", "tokenrig.process.entry", entry, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=2,
            pass_fds=[theirs.fileno()],
            env=environment,
            start_new_session=own_session,
        )
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, ours


def describe_exit(code: int) -> str:
    if code < 0:
        names = [signal.strsignal(-code), *(s.name for s in signal.Signals if s == -code)]
        return f"was ended by signal {-code} ({', '.join(filter(None, names))})"
    return f"exited with code {code}"


def signal_in(description: str) -> str | None:
    """The name of the signal in what `describe_exit` wrote, here or on a Ray node."""
    found = re.search(r", (SIG\w+)\)", description)
    return found[1] if found else None


def inherited(parent: Mapping[str, str], wanted: re.Pattern[str]) -> dict[str, str]:
    """Returns the variables whose names match `wanted`, except any that look like secrets."""
    return {k: v for k, v in parent.items() if wanted.match(k) and not _SECRET.search(k)}
