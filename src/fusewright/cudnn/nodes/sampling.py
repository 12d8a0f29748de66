"""Random numbers, pooling and resampling."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from fusewright.cudnn import enums
from fusewright.cudnn.enums import resample_mode, rng_distribution
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.nodes.operands import one_number, require_bounded_steps
from fusewright.cudnn.registry import node
from fusewright.cudnn.translate import Call, Output, channels_last
from fusewright.ir import dtypes as dt
from fusewright.ops import casts, number, random, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.elementwise import where
from fusewright.ops.trace import guards
from fusewright.ops.windows import Taps, taps_of

#: 2**64 over the golden ratio, whose multiples lie far apart.
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_INTERPOLATING = resample_mode.BILINEAR, resample_mode.NEAREST
#: The limit on the common denominator of an axis's fractions. Coordinates are multiplied by it, and must fit int64.
_FINEST = 2**24
_Rationals = list[int | Fraction]


def random_key(seed: Array | int, offset: Array | int) -> Array:
    """The Philox key for a seed and an offset."""
    parts = []
    for name, x in (("seed", seed), ("offset", offset)):
        if isinstance(x, Array) and x.dtype.kind not in "iu":
            raise GraphError(f"{name} must be an integer, got {x.dtype}.")
        value = one_number(name, x) if isinstance(x, Array) else x
        parts.append(casts.convert(casts.convert(value, dt.int64), dt.uint64))
    key: Array = parts[0] + parts[1] * _GOLDEN_RATIO
    return key


@node("::Y")
def rng(
    call: Call,
    seed: Array | int,
    offset: Array | int = 0,
    distribution: rng_distribution = rng_distribution.UNIFORM,
    bernoulli_probability: float | None = None,
    dim: list[int] = [],  # noqa: B006
    stride: list[int] = [],  # noqa: B006
) -> Output | Array:
    """Uniform in [0, 1), standard normal, or 1 with a probability and else 0. The same seed and offset repeat."""
    shape, key = views.as_extents(dim) if dim else call.output_dim(), random_key(seed, offset)
    if stride and len(stride) != len(shape):
        raise GraphError(f"stride {list(stride)} must have an item for each of {len(shape)} axes.")

    def uniform(key: Array) -> Any:
        return casts.convert(random.random_bits(key, shape) >> 8, dt.float32) * 2.0**-24

    if distribution is rng_distribution.BERNOULLI:
        if bernoulli_probability is None or not 0 <= bernoulli_probability <= 1:
            raise GraphError(f"bernoulli_probability must lie in [0, 1], got {bernoulli_probability}.")
        y = uniform(key) < bernoulli_probability
    elif distribution is rng_distribution.NORMAL:  # by Box and Muller's method
        y = el.sqrt(-2 * el.log(1 - uniform(key))) * el.cos(uniform(~key) * (2 * math.pi))
    else:
        y = uniform(key)
        # Rounding must not reach 1.
        if (dtype := call.format(call.output()).dtype).kind == "f":
            y = el.minimum(y, 1 - casts.finfo(dtype).eps / 2)
    return Output(y, tuple(stride)) if stride else y


def _index_unless_asked(given: Mapping[str, Any]) -> list[str]:
    return [] if given["generate_index"] and given["mode"] is resample_mode.MAXPOOL else ["::Index"]


def _padded(taps: Taps, x: Array, places: Sequence[Array], mode: enums.padding_mode) -> tuple[Array, Array]:
    """The value at these places, and whether they lie inside the image."""
    inside = functools.reduce(operator.and_, ((at >= 0) & (at < n) for at, n in zip(places, x.shape[2:], strict=True)))
    fill = {enums.padding_mode.ZERO_PAD: 0, enums.padding_mode.NEG_INF_PAD: -math.inf}.get(mode)
    return taps.read(x, places) if fill is None else where(inside, taps.read(x, places), fill), inside


def _pooled(
    x: Array, lengths: Sequence[int], axes: Sequence[Sequence[int]], mode: resample_mode, padding: Any
) -> list[Array]:
    windows = [window for window, *_ in axes]
    taps, values, insides, numbers = taps_of(x, lengths, windows), [], [], []
    for offsets in taps.offsets:
        places = [
            own * step - before + tap for own, tap, (_, step, before) in zip(taps.own, offsets, axes, strict=True)
        ]
        value, inside = _padded(taps, x, places, padding)
        values.append(where(inside, value, 0) if mode is resample_mode.AVGPOOL_EXCLUDE_PADDING else value)
        insides.append(casts.convert(inside, x.dtype))
        numbers.append(sum(tap * math.prod(windows[axis + 1 :]) for axis, tap in enumerate(offsets)))
    if mode is not resample_mode.MAXPOOL:
        count = taps.fold(el.add, insides) if mode is resample_mode.AVGPOOL_EXCLUDE_PADDING else math.prod(windows)
        return [taps.result(taps.fold(el.add, values) / count)]
    maximum = taps.fold(el.maximum, values)
    found = [
        where((value == maximum) | el.isnan(value), casts.convert(at, dt.int32), math.prod(windows))
        for value, at in zip(values, numbers, strict=True)
    ]
    return [taps.result(maximum), taps.result(taps.fold(el.minimum, found))]


def _interpolated(
    x: Array, lengths: Sequence[int], axes: Sequence[Sequence[Fraction]], mode: resample_mode, padding: Any
) -> Array:
    """Samples the image at the middle of each window. NEAREST breaks a tie towards the lower index."""
    is_linear = mode is resample_mode.BILINEAR
    taps, lows, shares = taps_of(x, lengths, [1 + is_linear] * len(axes)), [], []
    for own, (window, step, before, _) in zip(taps.own, axes, strict=True):
        start = (window - 1) / 2 - before
        unit = 2 * math.lcm(step.denominator, start.denominator)
        at = casts.convert(own, dt.int64) * int(step * unit) + int(start * unit) + (0 if is_linear else unit // 2 - 1)
        lows.append(at // unit)
        shares.append(casts.convert(at % unit, x.dtype) / unit)
    terms = []
    for offsets in taps.offsets:
        value, _ = _padded(taps, x, [low + tap for low, tap in zip(lows, offsets, strict=True)], padding)
        weight: Any = math.prod(share if tap else 1 - share for share, tap in zip(shares, offsets, strict=True))
        terms.append(where(weight == 0, 0, value * weight) if is_linear else value)
    return taps.fold(el.add, terms)


@node("::Y", "::Index", omitted=_index_unless_asked)
def resample(
    call: Call,
    input: Array,
    mode: resample_mode,
    window: _Rationals,
    stride: _Rationals,
    pre_padding: _Rationals = [],  # noqa: B006
    post_padding: _Rationals = [],  # noqa: B006
    padding_mode: enums.padding_mode | None = None,
    generate_index: bool = False,
) -> list[Output]:
    """Pools or interpolates an image [N, C, ...]. Only interpolation takes fractions.

    By default the padding is -inf for a maximum, 0 for an average, and else the edge's value. A maximum's index is the
    number of the first greatest element in its window, in row-major order.
    """
    count, paddings = input.ndim - 2, enums.padding_mode
    given = [window, stride, pre_padding or [0] * count, post_padding or [0] * count]
    if not 1 <= count <= 3 or any(len(items) != count for items in given):
        raise GraphError(f"it takes 1 to 3 spatial axes, and an item of each list for each; it has {count}.")
    if min([*window, *stride]) <= 0 or min([*given[2], *given[3]]) < 0:
        raise GraphError("windows and strides must be positive, and paddings must not be negative.")
    require_bounded_steps(window=window, stride=stride, pre_padding=pre_padding, post_padding=post_padding)
    axes, lengths = [[Fraction(item) for item in axis] for axis in zip(*given, strict=True)], []
    for extent, (size, step, before, after) in zip(input.extents[2:], axes, strict=True):
        unit = math.lcm(size.denominator, step.denominator, before.denominator, after.denominator)
        if unit > _FINEST:
            raise cudnnGraphNotSupportedError(
                f"an axis's fractions need the denominator {unit}, which exceeds {_FINEST}. Use limit_denominator()."
            )
        slack = extent * unit + int((before + after - size) * unit)
        if extent == 0 or not guards().at_most(0, slack) or (unit > 1 and mode not in _INTERPOLATING):
            raise GraphError("each window must fit the padded image, and pooling takes no fractions.")
        lengths.append(number.wrap(guards().extent(guards().resolve(slack) // int(step * unit) + 1)))
    x = call.wide(input)
    if mode in _INTERPOLATING:
        padding = padding_mode or paddings.EDGE_VAL_PAD
        return [channels_last(_interpolated(x, lengths, axes, mode, padding))]
    padding = padding_mode or (paddings.NEG_INF_PAD if mode is resample_mode.MAXPOOL else paddings.ZERO_PAD)
    if call.operation.outputs[1] is not None and math.prod(window) - 1 > call.format(call.output(1)).greatest:
        raise GraphError(f"the index's data type cannot count a window's {math.prod(window)} elements. Use INT32.")
    return [channels_last(y) for y in _pooled(x, lengths, [list(map(int, axis[:3])) for axis in axes], mode, padding)]
