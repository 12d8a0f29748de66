"""Kernels are compiled on all cores, while planning goes on and earlier kernels run."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor

from fusewright.backends import emulator
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda import nvrtc
from fusewright.ir.code import KernelCode
from fusewright.ir.target import Target
from fusewright.runtime.memory import Device
from fusewright.system import forks, progress

#: Builds, by the device's kind, the target and the source, until someone takes the binary or no one holds them.
_begun: weakref.WeakValueDictionary[tuple[str, Target, str], Future[bytes]] = weakref.WeakValueDictionary()
_pool = ThreadPoolExecutor(os.cpu_count(), "fusewright")


@forks.in_child
def _forget() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "fusewright")
    _begun.clear()


def has_compiler(device: Device) -> bool:
    return nvrtc.is_usable() if device.kind == "cuda" else compiler.compiler() is not None


def _submitted(code: KernelCode, device: Device) -> Future[bytes]:
    shown = contextlib.ExitStack()
    shown.enter_context(progress.working(kernels=1))

    def build() -> bytes:
        with shown:
            return {"cuda": nvrtc.build, "cpu": compiler.build, "emulator": emulator.build}[device.kind](code)

    try:
        future = _pool.submit(build)
    except RuntimeError:  # the interpreter is ending, and starts no thread
        future = Future[bytes]()
        future.set_result(build())
    future.add_done_callback(lambda _: shown.close())  # if it is cancelled
    return future


def _may_succeed(build: Future[bytes]) -> bool:
    """A failure may have been that of the moment, as when Ctrl-C reached the compiler."""
    return not build.done() or not (build.cancelled() or build.exception())


def begin(codes: Iterable[KernelCode], device: Device) -> dict[tuple[str, Target, str], Future[bytes]]:
    """Repeated kernels are built once. Keep the result until the binaries are wanted."""
    found = {}
    for code in codes:
        key = device.kind, code.target, code.source
        build = _begun.get(key)
        found[key] = _begun[key] = build if build and _may_succeed(build) else _submitted(code, device)
    return found


def binaries(codes: Iterable[KernelCode], device: Device) -> dict[str, bytes]:
    """By source."""
    codes, builds = list(codes), {}
    try:
        while True:
            builds = begin(codes, device)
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
