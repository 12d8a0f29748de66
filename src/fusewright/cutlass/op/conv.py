"""Convolution and its two gradients."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from fusewright.cutlass._arguments import Arguments, array
from fusewright.cutlass._hints import Hint, check_split_k, member
from fusewright.cutlass.library import ConvKind, IteratorAlgorithm
from fusewright.cutlass.op._plan import Plan
from fusewright.cutlass.shape import Conv2DProblemSize

__all__ = ["Conv2d", "Conv2dDgrad", "Conv2dFprop", "Conv2dWgrad"]


class Conv2d(Plan):
    """D = activation(alpha * conv(A, B) + beta * C). PyTorch's tensors have shapes NCHW, and other arrays NHWC.

    A, B and D are the input, the weight and the output for "fprop". For "dgrad" and "wgrad", A is the output's
    gradient, D is the input's or the weight's, and B is the other of those two.
    """

    iterator_algorithm = Hint(IteratorAlgorithm)
    swizzling_stride = Hint(operator.index, 1)

    _name = "Conv2d"

    def __init__(
        self,
        kind: str | ConvKind = "fprop",
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        element: Any = None,
        element_A: Any = None,
        element_B: Any = None,
        element_C: Any = None,
        element_D: Any = None,
        element_accumulator: Any = None,
        cc: int | None = None,
        kernel_cc: int | None = None,
    ) -> None:
        elements = element_A, element_B, element_C, element_D, element_accumulator
        super().__init__(member(ConvKind, kind), (A, B, C, D, alpha, beta), elements, element, cc)

    @property
    def conv_kind(self) -> ConvKind | None:
        return self._operation._kind

    def run(
        self,
        A: Any = None,
        B: Any = None,
        C: Any = None,
        D: Any = None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        dilation: Sequence[int] = (1, 1),
        alpha: float | None = None,
        beta: float | None = None,
        split_k: tuple[Any, int] = ("serial", 1),
        sync: bool = True,
        print_module: bool = False,
        stream: Any = None,
    ) -> Arguments:
        """Runs the convolution. Arguments that are left out take the constructor's values."""
        check_split_k(split_k)
        A, B, C, D, alpha, beta = self._operands(A, B, C, D, alpha, beta)
        call = self._operation._linear(A, B, C, array("D", D), alpha, beta, stride, padding, dilation)
        return self._operation._launch([call], sync, print_module, stream)

    @staticmethod
    def output_size(
        input_size: Sequence[int],
        weight_size: Sequence[int],
        padding: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
    ) -> tuple[int, int, int, int]:
        """N, P, Q, K from N, H, W, C and K, R, S, C."""
        sizes: list[Any] = [*input_size, *weight_size, *padding, *stride, *dilation]
        problem = Conv2DProblemSize(*sizes)
        return problem.N, problem.P, problem.Q, problem.K


class _Named(Conv2d):
    """A convolution of one kind, whose A, B and D can also be passed by role, such as `weight`."""

    _kind: ConvKind
    _roles: tuple[str, str, str]

    def _renamed(self, options: dict[str, Any]) -> dict[str, Any]:
        for role, letter in zip(self._roles, "ABD", strict=True):
            for prefix in ("", "element_"):
                if prefix + role in options and prefix + letter not in options:
                    options[prefix + letter] = options.pop(prefix + role)
        return options

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(self._kind, *args, **self._renamed(options))

    def run(self, *args: Any, **options: Any) -> Arguments:
        """The order of the arguments is that of `Conv2d.run`."""
        return super().run(*args, **self._renamed(options))


class Conv2dFprop(_Named):
    _kind, _roles = ConvKind.Fprop, ("input", "weight", "output")


class Conv2dDgrad(_Named):
    _kind, _roles = ConvKind.Dgrad, ("grad_output", "weight", "grad_input")


class Conv2dWgrad(_Named):
    _kind, _roles = ConvKind.Wgrad, ("grad_output", "input", "grad_weight")
