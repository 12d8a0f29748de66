"""A launch as data: the C calls that start it, with blanks for what differs from one call of a plan to the next.

A command has a frame, which is the memory that its calls read: their arguments, and whatever those point to. Each run
copies the frame, adds the stream and the buffers' addresses to some of its words, and makes the calls. So the loop that
runs commands (`runtime/launch_table.cpp`) knows nothing of any driver.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir.code import MapLayout

WORD_BYTES = 8
#: As in launch_table.cpp. Every function is passed this many words, and C's conventions let it ignore the later ones.
_ARGUMENTS = 4
_FRAME, _STREAM, _FIRST_BUFFER = range(3)


class Blank(NamedTuple):
    """A word that each run fills in, with the value of its source plus an offset."""

    source: int
    offset: int = 0

    def plus(self, offset: int) -> Blank:
        return Blank(self.source, self.offset + offset)


#: A GPU's stream. The CPU has none, and gets 1 if this thread may start a team of OpenMP threads.
STREAM = Blank(_STREAM)
Word: TypeAlias = int | Blank


def buffer_address(position: int) -> Blank:
    return Blank(_FIRST_BUFFER + position)


class Parameters(NamedTuple):
    """What a `Launcher` takes after the stream, with blanks for the addresses."""

    size: int
    buffers: Sequence[Blank]
    layouts: Sequence[tuple[tuple[int, ...], tuple[int, ...]]]  # each buffer's, if the back end checks bounds
    arguments: Sequence[Any]
    maps: Sequence[tuple[Blank, MapLayout]]


class Command:
    """Its calls return an int, which is 0 on success. `fail` raises the error that any other stands for."""

    def __init__(self) -> None:
        self.fail: Callable[[int], None] | None = None
        self._frame = array.array("q")
        self._blanks: list[int] = []  # each one's position and source
        self._calls: list[int] = []  # each one's function, its arguments' position, and whether it has a status
        self._functions: list[Any] = []  # a callback must outlive its address

    def store(self, *items: Word | bytes, alignment: int = WORD_BYTES) -> Blank:
        """Appends words to the frame, and returns the first one's address. The alignment is at most 128."""
        self._frame.frombytes(bytes(-len(self._frame) * WORD_BYTES % alignment))
        start = Blank(_FRAME, len(self._frame) * WORD_BYTES)
        for item in items:
            if isinstance(item, Blank):
                self._blanks += len(self._frame), item.source
                self._frame.append(item.offset)
            elif isinstance(item, bytes):
                self._frame.frombytes(item)
            else:
                self._frame.append(item)
        return start

    def call(self, function: Any, *arguments: Word, has_status: bool = True) -> None:
        """Appends a call of a ctypes function whose parameters are integers and pointers."""
        assert len(arguments) <= _ARGUMENTS
        start = self.store(*arguments, *[0] * (_ARGUMENTS - len(arguments)))
        self._calls += ctypes.cast(function, ctypes.c_void_p).value or 0, start.offset // WORD_BYTES, has_status
        self._functions.append(function)

    @functools.cached_property
    def encoded(self) -> array.array[int]:
        """A `Command` of launch_table.cpp."""
        counts = len(self._frame), len(self._blanks) // 2, len(self._functions)
        return array.array("q", [*counts, *self._blanks, *self._calls]) + self._frame
