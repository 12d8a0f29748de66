"""The GEMM plans."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.cutlass._arguments import Arguments, array
from fusewright.cutlass._grouped import joined
from fusewright.cutlass._hints import Hint, member
from fusewright.cutlass.library import LayoutType, SwizzlingFunctor
from fusewright.cutlass.op._plan import Plan
from fusewright.ir.errors import ArgumentError, FusewrightError

__all__ = ["Gemm", "GroupedGemm"]


class _GemmPlan(Plan):
    swizzling_functor = Hint(SwizzlingFunctor, SwizzlingFunctor.Identity1)

    def __init__(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        element_accumulator: Any = None,
        element: Any = None,
        layout: LayoutType | None = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        layout_A: LayoutType | None = None,
        layout_B: LayoutType | None = None,
        layout_C: LayoutType | None = None,
        cc: int | None = None,
        kernel_cc: int | None = None,
    ) -> None:
        for hint in filter(None, (layout, layout_A, layout_B, layout_C)):
            member(LayoutType, hint)
        elements = element_A, element_B, element_C, element_D, element_accumulator
        super().__init__(None, (A, B, C, D, alpha, beta), elements, element, cc)


class Gemm(_GemmPlan):
    """D = activation(alpha * A @ B + beta * C), or a traced epilogue of A @ B. Leading axes are a batch."""

    _name = "Gemm"

    def run(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float | None = None,
        beta: float | None = None,
        sync: bool = True,
        print_module: bool = False,
        visitor_args: Mapping[str, Any] | None = None,
        stream: Any = None,
    ) -> Arguments:
        """Omitted arguments take the constructor's values. A visitor uses C and D if `visitor_args` lacks them."""
        A, B, C, D, alpha, beta = self._operands(A, B, C, D, alpha, beta)
        operation = self._operation
        if operation._visitor is not None:
            given = {"C": C, "D": D, **(visitor_args or {})}
            call = array("A", A), array("B", B), *operation._visitor._gather(given, with_outputs=True)
        elif visitor_args:
            raise ArgumentError("visitor_args were given, but the plan has no visitor. Set its epilogue_visitor first.")
        else:
            call = operation._linear(A, B, C, array("D", D), alpha, beta)
        return operation._launch([call], sync, print_module, stream)


class GroupedGemm(_GemmPlan):
    """Independent matmuls of any shapes. A mixture of experts' are one kernel, and others run one after another."""

    _name = "GroupedGemm"

    def run(
        self,
        A: Sequence[Any],
        B: Sequence[Any],
        C: Sequence[Any] | None,
        D: Sequence[Any],
        alpha: float | None = None,
        beta: float | None = None,
        sync: bool = True,
        print_module: bool = False,
        stream: Any = None,
    ) -> Arguments:
        if D is None:
            raise ArgumentError("D must be a list with one array for each problem.")
        calls = self._operation._grouped(A, B, C, D, *self._operands(A, B, C, D, alpha, beta)[4:])
        if call := joined(calls):
            with contextlib.suppress(FusewrightError):  # nothing is written, and each problem is then checked alone
                return self._operation._launch([call], sync, print_module, stream)
        self._operation._validate(calls)
        return self._operation._launch(calls, sync, print_module, stream)
