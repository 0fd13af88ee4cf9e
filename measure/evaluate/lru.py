"""A least-recently-used cache with a limit on the total size of its values."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Holds values whose sizes add up to at most `limit`, and always the one used last."""

    def __init__(
        self,
        limit: int,
        size: Callable[[T], int],
        discard: Callable[[T], None] = lambda _: None,
    ) -> None:
        self._limit, self._size, self._discard = limit, size, discard
        self._values: dict[Hashable, T] = {}
        self._total = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if key in self._values:
            value = self._values.pop(key)
        else:
            value = make()
            self._total += self._size(value)
        while self._values and self._total > self._limit:
            oldest = self._values.pop(next(iter(self._values)))
            self._total -= self._size(oldest)
            self._discard(oldest)
        self._values[key] = value
        return value
