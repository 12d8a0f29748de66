"""Kernels are compiled on all cores, while planning goes on and earlier kernels run."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from fusewright.ir.kernel import KernelCode
from fusewright.ir.target import Target
from fusewright.runtime import cpu, emulator, nvrtc, progress
from fusewright.runtime.memory import Device

#: Builds, by the device's kind, the target and the source, until someone takes the binary or no one holds them.
_begun: weakref.WeakValueDictionary[tuple[str, Target, str], Future[bytes]] = weakref.WeakValueDictionary()
_pool = ThreadPoolExecutor(os.cpu_count(), "fusewright")


def _forget() -> None:
    """The threads did not come along."""
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "fusewright")
    _begun.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def _submitted(code: KernelCode, device: Device) -> Future[bytes]:
    shown = contextlib.ExitStack()
    shown.enter_context(progress.working(kernels=1))

    def build() -> bytes:
        with shown:
            return {"cuda": nvrtc.build, "cpu": cpu.build, "emulator": emulator.build}[device.kind](code)

    try:
        return _pool.submit(build)
    except RuntimeError:  # the interpreter is ending, and starts no thread
        done = Future[bytes]()
        done.set_result(build())
        return done


def begin(codes: Iterable[KernelCode], device: Device) -> dict[tuple[str, Target, str], Future[bytes]]:
    """Repeated kernels are built once. Keep the result until the binaries are wanted."""
    found = {}
    for code in codes:
        key = device.kind, code.target, code.source
        found[key] = _begun[key] = _begun.get(key) or _submitted(code, device)
    return found


def binaries(codes: Iterable[KernelCode], device: Device) -> dict[str, bytes]:
    """By source."""
    builds = begin(codes, device)
    try:
        return {source: build.result() for (*_, source), build in builds.items()}
    finally:
        for key in builds:
            _begun.pop(key, None)
