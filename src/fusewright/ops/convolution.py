"""Convolution and its two gradients. The three share one description, and each is a derivative of the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import CONV_ARGUMENTS, Conv, Convolution
from fusewright.ops import linalg, number, views
from fusewright.ops.array import Array, described
from fusewright.ops.creation import zeros
from fusewright.ops.trace import guards, operation

__all__ = ["conv", "conv_data_gradient", "conv_weight_gradient"]


class ConvOptions(NamedTuple):
    """The keyword arguments of `conv`, which its gradients take too."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1
    channels_last: bool = False
    dtype: Any = None
    tf32: bool = False


def _convolved(spec: Convolution, given: dict[str, Array], shape: Sequence[Index]) -> Array:
    a, b = (given[name] for name in CONV_ARGUMENTS[spec.makes])
    dtype = dt.accumulator_dtype(a.dtype)
    if 0 in (*a.extents, *b.extents, *shape):
        return zeros(shape, dtype=dtype)
    return Array(Conv((a.node, b.node), tuple(shape), dtype, spec))


def pulled(spec: Convolution, g: Array, a: Array, b: Array) -> list[Array]:
    """The cotangents of the primitive's operands."""
    given = dict(zip((spec.makes, *CONV_ARGUMENTS[spec.makes]), linalg.for_gradients(g, a, b), strict=True))
    return [_convolved(spec._replace(makes=name), given, given[name].extents) for name in CONV_ARGUMENTS[spec.makes]]


def _int_option(name: str, value: Any, least: int) -> int:
    found = guards().fix(number.as_index(value, name))
    if found < least:
        raise ArgumentError(f"a convolution's {name} must be at least {least}, got {found}.")
    return found


def _for_each_axis(name: str, value: Any, count: int) -> list[Any]:
    items = list(value) if isinstance(value, tuple | list) else [value] * count
    if len(items) != count:
        raise ArgumentError(f"{name} has {len(items)} items for {count} spatial axes. Give one for each, or an int.")
    return items


def _paddings(padding: Any, lengths: Sequence[Index], reaches: Sequence[int], strides: Sequence[int]) -> list[Any]:
    """The padding before and after each spatial axis."""
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ArgumentError(
                f"padding must be 'valid', 'same', an int, or one or two for each axis; got {padding!r}."
            )
        lasts = (guards().fix((n - 1) % stride) for n, stride in zip(lengths, strides, strict=True))
        totals = [max(0, reach - 1 - last) for reach, last in zip(reaches, lasts, strict=True)]
        return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals]
    items = _for_each_axis("padding", padding, len(lengths))
    pairs = [item if isinstance(item, tuple | list) else (item, item) for item in items]
    if any(len(pair) != 2 for pair in pairs):
        raise ArgumentError("an axis's padding is an int, or a pair of them: before and after.")
    return [tuple(_int_option("padding", side, 0) for side in pair) for pair in pairs]


def _spec_and_shape(
    makes: str, x: Sequence[Index], w: Sequence[Index], options: ConvOptions, tf32: bool
) -> tuple[Convolution, tuple[Index, ...]]:
    """The convolution's spec and its output's shape. Channels are the second axis of each shape."""
    count, groups = len(x) - 2, _int_option("groups", options.groups, 1)
    strides = tuple(_int_option("stride", item, 1) for item in _for_each_axis("stride", options.stride, count))
    dilations = tuple(_int_option("dilation", item, 1) for item in _for_each_axis("dilation", options.dilation, count))
    if not guards().equal(x[1], w[1] * groups):
        raise ShapeError(
            f"the input has {guards().shown(x[1])} channels, and each filter {guards().shown(w[1])}. "
            f"The input's must be the filter's times the number of groups, which is {groups} here."
        )
    if not guards().equal(w[0], guards().quotient(w[0], groups) * groups):
        raise ShapeError(f"groups={groups} must divide the weight's {guards().shown(w[0])} filters evenly.")
    reaches = [(guards().fix(taps) - 1) * dilation + 1 for taps, dilation in zip(w[2:], dilations, strict=True)]
    paddings = _paddings(options.padding, x[2:], reaches, strides)
    slack = [n + sum(pair) - reach for n, pair, reach in zip(x[2:], paddings, reaches, strict=True)]
    if 0 in w[2:] or not all(guards().at_most(0, room) for room in slack):
        raise ShapeError(
            f"a filter that spans {tuple(reaches)} does not fit an input of {described(x[2:])} with padding "
            f"{paddings}, or has no elements. Pad more, or use a smaller filter."
        )
    places = [
        guards().extent(guards().resolve(room) // stride + 1) for room, stride in zip(slack, strides, strict=True)
    ]
    spec = Convolution(makes, strides, tuple(before for before, _ in paddings), dilations, groups, tf32)
    return spec, tuple(map(guards().resolve, (x[0], w[0], *places)))


def _convolution(makes: str, a: Any, b: Any, shape: Any, options: ConvOptions) -> Array:
    given = dict(zip(CONV_ARGUMENTS[makes], linalg.promoted("conv", a, b), strict=True))
    shapes = {name: x.extents for name, x in given.items()}
    if makes != "output":
        shapes[makes] = views.as_extents(shape)
    if {len(lengths) for lengths in shapes.values()} not in ({3}, {4}, {5}):
        found = ", ".join(f"{name} {described(lengths)}" for name, lengths in shapes.items())
        raise ShapeError(
            f"a convolution's arrays all have a batch or filter axis, channels, and 1 to 3 more; got {found}."
        )
    if options.channels_last:
        given = {name: views.moveaxis(x, -1, 1) for name, x in given.items()}
        shapes = {name: (lengths[0], lengths[-1], *lengths[1:-1]) for name, lengths in shapes.items()}
    operand = given[CONV_ARGUMENTS[makes][0]].dtype
    tf32 = linalg.uses_tf32("conv", options.tf32, operand)
    spec, output = _spec_and_shape(makes, shapes["input"], shapes["weight"], options, tf32)
    if not views.same_extents(shapes.setdefault("output", output), output):
        raise ShapeError(
            f"the convolution's output has batch, channels and spatial sizes {described(output)}, but its gradient has "
            f"{described(shapes['output'])}. Give the forward convolution's shapes and options."
        )
    accumulator = _convolved(spec, given, tuple(map(guards().resolve, shapes[makes])))
    if options.channels_last:
        accumulator = views.moveaxis(accumulator, 1, -1)
    return linalg.rounded(accumulator, operand, options.dtype)


@operation
def conv(
    x: Any,
    weight: Any,
    /,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
    dtype: Any = None,
    tf32: bool = False,
) -> Array:
    """The cross-correlation of x [N, C, ...] with weight [K, C / groups, ...], over 1 to 3 axes.

    `padding` is "valid", "same", an int, or for each axis an int or a pair. With `channels_last`, C is the last
    axis of every array. Dtypes are those of `matmul`.
    """
    options = ConvOptions(stride, padding, dilation, groups, channels_last, dtype, tf32)
    return _convolution("output", x, weight, None, options)


@operation
def conv_data_gradient(
    gradient: Any,
    weight: Any,
    /,
    shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
    dtype: Any = None,
    tf32: bool = False,
) -> Array:
    """The gradient of `conv`'s input of this shape, given `conv`'s options. It is also the transposed convolution."""
    options = ConvOptions(stride, padding, dilation, groups, channels_last, dtype, tf32)
    return _convolution("input", gradient, weight, shape, options)


@operation
def conv_weight_gradient(
    gradient: Any,
    x: Any,
    /,
    shape: Any,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    channels_last: bool = False,
    dtype: Any = None,
    tf32: bool = False,
) -> Array:
    """The gradient of `conv`'s weight of this shape, given `conv`'s options."""
    options = ConvOptions(stride, padding, dilation, groups, channels_last, dtype, tf32)
    return _convolution("weight", gradient, x, shape, options)
