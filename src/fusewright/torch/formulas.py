"""Python functions that compute PyTorch's symbolic sizes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter


def function_of(symbols: Sequence[Any], expression: Any) -> Callable[..., Any]:
    """A function of the symbols' values. Its attribute `formula` has both arguments, so that it can be saved."""
    text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    function: Callable[..., Any] = eval(text, {"math": math, "torch": torch})
    vars(function)["formula"] = tuple(symbols), expression
    return function
