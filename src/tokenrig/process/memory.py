"""What a process on this machine uses."""

import psutil


def resident_bytes(pid: int) -> int:
    try:
        size: int = psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0
    return size


def effort(pid: int) -> float | None:
    """Grows from one call to the next if the process has run in between."""
    try:
        process = psutil.Process(pid)
        return float(sum(process.cpu_times()) + sum(process.num_ctx_switches()))
    except psutil.Error:
        return None
