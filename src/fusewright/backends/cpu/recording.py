"""The CPU's counterpart of a CUDA graph: launches are recorded instead of run, and one loop in C++ replays them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fusewright.backends.cpu import compiler, openmp
from fusewright.ir.code import KernelCode

_REPLAY = """
struct Launch { int (*kernel)(const char*, int); const char* arguments; int is_large; };

extern "C" int replay(const Launch* launches, int count, int may_start_team, int* position) {
    for (*position = 0; *position < count; ++*position) {
        const Launch& launch = launches[*position];
        if (int failed = launch.kernel(launch.arguments, launch.is_large && may_start_team)) return failed;
    }
    return 0;
}
"""


class NotRecorded(Exception):
    """Ends a recording, before anything has run. The work must then run as usual."""


class _Launch(ctypes.Structure):
    _fields_ = (("kernel", ctypes.c_void_p), ("arguments", ctypes.c_char_p), ("is_large", ctypes.c_int))


class _Thread(threading.local):
    recording: Recording | None = None
    #: If there is one, this thread's launches go to it. It takes what `Recording.add` does.
    interceptor: Callable[[KernelCode, Any, bytes, bool], None] | None = None


this_thread = _Thread()


@contextlib.contextmanager
def annotating(scope: Callable[[str], contextlib.AbstractContextManager[Any]]) -> Iterator[None]:
    """A context in which each kernel runs inside a scope with its name, as for a profiler."""

    def launch(code: KernelCode, kernel: Any, arguments: bytes, is_large: bool) -> None:
        with scope(code.name):
            failed = kernel(arguments, is_large and openmp.this_thread.may_start_team)
        if failed:
            error, message = code.failures[failed - 1]
            raise error(message)

    before = this_thread.interceptor
    this_thread.interceptor = before or launch
    try:
        yield
    finally:
        this_thread.interceptor = before


@functools.cache
def _loop() -> Any:
    return compiler.library(compiler.compile_library(_REPLAY)).replay


class Recording:
    """The memory that its launches use must outlive it."""

    def __init__(self) -> None:
        self.codes: list[KernelCode] = []
        self._launches: list[_Launch] = []
        self._calls: list[tuple[KernelCode, Any, bytes, bool]] = []
        self._table: Any = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        this_thread.recording, this_thread.interceptor = self, self.add
        try:
            yield
        finally:
            this_thread.recording = this_thread.interceptor = None
        self._table = (_Launch * len(self._launches))(*self._launches)

    def add(self, code: KernelCode, kernel: Any, arguments: bytes, is_large: bool) -> None:
        self.codes.append(code)
        self._calls.append((code, kernel, arguments, is_large))
        self._launches.append(_Launch(ctypes.cast(kernel, ctypes.c_void_p), arguments, is_large))

    def replay(self) -> None:
        if intercept := this_thread.interceptor:
            for call in self._calls:
                intercept(*call)
            return
        position = ctypes.c_int()
        if failed := _loop()(self._table, len(self._table), openmp.this_thread.may_start_team, ctypes.byref(position)):
            error, message = self.codes[position.value].failures[failed - 1]
            raise error(message)
