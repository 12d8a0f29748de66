"""The graph's node methods. A node only records how `ops` computes it; the planner fuses across nodes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.cudnn import enums
from fusewright.cudnn.enums import data_type
from fusewright.cudnn.tensors import tensor
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ops import casts, nn, views
from fusewright.ops import elementwise as ew
from fusewright.ops.array import Array
from fusewright.ops.creation import iota

#: The parameters of pointwise nodes that are numbers; all others are tensors.
_NUMBERS = ("negative_slope", "lower_clip", "upper_clip", "swish_beta", "axis")


@dataclass(frozen=True)
class GraphNode:
    """`compute` takes the inputs by name, in the compute type, and gives one array for each output."""

    kind: str
    name: str
    compute_type: data_type
    inputs: Mapping[str, tensor]
    outputs: tuple[tensor, ...]
    compute: Callable[..., Sequence[Array]]


def _pointwise(formula: Callable[..., Any]) -> Any:
    """A node method with the formula's parameters, and compute_data_type and name where cuDNN has them."""
    own = list(inspect.signature(formula).parameters.values())
    first, last = (
        [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in own if (p.kind is p.KEYWORD_ONLY) == late]
        for late in (False, True)
    )

    def parameter(name: str, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    signature = inspect.Signature(
        [parameter("self"), *first, parameter("compute_data_type", data_type.NOT_SET), *last, parameter("name", "")]
    )

    class Method:
        def __set_name__(self, owner: type, kind: str) -> None:
            def method(*args: Any, **kwargs: Any) -> tensor:
                bound = signature.bind(*args, **kwargs)
                bound.apply_defaults()
                given = bound.arguments
                graph: Nodes = given.pop("self")
                name, compute_type = given.pop("name"), given.pop("compute_data_type")
                numbers = {key: given.pop(key) for key in _NUMBERS if key in given}
                return graph._add(kind, name, compute_type, given, ["OUT_0"], lambda **x: [formula(**x, **numbers)])[0]

            method.__name__, method.__qualname__ = kind, f"pygraph.{kind}"
            method.__signature__ = signature  # type: ignore[attr-defined]
            setattr(owner, kind, method)

    return Method()


def _relu(x: Array, slope: float | None, lower: float | None, upper: float | None) -> Any:
    lower = lower or 0
    kept = ew.clip(x, lower, upper)
    return ew.where(x < lower, lower + (x - lower) * slope, kept) if slope else kept


def _relu_backward(loss: Array, x: Array, slope: float | None, lower: float | None, upper: float | None) -> Any:
    passed = loss if upper is None else ew.where(x >= upper, 0, loss)
    return ew.where(x > (lower or 0), passed, loss * slope if slope else 0)


def _gated_slope(x: Array, gate: Any, gate_slope: Any) -> Any:
    """The derivative of x * sigmoid(gate)."""
    opened = nn.sigmoid(gate)
    return opened + x * gate_slope * opened * (1 - opened)


def _gelu_slope(x: Array) -> Any:
    return 0.5 * (1 + ew.erf(x * math.sqrt(0.5))) + x * ew.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


def _gelu_tanh_slope(x: Array) -> Any:
    cubic = nn.GELU_CUBIC * x * x
    return _gated_slope(x, nn.GELU_SCALE * x * (1 + cubic), nn.GELU_SCALE * (1 + 3 * cubic))


def _beta(given: float | None) -> float:
    return 1.0 if given is None else given


def _index(x: Array, axis: int) -> Array:
    if not 0 <= axis < x.ndim:
        raise ShapeError(f"axis {axis} is out of range for {x.ndim} dimensions.")
    return iota(x.extents, axis)


def _layernorm(input: Array, scale: Array, epsilon: Array, bias: Array | None = None) -> Sequence[Array]:
    for name, operand in (("scale", scale), ("bias", bias)):
        if operand is not None and operand.ndim != input.ndim:
            raise ShapeError(f"{name} has {operand.ndim} dimensions, and must have the input's {input.ndim}.")
    if epsilon.size != 1:
        raise ShapeError(f"epsilon must have one element, got dimensions {list(epsilon.shape)}.")
    axes = [axis for axis, length in enumerate(scale.extents) if length != 1]
    y, mean, inverse = nn.normalize(casts.widen(input), axes, scale, bias, views.reshaped(epsilon, ()), center=True)
    if y.extents != input.extents:
        raise ShapeError(f"scale and bias must broadcast to the input's dimensions {list(input.shape)}.")
    return y, mean, inverse  # type: ignore[return-value]


class Nodes:
    def __init__(self) -> None:
        self._nodes: list[GraphNode] = []
        self._tensors: dict[tensor, None] = {}

    def _add(
        self,
        kind: str,
        name: str,
        compute_type: Any,
        inputs: Mapping[str, Any],
        suffixes: Sequence[str],
        compute: Callable[..., Sequence[Array]],
    ) -> tuple[tensor, ...]:
        for parameter, value in inputs.items():
            if not isinstance(value, tensor) or value not in self._tensors:
                raise ArgumentError(
                    f"{kind}'s {parameter} must be a tensor of this graph, got {value!r}. Make one with graph.tensor()."
                )
        name = name or str(len(self._nodes))
        outputs = tuple(tensor().set_name(f"{name}::{suffix}").set_is_virtual(True) for suffix in suffixes)
        self._nodes.append(GraphNode(kind, name, enums.as_data_type(compute_type), inputs, outputs, compute))
        self._tensors |= dict.fromkeys(outputs)
        return outputs

    def layernorm(
        self,
        norm_forward_phase: enums.norm_forward_phase,
        input: tensor,
        scale: tensor,
        bias: tensor,
        epsilon: tensor,
        compute_data_type: data_type = data_type.NOT_SET,
        name: str = "",
    ) -> list[tensor | None]:
        """Y, mean and inverse variance, over the axes where scale's length is not 1. INFERENCE gives only Y."""
        phases = enums.norm_forward_phase
        if norm_forward_phase not in (phases.INFERENCE, phases.TRAINING):
            raise ArgumentError(f"layernorm's phase must be INFERENCE or TRAINING, got {norm_forward_phase}.")
        suffixes = ["Y", "MEAN", "INV_VARIANCE"] if norm_forward_phase is phases.TRAINING else ["Y"]
        inputs = {"input": input, "scale": scale, "epsilon": epsilon} | ({} if bias is None else {"bias": bias})
        return [*self._add("layernorm", name, compute_data_type, inputs, suffixes, _layernorm), None, None][:3]

    add = _pointwise(lambda a, b: a + b)
    add_square = _pointwise(lambda a, b: a + b * b)
    sub = _pointwise(lambda a, b: a - b)
    mul = _pointwise(lambda a, b: a * b)
    div = _pointwise(lambda a, b: a / b)
    bias = _pointwise(lambda input, bias: input + bias)
    scale = _pointwise(lambda input, scale: input * scale)
    max = _pointwise(lambda input0, input1: ew.maximum(input0, input1))
    min = _pointwise(lambda input0, input1: ew.minimum(input0, input1))
    mod = _pointwise(lambda input0, input1: ew.fmod(input0, input1))
    pow = _pointwise(lambda input0, input1: input0**input1)

    identity = _pointwise(lambda input: input)
    abs = _pointwise(lambda input: ew.abs(input))
    neg = _pointwise(lambda input: -input)
    ceil = _pointwise(lambda input: ew.ceil(input))
    floor = _pointwise(lambda input: ew.floor(input))
    reciprocal = _pointwise(lambda input: ew.reciprocal(input))
    sqrt = _pointwise(lambda input: ew.sqrt(input))
    rsqrt = _pointwise(lambda input: ew.rsqrt(input))
    exp = _pointwise(lambda input: ew.exp(input))
    log = _pointwise(lambda input: ew.log(input))
    erf = _pointwise(lambda input: ew.erf(input))
    sin = _pointwise(lambda input: ew.sin(input))
    cos = _pointwise(lambda input: ew.cos(input))
    tan = _pointwise(lambda input: ew.tan(input))
    gen_index = _pointwise(lambda input, axis: _index(input, axis))

    cmp_eq = _pointwise(lambda input, comparison: input == comparison)
    cmp_neq = _pointwise(lambda input, comparison: input != comparison)
    cmp_gt = _pointwise(lambda input, comparison: input > comparison)
    cmp_ge = _pointwise(lambda input, comparison: input >= comparison)
    cmp_lt = _pointwise(lambda input, comparison: input < comparison)
    cmp_le = _pointwise(lambda input, comparison: input <= comparison)
    logical_and = _pointwise(lambda a, b: ew.logical_and(a, b))
    logical_or = _pointwise(lambda a, b: ew.logical_or(a, b))
    logical_not = _pointwise(lambda input: ew.logical_not(input))
    binary_select = _pointwise(lambda input0, input1, mask: ew.where(mask != 0, input0, input1))

    relu = _pointwise(
        lambda input, negative_slope=None, lower_clip=None, upper_clip=None: _relu(
            input, negative_slope, lower_clip, upper_clip
        )
    )
    leaky_relu = _pointwise(lambda input, negative_slope: _relu(input, negative_slope, None, None))
    elu = _pointwise(lambda input: nn.elu(input))
    gelu = _pointwise(lambda input: nn.gelu(input))
    gelu_approx_tanh = _pointwise(lambda input: nn.gelu(input, approximate="tanh"))
    sigmoid = _pointwise(lambda input: nn.sigmoid(input))
    softplus = _pointwise(lambda input: nn.softplus(input))
    swish = _pointwise(lambda input, swish_beta=None: input * nn.sigmoid(input * _beta(swish_beta)))
    tanh = _pointwise(lambda input: ew.tanh(input))

    # Each backward node takes the forward node's input.
    relu_backward = _pointwise(
        lambda loss, input, negative_slope=None, lower_clip=None, upper_clip=None: _relu_backward(
            loss, input, negative_slope, lower_clip, upper_clip
        )
    )
    leaky_relu_backward = _pointwise(
        lambda loss, input, negative_slope: _relu_backward(loss, input, negative_slope, None, None)
    )
    elu_backward = _pointwise(lambda loss, input: ew.where(input > 0, loss, loss * ew.exp(input)))
    gelu_backward = _pointwise(lambda loss, input: loss * _gelu_slope(input))
    gelu_approx_tanh_backward = _pointwise(lambda loss, input: loss * _gelu_tanh_slope(input))
    sigmoid_backward = _pointwise(lambda loss, input: loss * nn.sigmoid(input) * nn.sigmoid(-input))
    softplus_backward = _pointwise(lambda loss, input: loss * nn.sigmoid(input))
    swish_backward = _pointwise(
        lambda loss, input, *, swish_beta=None: loss * _gated_slope(input, input * _beta(swish_beta), _beta(swish_beta))
    )
    tanh_backward = _pointwise(lambda loss, input: loss * (1 - ew.square(ew.tanh(input))))
