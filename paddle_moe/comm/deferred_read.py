"""Reads what a device has computed some steps later, so that no step waits for it."""

from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from paddle_moe._paddle.runtime import HOST

GPU_DELAY = 4  # steps, after which a GPU has finished one
FIRST_STEPS = 3  # are checked at once, since a wrong set-up shows in them
_Item = TypeVar("_Item")


def delay_on(device: int) -> int:
    return 0 if device == HOST else GPU_DELAY


class DeferredReads(Generic[_Item]):
    """Hands each item back a fixed number of steps later, alike on all ranks."""

    def __init__(self) -> None:
        self._items: deque[_Item] = deque()

    def put(self, item: _Item, device: int, at_once: bool = False) -> Iterator[_Item]:
        """Gives those that are due."""
        self._items.append(item)
        return self.due(0 if at_once else delay_on(device))

    def due(self, leave: int = 0) -> Iterator[_Item]:
        while len(self._items) > leave:
            yield self._items.popleft()

    def clear(self) -> None:
        self._items.clear()
