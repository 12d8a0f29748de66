"""Cuts a tensor into sliding windows, and adds such windows up again: `F.unfold`, `F.fold` and `unfold`'s gradient."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ir.errors import ShapeError
from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.ops.elementwise import clip, where
from fusewright.torch.lowering.bands import picked, positions, spread, summed
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers


class _Windows(NamedTuple):
    """The windows along an axis of `length` elements. Each has `size` taps."""

    length: Any
    size: Any
    dilation: Any
    padding: Any
    stride: Any

    @property
    def count(self) -> Any:
        return (self.length + 2 * self.padding - (self.size - 1) * self.dilation - 1) // self.stride + 1

    @property
    def are_tiles(self) -> bool:
        """Whether the windows follow each other with no gap and no overlap, so that they are a reshape."""
        return bool(self.dilation == 1 and self.stride == self.size)

    def cut(self, x: Array, axis: int) -> Array:
        """Replaces an axis with two: the taps, and the windows."""
        if self.are_tiles:
            covered = views.framed(x, axis, int(self.padding), *views.as_extents(self.count * self.size))
            tiles = views.reshape(covered, (*x.shape[:axis], self.count, self.size, *x.shape[axis + 1 :]))
            return views.moveaxis(tiles, axis, axis + 1)
        places = positions(self.size)[:, None] * self.dilation + positions(self.count) * self.stride - self.padding
        if self.padding == 0:
            return picked(x, axis, places)
        inside = spread((places >= 0) & (places < self.length), axis, x.ndim + 1)
        return where(inside, picked(x, axis, clip(places, 0, self.length - 1)), 0)

    def added(self, x: Array, axis: int) -> Array:
        """The transpose of `cut`. Each element gathers the windows that contain it."""
        if self.are_tiles:
            shape = (*x.shape[:axis], self.count * self.size, *x.shape[axis + 2 :])
            joined = views.reshape(views.moveaxis(x, axis, axis + 1), shape)
            return views.framed(joined, axis, -int(self.padding), *views.as_extents(self.length))
        place, stride = positions(self.length) + self.padding, int(self.stride)

        def term(turn: Any) -> Array:
            tap = place % stride + turn * stride if self.dilation == 1 else place * 0 + turn
            start = place - tap * self.dilation
            window = start // stride
            holds = (tap < self.size) & (start >= 0) & (window < self.count) & (window * stride == start)
            values = picked(x, axis, where(holds, tap, 0), where(holds, window, 0))
            return where(spread(holds, axis, values.ndim), values, 0)

        return summed(-(-self.size // stride) if self.dilation == 1 else self.size, axis, term)


def _planes(lengths: Sequence[Any], *options: Sequence[Any]) -> list[_Windows]:
    windows = list(map(_Windows, lengths, *(list(pair) * (2 // len(pair)) for pair in options)))
    if not all(min(axis.size, axis.dilation, axis.stride, axis.padding + 1, axis.count) > 0 for axis in windows):
        raise ShapeError("no window fits the image.")
    return windows


@lowers("im2col")
def _image_to_columns(_: Op, x: Array, *options: Sequence[Any]) -> Result:
    rows, columns = _planes(x.shape[-2:], *options)
    patches = views.moveaxis(rows.cut(columns.cut(x, x.ndim - 1), x.ndim - 2), -3, -2)
    return views.reshape(patches, (*x.shape[:-3], x.shape[-3] * rows.size * columns.size, rows.count * columns.count))


@lowers("col2im", widens=True)
def _columns_to_image(_: Op, x: Array, size: Sequence[Any], *options: Sequence[Any]) -> Result:
    rows, columns = _planes(size, *options)
    if x.dtype.kind != "f":
        raise Unsupported("its elements are not floats.")
    channels = x.shape[-2] // (rows.size * columns.size)
    patches = views.reshape(x, (*x.shape[:-2], channels, rows.size, columns.size, rows.count, columns.count))
    return rows.added(columns.added(views.moveaxis(patches, -2, -3), x.ndim + 1), x.ndim - 1) + 0  # never -0.0


@lowers("unfold_backward", widens=True)
def _unfold_backward(_: Op, g: Array, shape: Sequence[Any], dim: int, size: Any, step: Any) -> Result:
    if not shape or size == 0:
        raise Unsupported("it has no axis, or its windows are empty.")
    axis = dim % len(shape)
    return _Windows(shape[axis], size, 1, 0, step).added(views.moveaxis(g, -1, axis), axis)
