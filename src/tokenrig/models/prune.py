"""Frees the conversions that no model needs any more, and what interrupted work has left."""

import contextlib
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tokenrig.models import cache, conversions_in_use, leftovers
from tokenrig.models import conversions as conversions_module
from tokenrig.models.locate import anchored

Kind = Literal["conversion", "packed copy", "unfinished conversion", "unfinished download"]


class Needed(NamedTuple):
    """A model whose files must stay."""

    source: str
    weights: str | None
    # The engines that might run it, in the order in which they are tried.
    engines: Sequence[str]


class Pruned(NamedTuple):
    path: Path
    kind: Kind
    size: int
    # Why it could not be removed.
    obstacle: str | None = None


def prune(models: Collection[Needed], *, dry_run: bool) -> Iterator[Pruned]:
    """Yields what it removes (with `dry_run`, would remove), and what it could not remove."""
    for path in _unneeded(models):
        kind: Kind = "packed copy" if path.suffix == ".packed" else "conversion"
        size, obstacle = cache.size_of(path), None
        try:
            with conversions_in_use.unheld(path):
                if not dry_run:
                    conversions_module.remove_conversion(path)
        except OSError as error:
            obstacle = _obstacle(error)
        yield Pruned(path, kind, size, obstacle)
    for leftover in (*leftovers.conversions(), *leftovers.downloads()):
        kind = "unfinished download" if leftover.repository else "unfinished conversion"
        size, obstacle = cache.size_of(leftover.path), None
        try:
            with leftovers.abandoned(leftover):
                if not dry_run:
                    leftovers.remove(leftover)
        except OSError as error:
            obstacle = _obstacle(error)
        if size:
            yield Pruned(leftover.path, kind, size, obstacle)


def _obstacle(error: OSError) -> str:
    locked = isinstance(error, BlockingIOError | TimeoutError)
    return "a running process uses it" if locked else error.strerror or str(error)


def _unneeded(models: Collection[Needed]) -> list[Path]:
    conversions, uses = (
        conversions_module.conversions(),
        list(conversions_in_use.recorded().values()),
    )
    kept: set[str] = set()
    for model in models:
        source = anchored(model.source)
        if own := _uses_of(source, model, uses):
            kept.update(name for use in own for name in use.conversions)
        else:
            # No use is recorded until the model is next loaded or pulled, so it may need any
            # conversion of its source.
            kept.update(path.name for path, made_of in conversions.items() if made_of == source)
    # A conversion that is itself used as a model's source is kept, because it could not be made
    # again.
    named = set()
    for source in (*(anchored(model.source) for model in models), *(use.source for use in uses)):
        with contextlib.suppress(ValueError):
            named.add(os.path.realpath(source))
    return [p for p in conversions if p.name not in kept and os.path.realpath(p) not in named]


def _uses_of(
    source: str, model: Needed, uses: list[conversions_in_use.Use]
) -> list[conversions_in_use.Use]:
    """Returns the uses by the engine that is tried first, and by the one that ran it last."""
    own = [
        use
        for use in uses
        if (use.source, use.weights) == (source, model.weights) and use.engine in model.engines
    ]
    return own and [min(own, key=lambda use: model.engines.index(use.engine)), own[-1]]
