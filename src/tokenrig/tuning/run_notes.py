"""What a person should know beside the table."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tokenrig.engines.registry import ENGINES
from tokenrig.tuning.candidates import READ_GGUF, TUNABLE, install_line, is_installed, suits
from tokenrig.tuning.findings import Candidate
from tokenrig.tuning.model_under_test import Subject
from tokenrig.tuning.workload import Workload


def on_workload(workload: Workload, present: Candidate) -> Iterator[str]:
    yield from workload.warnings
    if workload.flatters_speculation:
        kept = " It was off in the trials, and its setting is kept." * bool(present.speculation)
        yield (
            "Speculation was not tried: random words and --ignore-eos make a model repeat itself, "
            f"which flatters it. Give --dataset or --prompt, without --ignore-eos.{kept}"
        )
    if workload.repeats_rows:
        yield "Trials repeated the dataset's rows, which a cache then answers. Give it more rows."
    if workload.settings.prompt is not None:
        yield (
            "Within a trial, --prompt is answered from the cache after its first time. If your "
            "prompts differ, give --dataset."
        )


def on_engines(subject: Subject, *, on_gpu: bool) -> Iterator[str]:
    for engine in TUNABLE:
        if suits(subject, engine, on_gpu=on_gpu) and not is_installed(subject, engine):
            yield f"{engine} is not installed, and may be faster here. {install_line(engine)}"


def on_losses(subject: Subject, winner: Candidate) -> Iterator[str]:
    present = subject.settings.engine
    if lost := sorted(ENGINES[present].capabilities - ENGINES[winner.engine].capabilities):
        yield f"Unlike {present}, {winner.engine} refuses requests with: {', '.join(lost)}."
    before, after = subject.table(subject.candidate(present)), subject.table(winner)
    if dropped := [key for key in before if key not in after and not hasattr(winner, key)]:
        yield f"{winner.engine} has no use for {', '.join(dropped)}, and ran without."


def on_conversions(
    converted: Mapping[tuple[str, str | None], set[Path]], kept: Sequence[Candidate]
) -> Iterator[str]:
    def is_needed(engine: str, weights: str | None) -> bool:
        readers = READ_GGUF if engine in READ_GGUF else (engine,)
        return any(c.weights == weights and c.engine in readers for c in kept)

    spare = [path for family in converted if not is_needed(*family) for path in converted[family]]
    if spare:
        listed = "".join(f"\n  {path} ({_size(path) / 1e6:,.0f} MB)" for path in sorted(spare))
        yield f"Only the search needed these converted weights. You may delete them:{listed}"


def _size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return sum(file.stat().st_size for file in (path, *path.glob("**/*")) if file.is_file())
    return 0
