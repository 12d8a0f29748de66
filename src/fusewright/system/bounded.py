"""A cache of bounded size, for the places where `functools.lru_cache` does not fit."""

import contextlib
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dict that drops the entry that was stored longest ago when it is full. Lookups are a plain dict's.

    Threads may share it without a lock. Another thread may drop an entry at any time, so look a key up only once.
    """

    capacity = 1024

    def __init__(self, capacity: int | None = None) -> None:
        if capacity is not None:
            self.capacity = max(capacity, 0)

    def store(self, key: K, value: V) -> V:
        """Makes this the newest entry, and returns the value."""
        self.pop(key, None)
        self[key] = value
        while len(self) > self.capacity:
            with contextlib.suppress(RuntimeError, KeyError, StopIteration):  # another thread changed the dict
                del self[next(iter(self))]
        return value
