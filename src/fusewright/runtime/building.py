"""Compiles kernels on all cores, while planning goes on and earlier kernels run."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

from fusewright.ir.code import KernelCode
from fusewright.ir.target import Target
from fusewright.runtime.memory import Device
from fusewright.system import forks, progress

T = TypeVar("T")
#: The back end, the named target if the binary is for saving, the target, and the source.
_Key: TypeAlias = tuple[str, str | None, Target, str]
#: The builds that have begun. One is dropped when its binary is taken, or when nothing else refers to it.
_begun: weakref.WeakValueDictionary[_Key, Future[bytes]] = weakref.WeakValueDictionary()
_pool = ThreadPoolExecutor(os.cpu_count(), "fusewright")


@forks.in_child
def _forget() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "fusewright")
    _begun.clear()


def in_background(work: Callable[[], T]) -> Future[T]:
    try:
        return _pool.submit(work)
    except RuntimeError:  # the interpreter is ending, and starts no thread
        future = Future[T]()
        future.set_result(work())
        return future


def _submitted(code: KernelCode, device: Device, name: str | None) -> Future[bytes]:
    backend, shown = device.backend, contextlib.ExitStack()
    shown.enter_context(progress.working(kernels=1))

    def build() -> bytes:
        with shown:
            return backend.build(code, name)

    future = in_background(build)
    future.add_done_callback(lambda _: shown.close())  # if it is cancelled
    return future


def _may_succeed(build: Future[bytes]) -> bool:
    """A failed build is tried again, since the cause may have passed, as when Ctrl-C reached the compiler."""
    return not build.done() or not (build.cancelled() or build.exception())


def begin(codes: Iterable[KernelCode], device: Device, name: str | None = None) -> dict[_Key, Future[bytes]]:
    """Starts to build each distinct kernel. Keep the result until `binaries` is called, or the work may be lost."""
    found = {}
    for code in codes:
        key = device.kind, name, code.target, code.source
        build = _begun.get(key)
        found[key] = _begun[key] = build if build and _may_succeed(build) else _submitted(code, device, name)
    return found


def binaries(codes: Iterable[KernelCode], device: Device, name: str | None = None) -> dict[str, bytes]:
    """The kernels' binaries by source: for this machine, or for the target of this name in the device's back end."""
    codes, builds = list(codes), {}
    try:
        while True:
            builds = begin(codes, device, name)
            with contextlib.suppress(CancelledError):  # by another thread's interrupt
                return {source: build.result() for (*_, source), build in builds.items()}
    except KeyboardInterrupt:  # or Python would not exit until all that is queued was built
        for reference in _begun.valuerefs():
            if queued := reference():
                queued.cancel()
        raise
    finally:
        for key in builds:
            _begun.pop(key, None)
