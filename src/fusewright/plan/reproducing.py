"""FUSEWRIGHT_CHECK=1: checks a plan's first run, and saves a mismatch as a script that needs only fusewright."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusewright.backends.interface import GPU_BACKENDS
from fusewright.explain.summary import PlanSummary
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ArgumentError, MismatchError
from fusewright.plan.checking import Witness
from fusewright.plan.saved import files
from fusewright.plan.saved.entries import Build, Entry, Weight
from fusewright.runtime import memory
from fusewright.runtime.adapters import TensorView, adapter_for
from fusewright.runtime.adapters.device import placed
from fusewright.runtime.executable import Empty, Run
from fusewright.runtime.memory import Device, Layout, concrete, find_device

_SCRIPT = '''
"""Runs the same kernels on the same values, and raises fw.MismatchError if they still differ from the reference."""

from pathlib import Path

from fusewright.plan.reproducing import replay

replay(Path(__file__).with_name("mismatch.zip"))
'''


def checked_at_first(plan: PlanSummary, passed: set[Device], bound: dict[str, Any], device: Device, run: Run) -> Run:
    """Checks each run until one has passed on the device. A run that a GPU graph captures cannot be checked."""

    def checked(pointers: Sequence[int], numbers: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...] | None:
        if device in passed or device.is_capturing(stream):
            return run(pointers, numbers, empty, stream)
        if (symbols := plan._executable.with_numbers(bound, numbers)) is None:
            return None
        witness = Witness(plan, symbols, device, pointers)
        if obstacle := witness.obstacle():
            warnings.warn(f"fusewright did not check a plan: {obstacle}.", RuntimeWarning, stacklevel=2)
        if obstacle or (expected := witness.expected()) is None:
            return run(pointers, numbers, empty, stream)
        try:
            results = witness.verified(expected, run, numbers, empty, stream)
        except MismatchError as mismatch:
            raise MismatchError(f"{mismatch} {_recorded(witness, str(mismatch))}") from None
        passed.add(device)
        return results

    return checked


def _recorded(witness: Witness, complaint: str) -> str:
    """Writes the script in a private folder, since its data are the user's, and says where.

    In the file, the call's symbols are constants and its inputs are weights.
    """
    plan, executable = witness.plan, witness.plan._executable
    defined = executable.guards.definitions
    executable = executable.with_constants({k: x for k, x in witness.symbols.items() if k not in defined})
    inputs = []
    for position, buffer in enumerate(plan._graph.inputs):
        layout = concrete(buffer, witness.symbols, witness.device)
        image = memory.image(layout, witness.inputs[position]).data if position in witness.inputs else None
        inputs.append(Weight(layout.dtype, layout.shape, layout.strides, image))
    build = Build("", plan._target, plan.kernels, executable, {})
    entry = Entry("mismatch", {"graph": plan._graph, "device": witness.device.kind}, inputs, [build])
    try:
        folder = Path(tempfile.mkdtemp(prefix="fusewright-mismatch-"))
        files.write(folder / "mismatch.zip", "mismatch", [entry])
        heading = "".join(f"# {ascii(line)[1:-1]}\n" for line in ("fusewright found:", complaint, repr(plan)))
        (folder / "reproduce.py").write_text(heading + _SCRIPT)
    except (OSError, ArgumentError) as error:
        return f"No script to reproduce it could be written: {error}"
    return f"To reproduce it, run {folder / 'reproduce.py'}"


def replay(path: str | os.PathLike[str]) -> None:
    with files.reading(path, "mismatch") as (entry,):
        (build,), kind = entry.builds, entry.details["device"]
        plan = PlanSummary(build.kernels, entry.details["graph"], build.target, build.executable)
    print(plan)
    device = find_device(kind) if kind in GPU_BACKENDS else Device(kind)
    tensor_views: list[TensorView] = []  # they keep the memory alive

    def address(image: bytes | memoryview | None, layout: Layout) -> int:
        array = placed(image, layout)
        tensor_views.append(adapter_for(array).borrow(array))  # type: ignore[union-attr]
        return tensor_views[-1][1]

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
        return object(), address(None, Layout(dtype, shape, strides, device, VECTOR_BYTES))

    symbols = build.executable.match({}) or {}
    inputs = zip(entry.weights, plan._graph.inputs, strict=True)
    pointers = [0 if x.image is None else address(x.image, concrete(buffer, symbols, device)) for x, buffer in inputs]
    witness = Witness(plan, symbols, device, pointers)
    witness.verified(witness.expected() or (), build.executable.load(device)(symbols), (), empty, 0)
    print("The kernels agree with the reference here.")
