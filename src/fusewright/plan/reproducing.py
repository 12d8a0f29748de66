"""A mismatch as a script that needs none of the program that met it, nor its framework."""

from __future__ import annotations

import math
import os
import tempfile
from pathlib import Path
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ArgumentError
from fusewright.plan.checking import Witness
from fusewright.plan.plan import Plan
from fusewright.plan.saved import archive
from fusewright.runtime import memory
from fusewright.runtime.adapters import TensorView, adapter_for
from fusewright.runtime.adapters.device import placed
from fusewright.runtime.memory import Device, Layout, concrete, find_device

_SCRIPT = '''
"""Runs the same kernels on the same values, and raises fw.MismatchError if they still differ from the reference."""

from pathlib import Path

from fusewright.plan.reproducing import replay

replay(Path(__file__).with_name("mismatch.zip"))
'''


def recorded(witness: Witness, complaint: str) -> str:
    """Writes the script in a private folder, since its data are the user's. Says where."""
    plan, writer = witness.plan, archive.Writer()
    images = {at: writer.add("arrays", memory.image(witness.layouts[at], x)) for at, x in witness.inputs.items()}
    symbols = {name: value for name, value in witness.symbols.items() if isinstance(value, int | float)}
    content = plan.kernels, plan._graph, plan._target, plan._executable, symbols, witness.device.kind, images
    try:
        folder = Path(tempfile.mkdtemp(prefix="fusewright-mismatch-"))
        writer.write(folder / "mismatch.zip", "mismatch", content)
        heading = "".join(f"# {ascii(line)[1:-1]}\n" for line in ("fusewright found:", complaint, repr(plan)))
        (folder / "reproduce.py").write_text(heading + _SCRIPT)
    except (OSError, ArgumentError) as error:
        return f"No script to reproduce it could be written: {error}"
    return f"To reproduce it, run {folder / 'reproduce.py'}"


def replay(path: str | os.PathLike[str]) -> None:
    with archive.reading(path, "mismatch") as ((*parts, symbols, kind, names), members):
        plan, images = Plan(*parts), {at: members[name] for at, name in names.items()}
    print(plan)
    device = find_device("cuda") if kind == "cuda" else Device(kind)
    tensor_views: list[TensorView] = []  # which keep the memory

    def address(image: bytes, layout: Layout) -> int:
        array = placed(image, layout)
        tensor_views.append(adapter_for(array).borrow(array))  # type: ignore[union-attr]
        return tensor_views[-1][1]

    def empty(shape: tuple[int, ...], _: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
        size = math.prod(shape) * dtype.itemsize
        return object(), address(bytes(size), Layout(dt.uint8, (size,), (1,), device, VECTOR_BYTES))

    symbols = plan._executable.match(symbols) or {}
    inputs = enumerate(concrete(buffer, symbols, device) for buffer in plan._graph.inputs)
    witness = Witness(plan, symbols, device, [address(images[at], x) if at in images else 0 for at, x in inputs])
    run, numbers = plan._executable.load(device)(symbols), [symbols[x] for x in plan._executable.signature.numbers]
    witness.verified(witness.expected() or (), run, numbers, empty, 0)
    print("The kernels agree with the reference here.")
