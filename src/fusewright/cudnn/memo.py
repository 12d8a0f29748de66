"""A bounded dict for what is dear to work out again."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MOST_ENTRIES = 1024


class Memo(dict[K, V]):
    """It forgets everything when it is full. Another thread may fill it at any time, so look each key up only once."""

    def remember(self, key: K, value: V) -> V:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value
