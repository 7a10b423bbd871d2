"""The list of models. Its JSON is the entries of `/v1/models`."""

from collections.abc import Sequence

from tokenrig.cli.render.columns import columns, one_line
from tokenrig.protocol.models import Model

_TITLES = ("Name", "State", "Engine", "Origin", "Context", "Aliases")


def render_list(models: Sequence[Model]) -> str:
    if not models:
        return "There are no models yet. 'tokenrig models pull MODEL' adds one."
    lines = columns([_TITLES, *map(_row, models)], "<<<<><")
    for model in models:
        if model.pull is not None and model.pull.error is not None:
            lines.append(one_line(f"Pulling {model.id} failed: {model.pull.error.message}"))
        if model.load_error is not None:
            lines.append(one_line(f"Loading {model.id} failed: {model.load_error}"))
    return "\n".join(lines)


def _row(model: Model) -> list[str]:
    state: str = model.state
    if state == "pulling" and (pull := model.pull) is not None and pull.total:
        state = f"{pull.stage} {pull.done / pull.total:.0%}"
    context = str(model.max_model_len or "-")
    return [model.id, state, model.engine, model.origin, context, ", ".join(model.aliases)]
