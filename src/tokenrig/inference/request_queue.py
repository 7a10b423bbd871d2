"""The queue of sequences that wait for a slot."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class RequestQueue(Generic[T]):
    """A FIFO queue with an index by request.

    Cancelling a request needs no scan, which matters when a thousand give up after an overload.
    """

    def __init__(self, request_id: Callable[[T], int]) -> None:
        self._request_id = request_id
        self._order = OrderedDict[T, None]()
        self._by_request = defaultdict[int, set[T]](set)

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
            self._by_request[self._request_id(choice)].add(choice)

    def put_first(self, *choices: T) -> None:
        self.extend(choices)
        for choice in reversed(choices):
            self._order.move_to_end(choice, last=False)

    def take_first(self) -> T:
        choice, _ = self._order.popitem(last=False)
        siblings = self._by_request[request_id := self._request_id(choice)]
        siblings.remove(choice)
        if not siblings:
            del self._by_request[request_id]
        return choice

    def drop(self, request_id: int) -> None:
        for choice in self._by_request.pop(request_id, ()):
            del self._order[choice]
