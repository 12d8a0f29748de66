"""Keeps the calls in generated host code from mapping memory.

CPython keeps frames in chunks of 16 kB. It maps a new chunk when a call does not fit the last one, and unmaps it when
that call returns. If a function's frame happens to lie near a chunk's end, each call that it makes pays for both.
"""

from types import FunctionType

_CHUNK_WORDS = 2048
#: A function with fewer statements would lose more, on average, by mapping one chunk for itself on every call.
_FEWEST_STATEMENTS = 100


def with_room_for_calls(function: FunctionType, statements: int) -> FunctionType:
    """Gives a long function a frame that fits no ordinary chunk. CPython then leaves at least 8 kB after that frame."""
    if statements >= _FEWEST_STATEMENTS:
        code = function.__code__
        function.__code__ = code.replace(co_stacksize=code.co_stacksize + _CHUNK_WORDS)
    return function
