"""Keeps CPython from calling mmap and munmap for each call that generated host code makes.

CPython keeps frames in chunks of 16 kB. It maps a new chunk when a call does not fit the last one, and unmaps it when
that call returns. If a function's frame happens to lie near a chunk's end, each call that it makes pays for both.
"""

from types import FunctionType

_CHUNK_WORDS = 2048
#: An enlarged frame costs one mmap on every call, which only a function with many statements is likely to win back.
_FEWEST_STATEMENTS = 100


def with_room_for_calls(function: FunctionType, statements: int) -> FunctionType:
    """Enlarges a long function's frame, so that CPython gives it a new chunk with at least 8 kB left for callees."""
    if statements >= _FEWEST_STATEMENTS:
        code = function.__code__
        function.__code__ = code.replace(co_stacksize=code.co_stacksize + _CHUNK_WORDS)
    return function
