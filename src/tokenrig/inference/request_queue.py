"""The choices that wait for a slot."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class RequestQueue(Generic[T]):
    """A job leaves without a walk along it: after an overload, a thousand leave at once."""

    def __init__(self, job_id: Callable[[T], int]) -> None:
        self._job_id = job_id
        self._order = OrderedDict[T, None]()
        self._of_job = defaultdict[int, set[T]](set)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[T]:
        return iter(self._order)

    @property
    def first(self) -> T:
        return next(iter(self._order))

    def extend(self, choices: Iterable[T]) -> None:
        for choice in choices:
            self._order[choice] = None
            self._of_job[self._job_id(choice)].add(choice)

    def put_first(self, *choices: T) -> None:
        self.extend(choices)
        for choice in reversed(choices):
            self._order.move_to_end(choice, last=False)

    def take_first(self) -> T:
        choice, _ = self._order.popitem(last=False)
        siblings = self._of_job[job_id := self._job_id(choice)]
        siblings.remove(choice)
        if not siblings:
            del self._of_job[job_id]
        return choice

    def drop(self, job_id: int) -> None:
        for choice in self._of_job.pop(job_id, ()):
            del self._order[choice]
