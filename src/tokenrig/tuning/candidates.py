"""Which engines and formats of weights enter a search, from what is installed."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tokenrig.config.applicability import TAKES
from tokenrig.config.settings import MAX_SLOTS
from tokenrig.core import extras
from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import suggest
from tokenrig.engines.registry import ENGINES, has_extra
from tokenrig.tuning.findings import BITS, Candidate, Row
from tokenrig.tuning.model_under_test import ModelUnderTest

_BATCHES = (2048, 128)
_CACHES = ("q8_0", "f16")

TUNABLE = tuple(name for name, kind in ENGINES.items() if not kind.remote)
READ_GGUF = ("native", "llamacpp", "llama-server")
# These take many seconds to start, run safetensors as they are, and are at their best on a GPU.
_ON_TORCH = ("transformers", "vllm")
_CONVERTED, _COMPUTED = ("q8_0", "f16", "q4_0", "bf16"), (None, "f32")


@dataclass(frozen=True)
class Space:
    present: Candidate
    # One candidate for each engine and format of weights. The likely ones are always tried.
    likely: tuple[Candidate, ...]
    others: tuple[Candidate, ...]
    users: int
    cores: int
    # Whether the workload gives speculation an honest trial.
    speculates: bool
    # False if the present engine is measured only for comparison.
    varies_present: bool = True


def neighbours(space: Space, centre: Candidate) -> Iterator[tuple[str, Candidate]]:
    """Each differs from `centre` in the one setting that is named."""
    for knob, value in _moves(space, centre):
        if getattr(centre, knob) not in (None, value):
            yield knob, replace(centre, **{knob: value})


def _moves(space: Space, centre: Candidate) -> Iterator[tuple[str, object]]:
    everyone = min(space.users, MAX_SLOTS)
    if centre.slots is not None and centre.slots < everyone:
        yield "slots", everyone
    if space.speculates:
        yield from (("speculation", on) for on in (True, False))
    yield from (("cache_type", kind) for kind in _CACHES)
    # Batches differ only when several prompts, or a prompt and replies, share them.
    if space.users > 1:
        yield from (("batch_tokens", size) for size in _BATCHES)
        yield "slots", everyone // 2
    for threads in (space.cores, space.cores - 1, space.cores // 2):
        if threads:
            yield "threads", threads
    if space.users == 1:
        yield from (("batch_tokens", size) for size in _BATCHES)


def is_coarse(candidate: Candidate) -> bool:
    return any(BITS.get(kind, 16) < 8 for kind in candidate.numerics[1:])


def read_engines(typed: str | None) -> tuple[str, ...] | None:
    if typed is None:
        return None
    names = tuple(name.strip() for name in typed.split(","))
    for name in names:
        if name not in TUNABLE:
            raise InvalidInput(f"--engines can't hold '{name}'. {suggest(name, TUNABLE)}")
    return names


def is_installed(subject: ModelUnderTest, engine: str) -> bool:
    program = ENGINES[engine].program
    if program is None or engine == subject.settings.engine:
        return has_extra(engine)
    return bool(subject.program(engine) or shutil.which(program))


def suits(subject: ModelUnderTest, engine: str, *, on_gpu: bool) -> bool:
    """Whether it has a fair chance to win, here and with this model."""
    if engine in _ON_TORCH:
        return on_gpu and subject.converts
    if engine == "native" and on_gpu:
        return False
    if engine == "openvino":
        return not on_gpu and subject.converts
    return subject.files is not None and (ENGINES[engine].program is None or on_gpu)


def install_line(engine: str) -> str:
    if program := ENGINES[engine].program:
        return f"Install {program} in an environment of its own, and put it on PATH."
    return extras.install_line(engine)


def draw_up(
    subject: ModelUnderTest,
    asked: Sequence[str] | None,
    users: int,
    *,
    speculates: bool,
    on_gpu: bool,
) -> tuple[Space, list[Row]]:
    """Also gives a row to each engine that is ruled out without a start."""
    present = subject.candidate(subject.settings.engine)
    slots = max(subject.settings.slots, min(users, MAX_SLOTS))
    likely: list[Candidate] = []
    formats: list[Candidate] = []
    unlikely: list[Candidate] = []
    ruled_out = []
    for engine in dict.fromkeys(asked or TUNABLE):
        if not is_installed(subject, engine):
            if asked:
                raise InvalidInput(f"{engine} is not installed. {install_line(engine)}")
            continue
        usual = subject.candidate(engine, slots=slots)
        if reason := subject.obstacle(engine) or _wrong_files(subject, engine):
            ruled_out.append(Row(candidate=usual, state="failed", reason=reason))
            continue
        first, *rest = (replace(usual, weights=kind) for kind in _weights(subject, engine))
        if asked or suits(subject, engine, on_gpu=on_gpu):
            likely.append(first)
            formats += rest
        else:
            unlikely += [first, *rest]
    formats.sort(key=lambda c: _weights(subject, c.engine).index(c.weights))
    unlikely.sort(
        key=lambda c: (_weights(subject, c.engine).index(c.weights), c.engine in _ON_TORCH)
    )
    varies = not asked or present.engine in asked
    others = (*formats, *unlikely)
    return Space(
        present, tuple(likely), others, users, subject.cores, speculates, varies
    ), ruled_out


def references(subject: ModelUnderTest) -> list[Candidate]:
    """Ways to run the model unquantized, the quickest to start first."""
    if not subject.unquantized:
        return []
    engines = [e for e in TUNABLE if is_installed(subject, e) and not _wrong_files(subject, e)]
    return [
        subject.candidate(
            engine,
            weights="f16" if subject.converts and engine not in _ON_TORCH else None,
            cache_type="f16",
            speculation=False,
        )
        for engine in sorted(engines, key=lambda engine: engine in _ON_TORCH)
    ]


def _weights(subject: ModelUnderTest, engine: str) -> Sequence[str | None]:
    if not subject.converts or "weights" not in TAKES[engine]:
        return (None,)
    return _COMPUTED if engine in _ON_TORCH else _CONVERTED


def _wrong_files(subject: ModelUnderTest, engine: str) -> str | None:
    if engine == subject.settings.engine:
        return None
    if subject.files is None:
        return f"Only {subject.settings.engine} reads this model's files."
    if subject.files.is_gguf and engine not in READ_GGUF:
        return f"{engine} needs safetensors, and this model is GGUF."
    return None
