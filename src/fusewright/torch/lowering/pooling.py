"""Pooling over the last axes. A result reads its window, and a gradient gathers the windows that contain it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, views
from fusewright.ops.array import Array
from fusewright.ops.creation import full
from fusewright.ops.elementwise import add, clip, fmod, isnan, maximum, minimum, where
from fusewright.ops.windows import Taps, taps_of
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers

#: On the CPU, gathers across several rows of wide elements beat masked and strided loads along rows shorter than this.
_LEAST_MASKED_ROW = 16


@dataclass(frozen=True)
class _Sliding:
    """The windows along one axis of `length` elements. Each has `taps` elements, and up to `overlap` share one."""

    length: int
    taps: int
    stride: int
    padding: int
    dilation: int
    rounds_up: bool

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        steps = (self.length + 2 * self.padding - self.reach + (self.stride - 1) * self.rounds_up) // self.stride
        return steps if self.rounds_up and steps * self.stride >= self.length + self.padding else steps + 1

    @property
    def overlap(self) -> int:
        return -(-self.reach // self.stride)

    def span(self, window: Array) -> tuple[Array, Array]:
        start = window * self.stride - self.padding
        return start, minimum(start + self.reach, self.length + self.padding)

    def last_window(self, place: Array) -> Any:
        return (place + self.padding) // self.stride


@dataclass(frozen=True)
class _Adaptive:
    length: int
    count: int
    dilation = 1

    @property
    def taps(self) -> int:
        return self.length // self.count + 2 * bool(self.length % self.count)

    @property
    def overlap(self) -> int:
        return self.count // self.length + 2 if self.length % self.count else 1

    def span(self, window: Array) -> tuple[Array, Array]:
        return window * self.length // self.count, ((window + 1) * self.length + self.count - 1) // self.count

    def last_window(self, place: Array) -> Any:
        return ((place + 1) * self.count - 1) // self.length


_Windows = Sequence[_Sliding | _Adaptive]


def _flat(places: Sequence[Array], windows: _Windows) -> Any:
    """An element's flat index in its plane, which is what max pooling returns as its indices."""
    total: Any = 0
    for place, axis in zip(places, windows, strict=True):
        total = total * axis.length + place
    return total


def _has_slices(op: Op, x: Array, windows: _Windows) -> bool:
    """Whether to read each tap as a strided slice. A CPU's vector loads take those, but not a gather's elements."""
    is_static, last = all(isinstance(length, int) for length in x.extents[-len(windows) :]), windows[-1]
    if op.on_gpu or not is_static or not all(isinstance(axis, _Sliding) and axis.dilation == 1 for axis in windows):
        return False
    is_masked = isinstance(last, _Sliding) and last.stride > 1 and last.padding > 0
    return not is_masked or x.dtype.bits < 32 or last.count >= _LEAST_MASKED_ROW


def _slice(x: Array, windows: _Windows, offsets: Sequence[int], fill: Any) -> Array:
    """One tap of each window, or `fill` where that lies outside x."""
    starts, batch = [0] * (x.ndim - len(windows)), x.extents[: -len(windows)]
    for axis, (window, offset) in enumerate(zip(windows, offsets, strict=True), len(batch)):
        assert isinstance(window, _Sliding)
        first = offset - window.padding
        skipped = max(0, -(first // window.stride))
        end = min(window.count, (window.length - 1 - first) // window.stride + 1)
        count = max(0, end - skipped)
        x = views.sliced(x, axis, first + skipped * window.stride if count else 0, count, window.stride)
        starts.append(skipped)
    return views.padded(x, starts, full((*batch, *(window.count for window in windows)), fill, dtype=x.dtype))


def _members(
    op: Op, x: Array, windows: _Windows, neutral: Any, may_repeat: bool = False
) -> tuple[Taps, list[tuple[Array, Array, Array]]]:
    """For each tap: the element, whether it is inside the window, and its flat index.

    A tap outside needs no mask if it is `neutral`, or if it `may_repeat` the window's nearest element.
    """
    taps, found = taps_of(x, [axis.count for axis in windows], [axis.taps for axis in windows]), []
    has_slices = not taps.spare and _has_slices(op, x, windows)
    for offsets in taps.offsets:
        places, inside = [], casts.convert(True, dt.bool_)
        for axis, window, offset in zip(windows, taps.own, offsets, strict=True):
            start, stop = axis.span(window)
            place, stop = start + offset * axis.dilation, minimum(stop, axis.length)
            places.append(clip(place, 0, stop - 1))
            if not has_slices and not (may_repeat and axis.dilation == 1):
                inside = inside & ((place >= 0) & (place < stop))
        element = _slice(x, windows, offsets, neutral) if has_slices else taps.read(x, places)
        found.append((casts.widen(element), inside, _flat(places, windows)))
    return taps, found


def _sum_over_windows(g: Array, windows: _Windows, share: Callable[[Taps, list[Array]], Array]) -> Array:
    """Sums each element's `share` of the gradient over the windows that contain it."""
    taps, found = taps_of(g, [axis.length for axis in windows], [axis.overlap for axis in windows]), []
    for offsets in taps.offsets:
        chosen, holds = [], casts.convert(True, dt.bool_)
        for axis, place, offset in zip(windows, taps.own, offsets, strict=True):
            chosen.append(axis.last_window(place) - offset)
            holds = holds & ((chosen[-1] >= 0) & (chosen[-1] < axis.count) & (place < axis.span(chosen[-1])[1]))
        found.append(where(holds, share(taps, chosen), 0))
    return taps.result(taps.fold(add, found))


def _maximum(op: Op, x: Array, windows: _Windows) -> Result:
    """The index is that of the last NaN, or else of the first greatest element."""
    least, beyond = dt.limits(dt.compute_dtype(x.dtype))[0], math.prod(axis.length for axis in windows)
    taps, members = _members(op, x, windows, least, may_repeat=True)
    if not taps.spare and all(axis.dilation == 1 for axis in windows):
        (best, _, index), *others = members
        for value, _, place in others:
            wins = (value > best) | isnan(value)
            best, index = where(wins, value, best), where(wins, place, index)
        return best, views.expanded(index, taps.shape)
    best = taps.fold(maximum, [where(inside, value, least) for value, inside, _ in members])
    ranks = [
        where(inside & isnan(value), -1 - place, where(inside & (value == best), place, beyond))
        for value, inside, place in members
    ]
    rank = taps.fold(minimum, ranks)
    return taps.result(best), taps.result(where(rank < 0, -1 - rank, rank))


def _maximum_backward(g: Array, indices: Array, windows: _Windows) -> Array:
    def share(taps: Taps, chosen: list[Array]) -> Array:
        own = _flat(taps.own, windows)  # in 32 bits, unless the plane is huge
        is_chosen = casts.convert(taps.read(indices, chosen), own.dtype) == own
        return where(is_chosen, casts.widen(taps.read(g, chosen)), 0)

    return _sum_over_windows(g, windows, share)


def _divisor(windows: _Windows, chosen: Sequence[Array], counts_padding: bool, override: int | None) -> Any:
    spans = ((axis.length, *axis.span(window)) for axis, window in zip(windows, chosen, strict=True))
    sizes = (stop - start if counts_padding else minimum(stop, n) - maximum(start, 0) for n, start, stop in spans)
    return override or math.prod(sizes)


def _average(op: Op, x: Array, windows: _Windows, counts_padding: bool = True, override: int | None = None) -> Result:
    taps, members = _members(op, x, windows, 0)
    total = taps.fold(add, [where(inside, value, 0) for value, inside, _ in members])
    divisor = _divisor(windows, taps.own, counts_padding, override)
    return taps.result(total / divisor if x.dtype.kind == "f" else (total - fmod(total, divisor)) // divisor)


def _average_backward(g: Array, windows: _Windows, counts_padding: bool = True, override: int | None = None) -> Array:
    return _sum_over_windows(
        g, windows, lambda taps, at: casts.widen(taps.read(g, at)) / _divisor(windows, at, counts_padding, override)
    )


def _register(rank: int) -> None:
    def sliding(x: Array, *settings: Any) -> _Windows:
        size, stride, padding, dilation, rounds_up = settings
        options = (views.as_tuple(option) for option in (size, stride or size, padding, dilation))
        per_axis = (option * rank if len(option) == 1 else option for option in options)
        columns = zip(x.shape[-rank:], *per_axis, strict=True)
        return [_Sliding(length, taps, step, pad, gap, rounds_up) for length, taps, step, pad, gap in columns]

    def adaptive(x: Array, counts: Sequence[int]) -> _Windows:
        if 0 in counts or 0 in x.extents[-rank:]:
            raise Unsupported("it pools from or to an empty axis.")
        return [_Adaptive(length, count) for length, count in zip(x.shape[-rank:], counts, strict=True)]

    lowerings: dict[str, Callable[..., Result]] = {
        "max_pool{}d_with_indices": lambda op, x, *options: _maximum(op, x, sliding(x, *options)),
        "max_pool{}d_with_indices_backward": lambda _, g, x, *rest: _maximum_backward(
            g, rest[5], sliding(x, *rest[:5])
        ),
        "adaptive_max_pool{}d": lambda op, x, counts: _maximum(op, x, adaptive(x, counts)),
        "adaptive_max_pool{}d_backward": lambda _, g, x, at: _maximum_backward(g, at, adaptive(x, g.shape[-rank:])),
        "avg_pool{}d": lambda op, x, *rest: _average(op, x, sliding(x, *rest[:3], 1, rest[3]), *rest[4:]),
        "avg_pool{}d_backward": lambda _, g, x, *rest: _average_backward(
            g, sliding(x, *rest[:3], 1, rest[3]), *rest[4:]
        ),
        "_adaptive_avg_pool{}d": lambda op, x, counts: _average(op, x, adaptive(x, counts)),
        "_adaptive_avg_pool{}d_backward": lambda _, g, x: _average_backward(g, adaptive(x, g.shape[-rank:])),
    }
    for name, lowering in lowerings.items():
        lowers(name.format(rank))(lowering)


_register(2)
_register(3)
