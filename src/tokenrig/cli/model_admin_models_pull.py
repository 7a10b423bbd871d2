"""Follows a pull or an update to its end, and shows its progress."""

import asyncio
import contextlib
from collections.abc import Sequence

import msgspec

from tokenrig.cli.model_admin import Place
from tokenrig.cli.output import show
from tokenrig.cli.render.columns import one_line
from tokenrig.core.errors import Forbidden, TokenrigError, Unauthorized, error_with_status
from tokenrig.models.locate import anchored, is_local
from tokenrig.models.progress import Progress, display
from tokenrig.protocol.cortex import PullRequest, PullStarted
from tokenrig.protocol.models import PullTask
from tokenrig.runtime.model_admin import NOT_DOWNLOADED

# Each look is a line in a server's log, so they become rarer.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1


async def pull_to_the_end(place: Place, body: PullRequest) -> str:
    task = await _follow(place, await place.begin_pull(await _anchored(place, body)))
    return f"{task.id} is ready."


async def update_all(place: Place, names: Sequence[str]) -> None:
    """With no `names`, all that come from Hugging Face. One failure doesn't stop the others."""
    served = (
        model.id for model in await place.models() if model.state not in ("pulling", "failed")
    )
    wanted = list(dict.fromkeys(names or served))
    done, failed = 0, []
    for name in wanted:
        try:
            task = await _follow(place, await place.begin_update(name))
        except TokenrigError as error:
            if not names and error.code == NOT_DOWNLOADED:
                continue
            if len(names) == 1 or isinstance(error, Unauthorized | Forbidden):
                raise
            show(one_line(f"{name} stays as it was. {error.message}"), "-")
            failed.append(name)
        else:
            show(one_line(f"{task.id} is {'updated' if task.updated else 'up to date'}."))
            done += 1
    if failed:
        raise TokenrigError(f"Not updated: {', '.join(failed)}.")
    if not done:
        show("No model comes from Hugging Face, so there is nothing to update.")


async def _follow(place: Place, started: PullStarted) -> PullTask:
    """An interruption cancels the pull, on a server too."""
    if started.warning is not None:
        show(one_line(started.warning), "-")
    task: PullTask | None = started.task
    name, pause = started.task.id, _FIRST_PAUSE_S
    try:
        with display(one_line(name, 60)) as update:
            while task is not None and task.status == "running":
                update(Progress(task.stage, task.done, task.total, task.waiting))
                await asyncio.sleep(pause)
                pause = min(1.1 * pause, _LONGEST_PAUSE_S)
                task = await place.pull_of(name)
    except asyncio.CancelledError:
        with contextlib.suppress(TokenrigError):
            await place.cancel(name)
        raise
    if task is None:
        raise TokenrigError(f"The pull of {name} was cancelled on the server.")
    if task.error is not None:
        raise error_with_status(task.error.status, task.error.message)
    return task


async def _anchored(place: Place, body: PullRequest) -> PullRequest:
    """A path is read from our working folder, not the server's. A served name wins over it."""
    if not (place.shares_files and is_local(body.model)):
        return body
    served = (model for model in await place.models() if model.state != "failed")
    if body.id is None and any(body.model in (m.id, *m.aliases) for m in served):
        return body
    return msgspec.structs.replace(body, model=anchored(body.model), id=body.id or body.model)
