"""What a batch had finished when it was interrupted.

The exception stays what it was, so that Ctrl-C still ends a program and a task is still cancelled.
"""

from tokenrig.client.reply import Reply
from tokenrig.core.errors import TokenrigError

Result = Reply | TokenrigError

_ATTRIBUTE = "_tokenrig_results"
# A notebook's user has no exception at hand, and a task group swallows its tasks' cancellations.
_latest: list[Result] = []


class BatchResults:
    def __init__(self, count: int) -> None:
        unfinished = TokenrigError("The batch ended before this reply came.", code="unfinished")
        self.items: list[Result] = [unfinished] * count

    def keep(self, error: BaseException) -> None:
        global _latest
        _latest = vars(error)[_ATTRIBUTE] = self.items
        if replies := sum(isinstance(item, Reply) for item in self.items):
            error.add_note(
                f"The batch had {replies:,} of its {len(self.items):,} replies. "
                "tokenrig.partial_results() returns them."
            )


def forget_partial_results() -> None:
    """A batch that is refused must not seem to have the replies of an earlier one."""
    global _latest
    _latest = []


def partial_results(error: BaseException | None = None) -> list[Result]:
    """What an interrupted `chat_batch` had finished, as the list that it would have returned.

    A conversation that was not finished has an error with the code `unfinished`. With `error`,
    it is of the batch that raised that exception or its cause. Without, it is of the last one
    that raised, unless another has begun since. If there is no such batch, the list is empty.
    """
    if error is None:
        return list(_latest)
    seen: set[int] = set()
    # asyncio makes a TimeoutError or a KeyboardInterrupt of the cancellation that the batch saw.
    while error is not None and id(error) not in seen:
        if _ATTRIBUTE in vars(error):
            return list(vars(error)[_ATTRIBUTE])
        seen.add(id(error))
        error = error.__context__ if isinstance(error, KeyboardInterrupt) else error.__cause__
    return []
