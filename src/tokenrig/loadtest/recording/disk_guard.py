"""Tells a run to end while its disk still has room for what it has measured."""

import contextlib
import shutil
from pathlib import Path

from tokenrig.config.values import shown_size

_USUAL_FLOOR_BYTES = 2**30
_LOWEST_FLOOR_BYTES = 64 * 2**20


def floor_for(free: int, total: int) -> int:
    """How many bytes must be left free.

    A disk that is already short of space can still serve a small run. That run may use up to half
    of the free space, but never the very last of it.
    """
    return max(min(_USUAL_FLOOR_BYTES, free // 2), min(_LOWEST_FLOOR_BYTES, total // 4))


class DiskGuard:
    def __init__(self, *folders: Path) -> None:
        self._floors: dict[Path, int] = {}
        for folder in folders:
            with contextlib.suppress(OSError):
                usage = shutil.disk_usage(folder)
                self._floors[folder] = floor_for(usage.free, usage.total)

    def shortage(self) -> str | None:
        """Why the run must end, if it must."""
        for folder, floor in self._floors.items():
            with contextlib.suppress(OSError):
                if shutil.disk_usage(folder).free < floor:
                    return (
                        f"The run was ended before it filled the disk: under {shown_size(floor)} "
                        f"is free in {folder}. What it measured is kept. Free some space, as with "
                        "'tokenrig runs rm', or set TOKENRIG_HOME to a folder on another disk."
                    )
        return None
