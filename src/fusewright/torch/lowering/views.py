"""Ops that move elements to positions that depend only on the shapes."""

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.ops import indexing, number, packing, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array, normalize_axis
from fusewright.ops.creation import full, iota, tril, triu, zeros
from fusewright.ops.elementwise import clip, where
from fusewright.torch.lowering.registry import F, Op, Result, axis_of, converted, lowers


def view(*names: str) -> Callable[[F], F]:
    """Registers a lowering for each view op, and for its `_copy` variant."""
    parts = [name.partition(".") for name in names]
    return lowers(*names, *(f"{name}_copy{dot}{overload}" for name, dot, overload in parts))


def into_zeros(scatter: Callable[..., Result]) -> Callable[..., Result]:
    """The lowering of a view's backward op, which scatters the gradient into zeros of the base's shape."""
    return lambda op, g, shape, *place: scatter(op, zeros(shape, dtype=g.dtype), g, *place)


def along(x: Array, dim: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    return (*[slice(None)] * normalize_axis(dim, x.ndim), key)


view("alias", "detach", "lift_fresh")(lambda _, x: x)
view("view.default", "_unsafe_view")(lambda _, x, shape: views.reshape(x, shape))
view("view.dtype")(lambda op, x, _dtype: x if x.dtype is op.dtype else packing.bitcast(x, op.dtype))
view("permute")(lambda _, x, dims: views.permute_dims(x, dims))
view("t")(lambda _, x: x.mT if x.ndim == 2 else x)
view("unsqueeze")(lambda _, x, dim: views.expand_dims(x, dim))
view("select.int")(lambda _, x, dim, index: x[along(x, dim, index)])
view("slice.Tensor")(lambda _, x, dim, *bounds: x[along(x, dim, slice(*bounds))])
view("unbind.int")(lambda _, x, dim: views.unstack(x, axis=dim))
lowers("flip")(lambda _, x, dims: views.flip(x, axis=dims) if x.ndim else x)
lowers("repeat")(lambda _, x, counts: views.tile(x, counts))
lowers("tril")(lambda _, x, offset: tril(x, k=offset))
lowers("triu")(lambda _, x, offset: triu(x, k=offset))
lowers("stack")(lambda op, parts, dim: views.stack([converted(x, op.dtype) for x in parts], axis=dim))


@view("transpose.int")
def _transpose(_: Op, x: Array, first: int, second: int) -> Array:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return views.permute_dims(x, [swap.get(axis, axis) for axis in range(x.ndim)])


@view("expand")
def _expand(_: Op, x: Array, shape: Sequence[int]) -> Result:
    return views.broadcast_to(x, [x.shape[axis - len(shape)] if n < 0 else n for axis, n in enumerate(shape)])


@view("squeeze")
def _squeeze(_: Op, x: Array, dims: Any = None) -> Result:
    axes = range(x.ndim) if dims is None or not x.ndim else views.as_tuple(dims)
    return views.squeeze(x, [axis for axis in axes if x.extents[axis] == 1])


@view("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(_: Op, x: Array, sizes: Sequence[int], dim: int) -> Result:
    parts, start = [], 0
    for size in sizes:
        parts.append(x[along(x, dim, slice(start, start + size))])
        start += size
    return parts


@view("split.Tensor", "unsafe_split.Tensor")
def _split(op: Op, x: Array, size: int, dim: int) -> Result:
    return _split_with_sizes(op, x, [size] * len(op.dtypes), dim)


@view("diagonal")
def diagonal(_: Op, x: Array, offset: int, first: int, second: int) -> Array:
    x = views.moveaxis(x, (first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    shape = views.as_extents((*x.shape[:-2], min(x.shape[-2:])))
    return indexing.gather(x, [iota(shape, min(axis, x.ndim - 2)) for axis in range(x.ndim)], shape)


@view("unfold")
def _unfold(_: Op, x: Array, dim: int, size: int, step: int) -> Result:
    if not x.ndim:
        return views.broadcast_to(x, (size,))
    axis = axis_of(x, dim)
    shape = views.as_extents((*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size))
    places = [iota(shape, other) for other in range(x.ndim)]
    places[axis] = places[axis] * step + iota(shape, x.ndim)
    return indexing.gather(x, places, shape)


@lowers("cat")
def _concatenate(op: Op, parts: Sequence[Array], dim: int) -> Result:
    """PyTorch ignores an empty 1-d tensor, whatever the shapes of the others."""
    kept = [converted(x, op.dtype) for x in parts if x.extents != (0,)]
    return views.concat(kept, axis=dim) if kept else parts[0]


@lowers("roll")
def _roll(_: Op, x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Result:
    return views.roll(x, shifts, axis=dims) if dims else views.roll(x, shifts[0])


@lowers("rot90")
def _rotate(op: Op, x: Array, k: int, dims: Sequence[int]) -> Result:
    for _ in range(k % 4):
        x = _transpose(op, views.flip(x, axis=dims[1]), *dims)
    return x


def _regrouped(x: Array, parts: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> Array:
    """Splits the last three axes into `parts`, permutes those, and merges them into `shape`."""
    batch = x.shape[:-3]
    axes = [*range(len(batch)), *(len(batch) + axis for axis in order)]
    moved = views.permute_dims(views.reshape(x, (*batch, *parts)), axes)
    return views.reshape(moved, (*batch, *shape))


@lowers("pixel_shuffle")
def _pixel_shuffle(_: Op, x: Array, r: int) -> Result:
    c, h, w = x.shape[-3] // (r * r), *x.shape[-2:]
    return _regrouped(x, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r))


@lowers("pixel_unshuffle")
def _pixel_unshuffle(_: Op, x: Array, r: int) -> Result:
    c, h, w = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    return _regrouped(x, (c, h, r, w, r), (0, 2, 4, 1, 3), (c * r * r, h, w))


@lowers("channel_shuffle")
def _channel_shuffle(op: Op, x: Array, groups: int) -> Result:
    cut = views.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return views.reshape(_transpose(op, cut, 1, 2), x.shape)


@lowers("constant_pad_nd")
def _pad(op: Op, x: Array, amounts: Sequence[int], value: Any) -> Result:
    """A negative amount crops."""
    starts, shape = [0] * x.ndim, list(x.shape)
    for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
        starts[axis], shape[axis] = max(before, 0), shape[axis] + before + after
        x = x[along(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))]
    return views.padded(x, list(map(number.as_index, starts)), full(shape, converted(value, op.dtype)))


def _positions(x: Array, axis: int, length: Any) -> Array:
    """0, 1, 2, ... along one of x's axes, for broadcasting against x."""
    return iota(views.with_item([1] * x.ndim, axis, *views.as_extents(length)), axis)


def _picked(x: Array, axis: int, places: Array) -> Array:
    """Gathers from x at `places` along one axis. The caller keeps them in range."""
    shape = views.with_item(x.extents, axis, places.extents[axis])
    return indexing.gather(x, indexing.along_axis(views.expanded(places, shape), axis), shape)


def _edge_pad(reflects: bool, *names: str) -> None:
    @lowers(*names)
    def forward(_: Op, x: Array, amounts: Sequence[int]) -> Result:
        for axis, before, after in zip(reversed(range(x.ndim)), amounts[::2], amounts[1::2], strict=False):
            last, place = x.shape[axis] - 1, _positions(x, axis, x.shape[axis] + before + after) - before
            x = _picked(x, axis, clip(last - abs(last - abs(place)) if reflects else place, 0, last))
        return x

    @lowers(*(f"{name}_backward" for name in names), widens=True)
    def backward(_: Op, g: Array, x: Array, amounts: Sequence[int]) -> Result:
        def at(place: Array, counts: Any) -> Array:
            inside = (place >= -before) & (place + before < g.shape[axis])
            return where(inside & counts, _picked(g, axis, where(inside, place + before, 0)), 0)

        for axis, before in zip(reversed(range(x.ndim)), amounts[::2], strict=False):
            last, own = x.shape[axis] - 1, _positions(x, axis, x.shape[axis])
            if reflects:
                g = at(own, True) + at(-own, own > 0) + at(2 * last - own, own < last)
            else:
                padded = _positions(g, axis, g.shape[axis]) - before
                first, final = (
                    reduce.sum(where(side, g, 0), axis, keepdims=True) for side in (padded < 0, padded > last)
                )
                g = at(own, True) + where(own == 0, first, 0) + where(own == last, final, 0)
        return g


_edge_pad(True, "reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
_edge_pad(False, "replication_pad1d", "replication_pad2d", "replication_pad3d")


@lowers("diagonal_scatter")
def _diagonal_scatter(op: Op, x: Array, values: Array, offset: int, first: int, second: int) -> Result:
    x = views.moveaxis(x, (first, second), (-2, -1))
    row, column = (iota(x.extents, x.ndim + axis) for axis in (-2, -1))
    chosen = column - row == offset
    places = [*(iota(x.extents, axis) for axis in range(x.ndim - 2)), where(chosen, row if offset >= 0 else column, 0)]
    placed = where(chosen, indexing.gather(converted(values, x.dtype), places, x.extents), x)
    return views.moveaxis(placed, (-2, -1), (first, second))


lowers("diagonal_backward")(into_zeros(_diagonal_scatter))


@lowers("diag_embed")
def _diag_embed(op: Op, x: Array, offset: int, first: int, second: int) -> Result:
    side = x.shape[-1] + abs(offset)
    base = views.moveaxis(zeros((*x.shape[:-1], side, side), dtype=x.dtype), (-2, -1), (first, second))
    return _diagonal_scatter(op, base, x, offset, first, second)
