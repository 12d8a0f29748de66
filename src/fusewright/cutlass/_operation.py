"""What `construct` returns: a snapshot of a plan's settings, and the compiled function for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.api.function import Function
from fusewright.cutlass import _arguments
from fusewright.cutlass._elements import DTYPES, Elements
from fusewright.cutlass._translate import Linear, Visited
from fusewright.cutlass.epilogue import identity
from fusewright.cutlass.epilogue._visitor import Visitor
from fusewright.cutlass.library import ConvKind, DataType
from fusewright.ir.errors import ArgumentError, FusewrightError
from fusewright.system.bounded import BoundedCache

#: The arguments of one call of the compiled function. The first is A.
Call = tuple[Any, ...]

#: How many of a grouped GEMM's problems are remembered as valid.
_MOST_VALIDATED = 4096


@functools.lru_cache(maxsize=256)
def _compiled(translation: Linear | Visited) -> Function:
    """Plans with equal settings share one function, and so its kernels."""
    return Function(translation)


@dataclass(frozen=True)
class Operation:
    _plan: str  # the name of its class
    _kind: ConvKind | None
    _elements: Elements
    _activation: Callable[..., Any] = identity
    _slopes: tuple[float, ...] = ()
    _visitor: Visitor | None = None

    @property
    def rt_module(self) -> Operation:
        return self

    def emit(self) -> str:
        """Python source that makes the plan again. There is no kernel source until the arrays are known."""
        arguments = [] if self._kind is None else [f"kind={self._kind.name.lower()!r}"]
        arguments += [f"element_{name}={element}" for name, element in self._elements._asdict().items()]
        lines = [f"from fusewright.cutlass import DataType, {self._plan}, Tensor, emit, epilogue", ""]
        lines += [f"plan = {self._plan}(", *(f"    {argument}," for argument in arguments), ")"]
        if self._visitor is not None:
            lines.append(f"plan.epilogue_visitor = {self._visitor!r}")
        elif self._activation is not identity:
            slopes = "".join(f" {x!r}" if math.isfinite(x) else f" float('{x}')" for x in self._slopes)
            lines.append(f"plan.activation = ({self._activation.__name__!r},{slopes})")
        return "\n".join(lines) + "\n"

    @functools.cached_property
    def _function(self) -> Function:
        if self._visitor is not None:
            return _compiled(Visited(self._elements, self._visitor))
        return _compiled(Linear(self._kind, self._elements, self._activation))

    @functools.cached_property
    def _is_integral(self) -> bool:
        return all(DTYPES[element].kind != "f" for element in (self._elements.A, self._elements.B, self._elements.D))

    def _linear(self, A: Any, B: Any, C: Any, D: Any, alpha: Any, beta: Any, *geometry: Any) -> Call:
        """The compiled function's arguments for a linear epilogue. D is not checked here, nor is C if beta is 0."""
        alpha, beta = float(_arguments.number("alpha", alpha)), float(_arguments.number("beta", beta))
        if self._is_integral and all(x.is_integer() and abs(x) < 2**31 for x in (alpha, beta)):
            alpha, beta = int(alpha), int(beta)  # so that sums beyond float32's 24 bits stay exact
            alpha = None if (alpha, beta) == (1, 0) else alpha
        if beta and self._elements.C is DataType.void:
            raise ArgumentError(f"beta is {beta}, but the plan's C is void. Pass beta=0, or give C an element type.")
        A, B, C = _arguments.array("A", A), _arguments.array("B", B), _arguments.array("C", C) if beta else None
        if geometry:
            orders = {_arguments.framework(x) != "PyTorch" for x in (A, B, C, D) if not isinstance(x, tuple | None)}
            if len(orders) > 1:
                raise ArgumentError("PyTorch's tensors have shapes NCHW, and other arrays NHWC. Pass one kind.")
            geometry += tuple(orders)
        return A, B, C, D, alpha, beta, self._slopes, *geometry

    @functools.cached_property
    def _validated(self) -> BoundedCache[object, None]:
        return BoundedCache(_MOST_VALIDATED)

    def _validate(self, calls: Sequence[Call]) -> None:
        """Plans every call, so that a bad one is refused before any writes. Planning is slow, so passes are cached."""
        for position, call in enumerate(calls):
            key = tuple(x if x is None else _arguments.identity(x) for x in call[:4])
            if key not in self._validated:
                try:
                    self._function.plan(*call)
                except FusewrightError as error:
                    raise type(error)(f"in problem {position}, {error}") from None
                self._validated.store(key, None)

    def _launch(self, calls: Sequence[Call], sync: bool, print_module: bool, stream: Any) -> _arguments.Arguments:
        for call in calls:
            if print_module:
                print(*(kernel.source for kernel in self._function.plan(*call).kernels), sep="\n")
            if stream is None:
                self._function(*call)
            else:
                with _arguments.on_stream(stream, call[0]):
                    self._function(*call)
        arguments = _arguments.Arguments(*(call[0] for call in calls))
        if sync:
            arguments.sync()
        return arguments

    def _grouped(self, A: Any, B: Any, C: Any, D: Any, alpha: Any, beta: Any) -> list[Call]:
        """The arguments of each problem of a grouped GEMM. C and D may be None."""
        lists = {"A": A, "B": B} | {name: items for name, items in (("C", C), ("D", D)) if items is not None}
        for name, items in lists.items():
            if not isinstance(items, list | tuple) or len(items) != len(A):
                raise ArgumentError(f"{name} must be a list with one array for each problem.")
        nothing = [None] * len(A)
        outputs = nothing if D is None else [_arguments.array("D", x) for x in D]
        return [self._linear(*arrays, alpha, beta) for arrays in zip(A, B, C or nothing, outputs, strict=True)]
