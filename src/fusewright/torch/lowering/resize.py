"""The ops behind `F.interpolate`. Each resizes one axis after another.

An output is a weighted sum of a few consecutive inputs. An input's gradient is then a weighted sum over a few
consecutive outputs, so the backward pass is a gather too, and needs neither atomics nor a sort.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ops import casts, number, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.elementwise import add, ceil, clip, floor, fma, maximum, minimum, sin, where
from fusewright.torch.lowering.bands import MOST_UNROLLED, as_position, picked, positions, spread, stored, summed
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers

#: One kernel reads at most this many elements for each result. With more, it stores an axis's result first.
_MOST_READS, _MOST_CPU_READS = 25, 3
#: Up to this length, float32 holds every position and every half of one.
_LONGEST = 2**22
#: A bound on the error of a position that is computed in float32, relative to the axis's length.
_ROUNDING = 2.0**-20


def _index(x: Array, last: Any) -> Array:
    """x, rounded down to an index from 0 to `last`."""
    return as_position(clip(floor(x), 0, last))


def _count_above(reach: Any) -> int:
    """The least whole number above `reach`. A plan for dynamic sizes serves the others that need about as many."""
    count: int = math.floor(number.hint(reach)) + 1
    if count > MOST_UNROLLED and isinstance(reach, number.Number):
        count = -(-count // MOST_UNROLLED) * MOST_UNROLLED
    is_guarded = count // 2 - 1 <= reach < count
    assert is_guarded
    return count


def cubic_near(x: Array, a: float) -> Array:
    """Keys' cubic convolution kernel, at a distance of up to 1."""
    return fma(fma(x, a + 2, -(a + 3)) * x, x, 1)


def cubic_far(x: Array, a: float) -> Array:
    """The same kernel, at a distance from 1 to 2."""
    return fma(fma(fma(x, a, -5 * a), x, 8 * a), x, -4 * a)


#: The parameter of that kernel in PyTorch's bicubic modes. With antialiasing it is Pillow's.
CUBIC, _PILLOW_CUBIC = -0.75, -0.5


def cubic_weights(fraction: Array) -> list[Array]:
    """The weights of the four elements around a position that lies `fraction` past the second."""
    rest = 1 - fraction
    return [
        cubic_far(fraction + 1, CUBIC), cubic_near(fraction, CUBIC), cubic_near(rest, CUBIC), cubic_far(rest + 1, CUBIC)
    ]  # fmt: skip


@dataclass(frozen=True)
class _Axis:
    """The resizing of one axis from `old` to `new` elements. `factor` is the caller's scale factor, if it counts."""

    old: Any
    new: Any
    factor: Any
    aligns_corners: bool
    dtype: DType
    on_gpu: bool

    @property
    def ratio(self) -> tuple[Any, Any]:
        """The distance between two outputs, measured in inputs, as a numerator and a denominator."""
        if self.aligns_corners:
            return (self.old - 1, self.new - 1) if self.new > 1 else (0, 1)
        return (1 / self.factor, 1) if self.factor else (self.old, self.new)

    @property
    def step(self) -> Array:
        """That distance, rounded as eager rounds it."""
        above, below = self.ratio
        return casts.convert(above / below, self.dtype)

    @functools.cached_property
    def repeats(self) -> int | None:
        """How many outputs there are for each input, if that is a power of two. Every position is then exact."""
        times = number.hint(self.new) // number.hint(self.old)
        is_whole = times.bit_count() == 1 and not self.aligns_corners and self.new == times * self.old
        return times if is_whole and (not self.factor or self.factor == times) else None

    @property
    def support(self) -> Any:
        """How far from an output's centre the inputs that it reads can lie."""
        raise NotImplementedError

    @property
    def taps(self) -> int:
        """How many inputs an output reads."""
        return int(2 * self.support)

    def resized(self, x: Array, axis: int) -> Array:
        raise NotImplementedError

    def weight(self, output: Array, source: Array) -> Array:
        """The share of an input in an output."""
        raise NotImplementedError

    def real(self, x: Any) -> Array:
        return casts.convert(x, self.dtype)

    def table(self, x: Array) -> Array:
        """Positions or weights along the axis. A CPU loads them, since it would compute them again for every row."""
        return x if self.on_gpu else stored(x)

    def require_one_meaning(self) -> None:
        if max(self.old, self.new) > _LONGEST:
            raise Unsupported(f"an axis has more than {_LONGEST} elements.")
        if self.factor and self.new > self.old * self.factor * (1 + _ROUNDING):
            raise Unsupported("its output is larger than its scale factor says.")
        if self.factor and self.new == self.old and self.factor != 1:
            raise Unsupported("its scale factor leaves a length unchanged, and only some of eager's kernels ignore it.")

    @property
    def _offset(self) -> float:
        """Where an element's centre lies within it."""
        return 0.0 if self.aligns_corners else 0.5

    @functools.cached_property
    def readers(self) -> tuple[Array, int]:
        """For each input, the first of the consecutive outputs that may read it. And how many those are."""
        above, below = self.ratio
        if above == 0:
            return positions(self.old) * 0, self.new
        if self.repeats:
            margin, count = 0, int(2 * self.support * self.repeats)
        else:
            margin = self.new * _ROUNDING
            count = _count_above(2 * self.support * below / above + 2 * margin)
        count = min(count, self.new)
        lowest = self.real(positions(self.old)) + (self._offset - self.support)
        first = ceil(lowest * (below / above) - (self._offset + margin))
        return _index(first, self.new - count), count

    def pulled(self, g: Array, axis: int) -> Array:
        """The gradient of the input. An output in which an input has no share cannot make its gradient NaN."""
        first, count = self.readers
        weights = stored(self.weight(first + positions(count)[:, None], positions(self.old)))
        return _weighted(g, axis, self.table(first), weights, self.new)


def _weighted(x: Array, axis: int, first: Array, weights: Array, length: Any) -> Array:
    """Sums the elements from each `first` on, with a row of `weights` for each tap. It skips those of weight 0."""

    def term(tap: Any) -> Array:
        values = picked(x, axis, minimum(first + tap, length - 1))
        weight = spread(weights if isinstance(tap, Array) else weights[tap], axis, values.ndim)
        return where(weight != 0, values, 0) * weight

    return summed(weights.shape[0], axis, term)


class _Nearest(_Axis):
    support: ClassVar[float] = 0.5
    #: The point within an output at which it samples the input.
    _point: ClassVar[float] = 0.0

    def require_one_meaning(self) -> None:
        super().require_one_meaning()
        if not self.on_gpu and not self.repeats:
            if self.dtype is dt.float64:
                raise Unsupported("only some of eager's kernels on the CPU compute its positions in float64.")
            if not self._point and self.factor and self.new == 2 * self.old:
                raise Unsupported(
                    "it doubles a length by another factor, and only some of eager's kernels ignore that."
                )

    def _source(self, output: Array) -> Array:
        step = casts.convert(self.step, dt.float32)
        return _index((casts.convert(output, dt.float32) + self._point) * step, self.old - 1)

    def resized(self, x: Array, axis: int) -> Array:
        each = positions(self.new)
        return picked(
            x, axis, self.table(each >> (self.repeats.bit_length() - 1) if self.repeats else self._source(each))
        )

    def _first_reader(self, source: Array) -> Array:
        """As eager's backward kernel on a GPU finds it, which rounds differently from its forward kernel."""
        factor = casts.convert(self.factor or self.new / self.old, dt.float32)
        return _index(ceil(fma(casts.convert(source, dt.float32), factor, -self._point)), self.new)

    @functools.cached_property
    def readers(self) -> tuple[Array, int]:
        if self.repeats:
            return positions(self.old) * self.repeats, self.repeats
        above, below = self.ratio
        margin = self.new * _ROUNDING
        count = min(_count_above(below / above + 2 * margin), self.new)
        first = ceil(self.real(positions(self.old)) * (below / above) - (self._point + margin))
        return _index(first, self.new - count), count

    def weight(self, output: Array, source: Array) -> Array:
        if self.on_gpu:
            return self.real((self._first_reader(source) <= output) & (output < self._first_reader(source + 1)))
        return self.real(self._source(output) == source)

    def pulled(self, g: Array, axis: int) -> Array:
        if times := self.repeats:
            groups = views.reshape(g, (*g.shape[:axis], self.old, times, *g.shape[axis + 1 :]))
            if times > MOST_UNROLLED:
                return reduce.sum(groups, axis + 1)
            return functools.reduce(add, views.unstack(groups, axis=axis + 1))
        return super().pulled(g, axis)


class _NearestExact(_Nearest):
    _point = 0.5


class _Linear(_Axis):
    support: ClassVar[float] = 1

    def _centre(self, output: Array) -> Array:
        """An output's position among the inputs."""
        return self.real(output) * self.step if self.aligns_corners else fma(self.real(output) + 0.5, self.step, -0.5)

    def _sources(self, output: Array) -> list[tuple[Array, Array]]:
        """The inputs that an output reads, each with its weight. At an edge, several are the same."""
        centre = maximum(self._centre(output), 0)
        first, fraction = _index(centre, self.old - 1), centre - floor(centre)
        return [(first, 1 - fraction), (minimum(first + 1, self.old - 1), fraction)]

    def resized(self, x: Array, axis: int) -> Array:
        sources = self._sources(positions(self.new))
        if not self.on_gpu:
            places, weights = (self.table(views.stack(column)) for column in zip(*sources, strict=True))
            sources = list(zip(views.unstack(places), views.unstack(weights), strict=True))
        return functools.reduce(add, (picked(x, axis, at) * spread(weight, axis, x.ndim) for at, weight in sources))

    def weight(self, output: Array, source: Array) -> Array:
        return functools.reduce(add, (where(at == source, weight, 0) for at, weight in self._sources(output)))


class _Cubic(_Linear):
    support = 2

    def _sources(self, output: Array) -> list[tuple[Array, Array]]:
        centre = self._centre(output)
        weights = enumerate(cubic_weights(centre - floor(centre)), -1)
        return [(_index(floor(centre) + tap, self.old - 1), weight) for tap, weight in weights]


class _SmoothLinear(_Axis):
    """Antialiasing, as in Pillow: the filter widens as the axis shrinks, and each output's weights sum to 1."""

    _radius: ClassVar[int] = 1
    _offset: ClassVar[float] = 0.5

    def _filter(self, distance: Array) -> Array:
        return maximum(1 - distance, 0)

    @property
    def support(self) -> Any:
        above, below = self.ratio
        return self._radius * max(above / below, 1)

    @functools.cached_property
    def taps(self) -> int:
        return min(_count_above(2 * self.support + 2 * self.old * _ROUNDING), self.old)

    def _span(self, output: Array) -> tuple[Array, Array, Array]:
        """An output's centre, the first input that it reads, and the one after the last."""
        centre, support = (self.real(output) + 0.5) * self.step, maximum(self.step, 1) * self._radius
        return centre, _index(centre - support + 0.5, self.old), _index(centre + support + 0.5, self.old)

    def _unscaled(self, output: Array, source: Array) -> Array:
        centre, first, end = self._span(output)
        if self.on_gpu:  # eager's kernel does not round the centre there
            offset = fma(self.real(output) + 0.5, -self.step, self.real(source))
        else:
            offset = self.real(source) - centre
        distance = abs((offset + 0.5) / maximum(self.step, 1))
        return where((first <= source) & (source < end), self._filter(distance), 0)

    def weight(self, output: Array, source: Array) -> Array:
        each = positions(self.new)
        first = self._span(each)[1]
        totals = summed(self.taps, 0, lambda tap: self._unscaled(each, first + tap))
        total = picked(totals, 0, output)
        return self._unscaled(output, source) / where(total == 0, 1, total)

    def resized(self, x: Array, axis: int) -> Array:
        each = positions(self.new)
        first = self._span(each)[1]
        weights = stored(self.weight(each, first + positions(self.taps)[:, None]))
        return _weighted(x, axis, self.table(first), weights, self.old)


class _SmoothCubic(_SmoothLinear):
    _radius = 2

    def _filter(self, distance: Array) -> Array:
        far = where(distance < 2, cubic_far(distance, _PILLOW_CUBIC), 0)
        return where(distance < 1, cubic_near(distance, _PILLOW_CUBIC), far)


class _Lanczos(_SmoothLinear):
    _radius = 3

    def _filter(self, distance: Array) -> Array:
        angle = distance * math.pi
        return where(distance == 0, 1, where(distance < 3, 3 * sin(angle) * sin(angle / 3) / (angle * angle), 0))


def _axes(
    kind: type[_Axis], op: Op, old: Sequence[Any], new: Sequence[Any], options: Sequence[Any]
) -> dict[int, _Axis]:
    """The axes whose lengths change, by position. The options are `align_corners`, if any, and the scale factors."""
    if op.dtype.kind != "f" and not issubclass(kind, _Nearest):
        raise Unsupported("eager resizes integers in fixed-point arithmetic.")
    if not all(length > 0 for length in (*old, *new)):
        raise Unsupported("it resizes from or to an empty axis.")
    aligns_corners = len(options) > len(new) and bool(options[0])
    dtype, found = dt.float64 if op.dtype is dt.float64 else dt.float32, {}
    for position, (before, after, factor) in enumerate(zip(old, new, options[-len(new) :], strict=True), 2):
        counts = factor is not None and factor > 0 and not aligns_corners
        axis = kind(before, after, factor if counts else None, aligns_corners, dtype, op.on_gpu)
        axis.require_one_meaning()
        if before != after:
            found[position] = axis
    return found


def _in_turn(x: Array, axes: dict[int, _Axis], is_backward: bool) -> Array:
    """Applies each axis's pass. Those along inner axes gather single elements, so they run while x is smallest."""

    def turn(position: int) -> tuple[bool, int]:
        grows = (number.hint(axes[position].new) > number.hint(axes[position].old)) != is_backward
        return grows, -position if grows else position

    reads = 1
    for position in sorted(axes, key=turn):
        axis = axes[position]
        count = axis.readers[1] if is_backward else axis.taps
        if isinstance(axis, _Nearest) and axis.repeats and count <= 2:  # it reads each element once, with no gather
            count = 1
        if reads > 1 and reads * count > (_MOST_READS if axis.on_gpu else _MOST_CPU_READS):
            x, reads = stored(x), 1
        x = axis.pulled(x, position) if is_backward else axis.resized(x, position)
        reads = reads * count if count <= MOST_UNROLLED else 1
    return x


def _register(name: str, kind: type[_Axis]) -> None:
    @lowers(f"{name}.default", widens=not issubclass(kind, _Nearest))
    def forward(op: Op, x: Array, size: Sequence[Any], *options: Any) -> Result:
        return _in_turn(x, _axes(kind, op, x.shape[2:], size, options), is_backward=False)

    @lowers(f"{name}_backward.default", widens=True)
    def backward(op: Op, g: Array, _size: Any, shape: Sequence[Any], *options: Any) -> Result:
        return _in_turn(g, _axes(kind, op, shape[2:], g.shape[2:], options), is_backward=True) + 0  # never -0.0


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_nearest{_rank}d", _Nearest)
    _register(f"_upsample_nearest_exact{_rank}d", _NearestExact)
    _register(f"upsample_{_linear}{_rank}d", _Linear)
_register("upsample_bicubic2d", _Cubic)
_register("_upsample_bilinear2d_aa", _SmoothLinear)
_register("_upsample_bicubic2d_aa", _SmoothCubic)
_register("_upsample_lanczos2d_aa", _Lanczos)
