"""The files of a dataset that is given as a folder."""

import os
import re
from pathlib import Path

from tokenrig.loadtest.datasets.findings import Flaw, Notes, listed
from tokenrig.loadtest.datasets.formats import SUFFIXES, suffix_of

# What people, editors, Hugging Face and Spark keep beside the data. Each is a whole name.
_NOT_DATA = re.compile(
    r"(?:\.|~\$).*|(?:readme|licen[cs]e|notice)(?:\.(?:txt|md|rst))?|_[^.]*"
    r"|(?:dataset_(?:infos?|dict)|state)\.json",
    re.IGNORECASE,
)
_TOOLS_FOLDER = re.compile(r"\..*|__MACOSX|__pycache__|_temporary|_delta_log|_spark_metadata")


def files_in(folder: Path, notes: Notes) -> list[Path]:
    """Relative to the folder, in the order of their names, with part-2 before part-10."""
    found: list[Path] = []
    passed_over: list[str] = []
    for parent, folders, names in os.walk(folder, onerror=_raise):
        inside = Path(parent).relative_to(folder)
        passed_over += [f"{inside / name}/" for name in folders if _TOOLS_FOLDER.fullmatch(name)]
        folders[:] = [name for name in folders if not _TOOLS_FOLDER.fullmatch(name)]
        found += [inside / name for name in folders if Path(parent, name).is_symlink()]
        for path in (inside / name for name in names):
            if not _NOT_DATA.fullmatch(path.name):
                found.append(path)
            elif suffix_of(path) in SUFFIXES:
                passed_over.append(str(path))
    found.sort(key=_natural)
    files = [path for path in found if suffix_of(path) in SUFFIXES]
    if not files:
        raise Flaw(
            f"the folder has no {', '.join(SUFFIXES)} files. Name a file, or another folder."
        )
    texts = [str(path) for path in files if suffix_of(path) == ".txt"]
    if 0 < len(texts) < len(files):
        raise Flaw(
            f"{listed(texts)} may be notes or prompts, as the other files are not plain text. "
            "Keep the two kinds in separate folders."
        )
    if others := [str(path) for path in found if suffix_of(path) not in SUFFIXES]:
        notes.of_file(
            f"these are not data files by their names, and were not read: {listed(others)}"
        )
    if passed_over:
        notes.of_file(
            "these are hidden or describe the data, and were passed over: "
            + listed(sorted(passed_over))
        )
    return files


def _natural(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if odd % 2 else part for odd, part in enumerate(parts)], str(path)


def _raise(error: OSError) -> None:
    raise error
