"""`F.grid_sample` and `F.affine_grid`. The gradient of the sampled tensor is a scatter, in a fixed order."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fusewright.ops import casts, indexing, scatter, views
from fusewright.ops import elementwise as el
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, zeros
from fusewright.ops.elementwise import add, floor, fma, where
from fusewright.torch.lowering.bands import as_position, positions, spread, stored
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers
from fusewright.torch.lowering.resize import CUBIC, cubic_weights

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
#: A position from which no tap reaches the tensor.
_OUTSIDE = -8.0
_LONGEST = 2**23


class _Tap(NamedTuple):
    """One of the elements that a point reads along an axis. `slope` is its weight's derivative by the grid."""

    place: Array
    inside: Any
    weight: Any
    slope: Any


def _cubic_slopes(fraction: Array) -> list[Array]:
    def near(x: Array) -> Array:
        return (x * (3 * (CUBIC + 2)) - 2 * (CUBIC + 3)) * x

    def far(x: Array) -> Array:
        return (x * (3 * CUBIC) - 10 * CUBIC) * x + 8 * CUBIC

    return [far(fraction + 1), near(fraction), -near(1 - fraction), -far(2 - fraction)]


class _Sampling(NamedTuple):
    mode: int
    padding: int
    aligns_corners: bool
    skips_nan: bool  # whether a point that is not finite counts as outside

    def _padded(self, at: Array, length: Any) -> tuple[Array, Any]:
        """Where the padding maps a position, and the derivative of that. A NaN goes to the first element."""
        slope: Any = 1
        if self.padding == _ZEROS:
            return at, slope
        if self.padding == _REFLECTION and length > 1:
            edge, span = (0, length - 1) if self.aligns_corners else (-0.5, length)
            distance = abs(at - edge)
            within = fma(floor(distance / (2 * span)), -2 * span, distance)
            goes_back = within >= span
            slope = where(goes_back != (at < edge), -1, 1)
            at = where(goes_back, 2 * span - within, within) + edge
        return where(at > 0, el.minimum(at, length - 1), 0), where((at > 0) & (at < length - 1), slope, 0)

    def _tap(self, at: Array, length: Any, weight: Any, slope: Any) -> _Tap:
        inside = (at >= 0) & (at < length)
        return _Tap(as_position(where(inside, at, 0)), inside, weight, slope)

    def taps(self, point: Array, length: Any) -> list[_Tap]:
        """Along one axis, for coordinates that run from -1 to 1."""
        scale = casts.convert((length - 1 if self.aligns_corners else length) / 2, point.dtype)
        at = (point + 1) * scale if self.aligns_corners else fma(point + 1, scale, -0.5)
        if self.mode == _BICUBIC:  # the padding applies to each tap, and not to the point
            whole = floor(at)
            places = [self._padded(whole + offset, length)[0] for offset in range(-1, 3)]
            if self.padding == _REFLECTION:  # which takes too much code to repeat for each of 16 loads
                places = list(views.unstack(stored(views.stack(places))))
            factors = zip(places, cubic_weights(at - whole), _cubic_slopes(at - whole), strict=True)
            return [self._tap(place, length, weight, slope * scale) for place, weight, slope in factors]
        at, slope = self._padded(at, length)
        if self.skips_nan and self.padding == _ZEROS:
            at = where(el.isfinite(at), at, _OUTSIDE)
        if self.mode == _NEAREST:
            return [self._tap(el.round(at), length, 1, 0)]
        whole, slope = floor(at), scale * slope
        return [self._tap(whole, length, whole + 1 - at, -slope), self._tap(whole + 1, length, at - whole, slope)]


def _taps_by_axis(op: Op, x: Array, grid: Array, mode: int, padding: int, aligns_corners: bool) -> list[list[_Tap]]:
    """The taps of each of x's spatial axes. They have the output's shape, with 1 for its channels."""
    rank = x.ndim - 2
    if x.dtype.kind != "f" or not all(0 < length <= _LONGEST for length in x.shape[2:]):
        raise Unsupported(f"it samples integers, an empty axis, or one of more than {_LONGEST} elements.")
    sampling = _Sampling(mode, padding, aligns_corners, skips_nan=op.on_gpu or rank == 3)
    points = views.unstack(grid[:, None], axis=-1)[::-1]
    return [sampling.taps(point, length) for point, length in zip(points, x.shape[2:], strict=True)]


def _all_inside(taps: Sequence[_Tap]) -> Result:
    return functools.reduce(el.logical_and, (tap.inside for tap in taps))


def _coordinates(shape: Sequence[Any], taps: Sequence[_Tap]) -> list[Array]:
    return [iota(shape, 0), iota(shape, 1), *(views.expanded(tap.place, shape) for tap in taps)]


def _corners(x: Array, axes: Sequence[Sequence[_Tap]]) -> Iterator[tuple[Sequence[_Tap], Array]]:
    """Each combination of the axes' taps, with the elements there, which are zeros outside x."""
    shape = (*x.extents[:2], *axes[0][0].place.extents[2:])
    for taps in itertools.product(*axes):
        yield taps, where(_all_inside(taps), indexing.gather(x, _coordinates(shape, taps), shape), 0)


@lowers("grid_sampler_2d", "grid_sampler_3d", widens=True)
def _grid_sample(op: Op, x: Array, grid: Array, *options: Any) -> Result:
    corners = _corners(x, _taps_by_axis(op, x, grid, *options))
    return functools.reduce(add, (values * math.prod(tap.weight for tap in taps) for taps, values in corners))


def _along_new_axis(taps: Sequence[_Tap], axis: int, rank: int) -> _Tap:
    """An axis's taps as one, laid along `axis` among `rank` new axes. It is stored, since all channels read it."""
    turn = spread(positions(len(taps)), axis, rank)

    def chosen(field: Callable[[_Tap], Any]) -> Any:
        *others, last = (x[(..., *[None] * rank)] if isinstance(x, Array) else x for x in map(field, taps))
        for position, other in enumerate(others):
            last = where(turn == position, other, last)
        return last

    place, weight = stored(chosen(lambda tap: where(tap.inside, tap.place, -1))), chosen(lambda tap: tap.weight)
    return _Tap(el.maximum(place, 0), place >= 0, stored(weight) if len(taps) > 1 else weight, None)


def _input_gradient(g: Array, x: Array, axes: Sequence[Sequence[_Tap]]) -> Array:
    taps = [_along_new_axis(each, axis, len(axes)) for axis, each in enumerate(axes)]
    terms = g[(..., *[None] * len(axes))] * math.prod(tap.weight for tap in taps)
    to_elements = scatter.at(_coordinates(terms.extents, taps), _all_inside(taps))
    return to_elements(zeros(x.extents, dtype=g.dtype), terms, "add")


def _grid_gradient(g: Array, x: Array, axes: Sequence[Sequence[_Tap]]) -> Array:
    corners, gradients = list(_corners(x, axes)), []
    for axis in reversed(range(len(axes))):
        terms = (
            values * math.prod(tap.slope if other == axis else tap.weight for other, tap in enumerate(taps))
            for taps, values in corners
        )
        gradients.append(reduce.sum(g * functools.reduce(add, terms), 1))
    return views.stack(gradients, axis=-1)


@lowers("grid_sampler_2d_backward", "grid_sampler_3d_backward", widens=True)
def _grid_sample_backward(op: Op, g: Array, x: Array, grid: Array, mode: int, *options: Any) -> Result:
    axes = _taps_by_axis(op, x, grid, mode, *options[:2])
    return _input_gradient(g, x, axes), zeros(grid.extents) if mode == _NEAREST else _grid_gradient(g, x, axes)


#: On a GPU, eager calls cuDNN for these options.
_OF_CUDNN = (_BILINEAR, _ZEROS, True)
lowers("cudnn_grid_sampler", widens=True)(lambda op, x, grid: _grid_sample(op, x, grid, *_OF_CUDNN))
lowers("cudnn_grid_sampler_backward", widens=True)(
    lambda op, x, grid, g: _grid_sample_backward(op, g, x, grid, *_OF_CUDNN)
)


@lowers("affine_grid_generator")
def _affine_grid(op: Op, theta: Array, size: Sequence[Any], aligns_corners: bool) -> Result:
    rank, matrices = len(size) - 2, casts.widen(theta)
    *columns, total = (x[(slice(None), *[None] * rank)] for x in views.unstack(matrices, axis=2))
    for axis, (length, column) in enumerate(zip(size[2:], reversed(columns), strict=True), 1):
        doubled = casts.convert(2 * positions(length) - (length - 1), matrices.dtype)
        centres = doubled / (max(length - 1, 1) if aligns_corners else length)
        total = fma(spread(casts.widen(casts.convert(centres, op.dtype)), axis, rank + 2), column, total)
    return total
