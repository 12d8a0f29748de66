"""What an epilogue may call. Each is one of our ops, so it takes real arrays as well as traced ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.ops import elementwise, nn, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.pointwise import FLOATING, composite

__all__ = [
    "exp", "gelu", "get_activations", "hardswish", "identity", "leaky_relu", "max", "maximum", "minimum",
    "multiply_add", "permute", "relu", "reshape", "sigmoid", "silu", "sum", "tanh",
]  # fmt: skip

exp, maximum, minimum, tanh = elementwise.exp, elementwise.maximum, elementwise.minimum, elementwise.tanh
gelu, relu, sigmoid, silu = nn.gelu, nn.relu, nn.sigmoid, nn.silu


class Reduction(NamedTuple):
    reduce: Callable[..., Array]  # the op, which can keep its axes
    join: Callable[..., Array]  # combines the result with what the output held before


def identity(x: Any) -> Any:
    return x


def leaky_relu(x: Any, leaky_alpha: float = 0.2) -> Any:
    return nn.leaky_relu(x, leaky_alpha)


@composite(FLOATING)
def hardswish(x: Array, /) -> Array:
    result: Array = x * elementwise.clip(x + 3, 0, 6) / 6
    return result


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    return x * y + z


def permute(x: Any, indices: Sequence[int]) -> Any:
    return views.permute_dims(x, indices)


def reshape(x: Any, new_shape: Sequence[int]) -> Any:
    return views.reshape(x, new_shape)


def sum(x: Any, dim: Sequence[int]) -> Any:
    return reductions.sum(x, dim)


def max(x: Any, dim: Sequence[int]) -> Any:
    return reductions.max(x, dim)


def get_activations() -> list[Callable[..., Any]]:
    return [gelu, hardswish, identity, leaky_relu, relu, sigmoid, silu, tanh]


_OTHERS: list[Callable[..., Any]] = [exp, maximum, minimum, multiply_add, permute, reshape, sum, max]
BY_NAME = {function.__name__: function for function in get_activations() + _OTHERS}
REDUCTIONS: dict[Callable[..., Any], Reduction] = {
    sum: Reduction(reductions.sum, elementwise.add),
    max: Reduction(reductions.max, elementwise.maximum),
}
#: The parameters that take literals, not values.
OPTIONS = ("indices", "new_shape", "dim")
