"""A model as its card shows it."""

import msgspec

from tokenrig.config.values import shown_size
from tokenrig.loadtest.report.page.formatting import DASH, figure
from tokenrig.protocol.models import ActiveModel, PullTask

_LOOKS = {"loaded": "good", "pulling": "loading", "unloading": "warn"}


class Card(msgspec.Struct, frozen=True, kw_only=True):
    model: ActiveModel
    # The class of its badge.
    look: str
    served: bool
    chats: bool
    # Titles and values.
    figures: list[tuple[str, str]]
    # The last minute's line, in a box of 59 by 20.
    points: str
    progress: str | None


def card(model: ActiveModel) -> Card:
    served, peak = model.state not in ("pulling", "failed"), max(1, *model.last_minute)
    heights = (20 - 19 * tokens / peak for tokens in model.last_minute)
    return Card(
        model=model,
        look=_LOOKS.get(model.state, model.state),
        served=served,
        chats=served and model.task != "embed",
        figures=_figures(model),
        points=" ".join(f"{x},{y:.1f}" for x, y in enumerate(heights)),
        progress=_progress(model.pull) if model.pull and model.pull.status == "running" else None,
    )


def _figures(model: ActiveModel) -> list[tuple[str, str]]:
    if model.running is None:
        queue = [("In flight", _requests(model.in_flight))]
    else:
        slots = f" of {model.slots:,} slots" if model.slots else ""
        queue = [("Running", f"{model.running:,}{slots}"), ("Waiting", _requests(model.waiting))]
    memory = DASH if model.memory_bytes is None else shown_size(model.memory_bytes)
    return [
        *queue,
        ("Memory", "on the remote" if model.remote else memory),
        ("Context", figure(model.max_model_len, " tokens")),
    ]


def _requests(count: int | None) -> str:
    return figure(count, " request" if count == 1 else " requests")


def _progress(pull: PullTask) -> str:
    if pull.waiting:
        return f"Waiting for another process that is {pull.stage} it…"
    stage = pull.stage.capitalize()
    if pull.stage == "downloading":
        whole = f" of {shown_size(pull.total)}" if pull.total else ""
        return f"{stage}: {shown_size(pull.done)}{whole}"
    return f"{stage}: {pull.done / pull.total:.0%}" if pull.total else f"{stage}…"
