"""A plan as a module, whose `run` returns new arrays."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusewright.cutlass._arguments import array
from fusewright.cutlass._hints import check_split_k
from fusewright.cutlass._operation import Operation
from fusewright.cutlass.epilogue._visitor import Visitor, bound
from fusewright.cutlass.library import ConvKind
from fusewright.ir.errors import ArgumentError

__all__ = ["pytorch"]

#: File systems allow 255 bytes, and the cached bytecode's name has a suffix.
_LONGEST_NAME = 200


def _gemm(op: Operation, A: Any, B: Any, C: Any = None, alpha: float = 1.0, beta: float = 0.0) -> Any:
    if op._plan == "GroupedGemm":
        return [op._function(*call) for call in op._grouped(A, B, C, None, alpha, beta)]
    return op._function(*op._linear(A, B, C, None, alpha, beta))


def _traced_gemm(op: Operation, visitor: Visitor, A: Any, B: Any, /, *args: Any, **kwargs: Any) -> Any:
    values = visitor._gather(bound(visitor._inputs, args, kwargs), with_outputs=False)
    results = op._function(array("A", A), array("B", B), *values)
    return results if len(results) > 1 else results[0]


def _convolution(
    op: Operation,
    result_size: Sequence[int],
    A: Any,
    B: Any,
    C: Any = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    alpha: float = 1.0,
    beta: float = 0.0,
    split_k_mode: str = "serial",
    split_k_slices: int = 1,
) -> Any:
    check_split_k((split_k_mode, split_k_slices))
    return op._function(*op._linear(A, B, C, tuple(result_size), alpha, beta, stride, padding, dilation))


def pytorch(
    op: Operation, name: str, cc: int | None = None, jit: bool = False, sourcedir: str | os.PathLike[str] = ""
) -> types.ModuleType | None:
    """With `jit`, returns the module. Without it, writes the module to `name`.py in `sourcedir`."""
    if not isinstance(op, Operation):
        raise ArgumentError(f"op must come from a plan's construct(), got {type(op).__name__}.")
    if not (isinstance(name, str) and name.isidentifier()):
        raise ArgumentError(f"a module's name must be an identifier, got {name!r}.")
    if not jit:
        if (size := len(name.encode())) > _LONGEST_NAME:
            raise ArgumentError(f"a file's name has at most {_LONGEST_NAME} bytes, got {size}. Choose a shorter one.")
        Path(sourcedir).mkdir(parents=True, exist_ok=True)
        source = f"{op.emit()}run = emit.pytorch(plan.construct(), {name!r}, jit=True).run\n"
        Path(sourcedir, f"{name}.py").write_text(source, encoding="utf-8")
        return None
    if op._visitor is not None:
        run = functools.partial(_traced_gemm, op, op._visitor)
    elif op._kind is None:
        run = functools.partial(_gemm, op)
    elif op._kind is ConvKind.Fprop:  # only a gradient needs the size of its result
        run = functools.partial(_convolution, op, ())
    else:
        run = functools.partial(_convolution, op)
    module = types.ModuleType(name)
    vars(module)["run"] = run
    return module
