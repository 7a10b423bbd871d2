"""What `tokenrig models prune` keeps, and what it prints."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from tokenrig.cli.render.columns import columns, one_line
from tokenrig.cli.settings import gather_settings
from tokenrig.config.settings import ModelSettings
from tokenrig.config.values import shown_size
from tokenrig.core.errors import InvalidInput
from tokenrig.engines.registry import candidates, spec_of
from tokenrig.models.prune import Needed, Pruned
from tokenrig.runtime.models_file import added_models


def needed_models(config: Path | None) -> list[Needed]:
    """Returns the models that `tokenrig serve` would have here, and any shadowed added ones."""
    settings, _ = gather_settings(config, (), {})
    models = (*settings.models.values(), *added_models().values())
    return [Needed(m.source, m.weights, _engines(m)) for m in models if not spec_of(m).remote]


def _engines(model: ModelSettings) -> list[str]:
    with contextlib.suppress(InvalidInput):
        return [choice.engine for choice in candidates(model.source, model, here=False)]
    # With no engine listed, all of the model's conversions are kept until its settings are fixed.
    return []


def render_pruned(pruned: Sequence[Pruned], *, dry_run: bool) -> str:
    gone = [item for item in pruned if item.obstacle is None]
    rows = [(shown_size(item.size), item.kind, str(item.path)) for item in gone]
    lines = columns(rows, "><<") if rows else []
    for item in pruned:
        if item.obstacle is not None:
            lines.append(one_line(f"Kept {item.path} ({shown_size(item.size)}): {item.obstacle}."))
    freed = shown_size(sum(item.size for item in gone))
    total = f"This would free {freed}." if dry_run else f"Freed {freed}."
    return "\n".join([*lines, total if gone else "There is nothing to free."])
