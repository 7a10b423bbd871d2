"""Turns Ctrl-C and similar signals into an orderly stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence


@contextlib.contextmanager
def stopping_on(numbers: Sequence[signal.Signals], stop: Callable[[], None]) -> Iterator[list[int]]:
    """Yields a list that collects the signals received. A second Ctrl-C has its usual effect."""
    came: list[int] = []
    usual = {number: signal.getsignal(number) for number in numbers}
    # Under nohup, a hang-up stays ignored.
    taken = [n for n in numbers if n != signal.SIGHUP or usual[n] != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        taken = []

    def handle(number: int, _: object) -> None:
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, usual[signal.SIGINT])
        came.append(number)
        stop()

    for number in taken:
        signal.signal(number, handle)
    try:
        yield came
    finally:
        for number in taken:
            signal.signal(number, usual[number])
