"""The pointwise nodes. Each converts its operands to its compute type, and they broadcast as in NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from fusewright.cudnn.enums import comparison_mode, data_type
from fusewright.cudnn.formats import converted
from fusewright.cudnn.registry import NOT_SET, F, node
from fusewright.cudnn.translate import Call, Output
from fusewright.ir import dtypes as dt
from fusewright.ops import casts, nn, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array

COMPARISONS: dict[comparison_mode, Callable[[Any, Any], Any]] = {
    comparison_mode.CMP_EQ: operator.eq,
    comparison_mode.CMP_NEQ: operator.ne,
    comparison_mode.CMP_GT: operator.gt,
    comparison_mode.CMP_GE: operator.ge,
    comparison_mode.CMP_LT: operator.lt,
    comparison_mode.CMP_LE: operator.le,
}


def laid_out(call: Call, result: Array) -> Output | Array:
    """Gives the strides of the last operand with the result's dim. If none has it, a real output needs the user's."""
    if call.scoring:
        return result
    operands = [ref.index for ref in call.operation.operands]
    for tensor in reversed(operands):
        if views.same_extents(call.form(tensor).dim, result.extents):
            return call.like(result, tensor)
    return call.like(result, operands[0]) if call.attrs(call.output()).is_virtual else Output(result, None)


def _pointwise(formula: F, name: str | None = None) -> F:
    @node("::OUT_0", names=[name or formula.__name__], is_pointwise=True)
    @functools.wraps(formula)
    def computed(call: Call, **given: Any) -> Output | Array:
        # A comparison may be given BOOLEAN for its compute type, and must still see its operands' values.
        for key, x in given.items():
            if isinstance(x, Array):
                given[key] = casts.widen(x) if call.dtype is dt.bool_ or key == "mask" else converted(x, call.dtype)
        return laid_out(call, formula(**given))

    return formula


@node("::OUT_0", is_pointwise=True)
def gen_index(call: Call, input: Array, axis: int) -> Output | Array:
    """Each element's coordinate along the axis."""
    return laid_out(call, call.coordinate(input, axis))


@_pointwise
def div(a: Array, b: Array) -> Any:
    """a / b. An integer quotient is truncated towards zero."""
    return a / b if a.dtype.kind not in "iu" else (a - el.fmod(a, b)) // b


@_pointwise
def relu(
    input: Array, negative_slope: float | None = None, lower_clip: float | None = None, upper_clip: float | None = None
) -> Any:
    """Clamps to the clips, and adds negative_slope * (input - lower_clip) below the lower one."""
    x, lower = input, lower_clip or 0
    if x.dtype.kind != "f" and (negative_slope or lower or upper_clip is not None):
        x = casts.convert(x, dt.float64)
    kept = el.clip(x, lower, upper_clip)
    return el.where(x < lower, lower + (x - lower) * negative_slope, kept) if negative_slope else kept


@_pointwise
def leaky_relu(input: Array, negative_slope: float) -> Any:
    return relu(input, negative_slope)


@_pointwise
def relu_backward(
    loss: Array,
    input: Array,
    negative_slope: float | None = None,
    lower_clip: float | None = None,
    upper_clip: float | None = None,
) -> Any:
    passed = loss if upper_clip is None else el.where(input >= upper_clip, 0, loss)
    return el.where(input > (lower_clip or 0), passed, loss * negative_slope if negative_slope else 0)


@_pointwise
def leaky_relu_backward(loss: Array, input: Array, negative_slope: float) -> Any:
    return nn.leaky_relu_backward(loss, input, negative_slope)


@_pointwise
def swish(input: Array, swish_beta: float | None = None) -> Any:
    """input * sigmoid(swish_beta * input). swish_beta is 1 by default."""
    return nn.silu(input) if swish_beta is None else input * nn.sigmoid(input * swish_beta)


@_pointwise
def swish_backward(
    loss: Array, input: Array, compute_data_type: data_type = NOT_SET, swish_beta: float | None = None
) -> Any:
    return nn.silu_backward(loss, input if swish_beta is None else input * swish_beta)


def _unary(op: Callable[[Array], Any]) -> Callable[..., Any]:
    return lambda input: op(input)


def _comparing(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda input, comparison: op(input, comparison)


def _ignoring_nan(extreme: Callable[[Array, Array], Any], a: Array, b: Array) -> Any:
    """As C's fmax and fmin, it gives the other operand where one is NaN."""
    if a.dtype.kind == "f":
        a = el.where(el.isnan(a), b, a)
    if b.dtype.kind == "f":
        b = el.where(el.isnan(b), a, b)
    return extreme(a, b)


def _is_set(mask: Array) -> Any:
    """cuDNN truncates a mask of floats to integers."""
    return abs(mask) >= 1 if mask.dtype.kind == "f" else casts.convert(mask, dt.bool_)


_SAME_NAMES = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "logical_not", "reciprocal", "rsqrt", "sin", "sqrt")
#: A backward node's input is the forward node's.
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(el, name)) for name in (*_SAME_NAMES, "tan", "tanh")},
    **{name: _unary(getattr(nn, name)) for name in ("elu", "gelu", "sigmoid", "softplus")},
    **{mode.name.lower(): _comparing(op) for mode, op in COMPARISONS.items()},
    "identity": lambda input: input,
    "neg": lambda input: -input,
    "gelu_approx_tanh": lambda input: nn.gelu(input, approximate="tanh"),
    "add": lambda a, b: a + b,
    "add_square": lambda a, b: a + b * b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "bias": lambda input, bias: input + bias,
    "scale": lambda input, scale: input * scale,
    "max": lambda input0, input1: _ignoring_nan(el.maximum, input0, input1),
    "min": lambda input0, input1: _ignoring_nan(el.minimum, input0, input1),
    "mod": lambda input0, input1: el.fmod(input0, input1),
    "pow": lambda input0, input1: input0**input1,
    "logical_and": lambda a, b: el.logical_and(a, b),
    "logical_or": lambda a, b: el.logical_or(a, b),
    "binary_select": lambda input0, input1, mask: el.where(_is_set(mask), input0, input1),
    "elu_backward": lambda loss, input: el.where(input > 0, loss, loss * el.exp(input)),
    "gelu_backward": lambda loss, input: nn.gelu_backward(loss, input),
    "gelu_approx_tanh_backward": lambda loss, input: nn.gelu_backward(loss, input, approximate="tanh"),
    "sigmoid_backward": lambda loss, input: loss * nn.sigmoid(input) * nn.sigmoid(-input),
    "softplus_backward": lambda loss, input: loss * nn.sigmoid(input),
    "tanh_backward": lambda loss, input: loss * (1 - el.square(el.tanh(input))),
}
for _name, _formula in _FORMULAS.items():
    _pointwise(_formula, _name)
