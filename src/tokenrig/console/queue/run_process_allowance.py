"""How much memory one run may take. It shares the machine with the server and its models."""

import contextlib

import psutil

from tokenrig.config.machine import total_memory
from tokenrig.config.settings import ConsoleSettings
from tokenrig.config.values import read_size, shown_size


class Allowance:
    def __init__(self, settings: ConsoleSettings) -> None:
        if settings.run_memory is None:
            self._bytes = total_memory() // (2 * settings.parallel_runs)
        else:
            self._bytes = read_size("run_memory", settings.run_memory)

    def excess(self, pid: int) -> str | None:
        """The cause to end a run with, if its process and its senders hold too much."""
        held = 0
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            for each in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    held += each.memory_info().rss
        if held <= self._bytes:
            return None
        return (
            f"The run took over {shown_size(self._bytes)} of memory. Use fewer users, a lower rate "
            "or shorter prompts, or ask an admin to raise run_memory under [console]."
        )
