"""Builds the search space: the installed engines, their weight formats, and settings to vary."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from tokenrig.config.engine_specs import ENGINES
from tokenrig.config.settings import ENGINE_SETTINGS, MAX_SLOTS
from tokenrig.core import install_hints
from tokenrig.core.errors import InvalidInput
from tokenrig.core.validation import suggest
from tokenrig.engines.registry import has_extra
from tokenrig.tuning.document import BITS, Candidate, Row
from tokenrig.tuning.model_under_test import ModelUnderTest

_BATCHES = (2048, 128)
_CACHES = ("q8_0", "f16")

TUNABLE = tuple(name for name, kind in ENGINES.items() if not kind.remote)
READ_GGUF = tuple(name for name in TUNABLE if ENGINES[name].file_format == "gguf")
# These take many seconds to start, run safetensors as they are, and are at their best on a GPU.
_ON_TORCH = tuple(name for name in TUNABLE if ENGINES[name].file_format == "safetensors")
_CONVERTED, _COMPUTED = ("q8_0", "f16", "q4_0", "bf16"), (None, "f32")


@dataclass(frozen=True)
class SearchSpace:
    present: Candidate
    # One candidate for each engine and format of weights. The likely ones are always tried.
    likely: tuple[Candidate, ...]
    others: tuple[Candidate, ...]
    users: int
    cores: int
    # Whether the workload can measure speculative decoding fairly.
    speculates: bool
    # False if the present engine is measured only for comparison.
    varies_present: bool = True


def neighbours(space: SearchSpace, origin: Candidate) -> Iterator[tuple[str, Candidate]]:
    """Yields candidates that differ from `origin` in one setting, each with that setting's name."""
    for setting, value in _moves(space, origin):
        if getattr(origin, setting) not in (None, value):
            yield setting, replace(origin, **{setting: value})


def _moves(space: SearchSpace, origin: Candidate) -> Iterator[tuple[str, object]]:
    everyone = min(space.users, MAX_SLOTS)
    if origin.slots is not None and origin.slots < everyone:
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


def is_low_precision(candidate: Candidate) -> bool:
    return any(BITS.get(kind, 16) < 8 for kind in candidate.numerics[1:])


def read_engines(typed: str | None) -> tuple[str, ...] | None:
    if typed is None:
        return None
    names = tuple(name.strip() for name in typed.split(","))
    for name in names:
        if name not in TUNABLE:
            raise InvalidInput(f"--engines can't hold '{name}'. {suggest(name, TUNABLE)}")
    return names


def is_installed(model: ModelUnderTest, engine: str) -> bool:
    program = ENGINES[engine].program
    if program is None or engine == model.settings.engine:
        return has_extra(engine)
    return bool(model.program(engine) or shutil.which(program))


def suits(model: ModelUnderTest, engine: str, *, on_gpu: bool) -> bool:
    """Returns whether the engine has a fair chance to win, on this machine and with this model."""
    if engine in _ON_TORCH:
        return on_gpu and model.converts
    if engine == "native" and on_gpu:
        return False
    if engine == "openvino":
        return not on_gpu and model.converts
    return model.files is not None and (ENGINES[engine].program is None or on_gpu)


def install_line(engine: str) -> str:
    if program := ENGINES[engine].program:
        return f"Install {program} in an environment of its own, and put it on PATH."
    return install_hints.install_line(engine)


def build_search_space(
    model: ModelUnderTest,
    asked: Sequence[str] | None,
    users: int,
    *,
    speculates: bool,
    on_gpu: bool,
) -> tuple[SearchSpace, list[Row]]:
    """Also returns a row for each engine that is ruled out without being started."""
    present = model.candidate(model.settings.engine)
    slots = max(model.settings.slots, min(users, MAX_SLOTS))
    likely: list[Candidate] = []
    formats: list[Candidate] = []
    unlikely: list[Candidate] = []
    ruled_out = []
    for engine in dict.fromkeys(asked or TUNABLE):
        if not is_installed(model, engine):
            if asked:
                raise InvalidInput(f"{engine} is not installed. {install_line(engine)}")
            continue
        usual = model.candidate(engine, slots=slots)
        if reason := model.incompatibility(engine) or _wrong_files(model, engine):
            ruled_out.append(Row(candidate=usual, state="failed", reason=reason))
            continue
        first, *rest = (replace(usual, weights=kind) for kind in _weights(model, engine))
        if asked or suits(model, engine, on_gpu=on_gpu):
            likely.append(first)
            formats += rest
        else:
            unlikely += [first, *rest]
    formats.sort(key=lambda c: _weights(model, c.engine).index(c.weights))
    unlikely.sort(key=lambda c: (_weights(model, c.engine).index(c.weights), c.engine in _ON_TORCH))
    varies = not asked or present.engine in asked
    others = (*formats, *unlikely)
    return SearchSpace(
        present, tuple(likely), others, users, model.cores, speculates, varies
    ), ruled_out


def references(model: ModelUnderTest) -> list[Candidate]:
    """Ways to run the model unquantized, the quickest to start first."""
    if not model.unquantized:
        return []
    engines = [e for e in TUNABLE if is_installed(model, e) and not _wrong_files(model, e)]
    return [
        model.candidate(
            engine,
            weights="f16" if model.converts and engine not in _ON_TORCH else None,
            cache_type="f16",
            speculation=False,
        )
        for engine in sorted(engines, key=lambda engine: engine in _ON_TORCH)
    ]


def _weights(model: ModelUnderTest, engine: str) -> Sequence[str | None]:
    if not model.converts or "weights" not in ENGINE_SETTINGS[engine]:
        return (None,)
    return _COMPUTED if engine in _ON_TORCH else _CONVERTED


def _wrong_files(model: ModelUnderTest, engine: str) -> str | None:
    if engine == model.settings.engine:
        return None
    if model.files is None:
        return f"Only {model.settings.engine} reads this model's files."
    if model.files.is_gguf and engine not in READ_GGUF:
        return f"{engine} needs safetensors, and this model is GGUF."
    return None
