"""How a tensor's values are stored: vectorised, in tiles of scales, ragged, or packed several to a byte."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from fusewright.cudnn import strides
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.formats import Format
from fusewright.cudnn.strides import Form, listed
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.errors import OutOfRangeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, indexing, number, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array, described
from fusewright.ops.creation import iota
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards
from fusewright.ops.views import with_item

#: A tile of F8_128x4 has 128 rows, in four groups, and four scales for each row.
TILE_ROWS, _GROUPS, _TILE_SCALES = 128, 4, 4


class Storage(NamedTuple):
    """A strided array in memory. `load(array)` gives the tensor's values, and `store(values, array)` the new array."""

    form: Form
    dtype: dt.DType
    load: Callable[[Array], Array]
    store: Callable[[Array, Array], Array]
    ragged: Ragged | None = None

    def within(self, form: Form, load: Callable[[Array], Array], store: Callable[[Array], Array]) -> Storage:
        """A storage that keeps this one's array inside another array, of the given form."""
        return Storage(form, self.dtype, lambda x: self.load(load(x)), lambda x, old: store(self.store(x, old)))


class Ragged(NamedTuple):
    """Where a ragged tensor's sequences lie. Both arrays are [B, 1, 1, 1], and are 0 where the offsets are bad."""

    starts: Array  # in tokens
    counts: Array  # of the tokens up to the next offset, and S at most
    elements: Storage  # converts single values

    def up_to(self, lengths: Array, what: str) -> Ragged:
        """The same tensor with only this many tokens in each sequence. A call fails unless it has room for them."""
        lengths = views.reshaped(casts.convert(lengths, dt.int64), self.counts.extents)
        rule = f"a sequence's length must not exceed S, or the tokens between two ragged offsets of {what}."
        fits = checked(lengths <= self.counts, Failure(OutOfRangeError, rule))
        return self._replace(counts=el.where(fits, el.maximum(lengths, 0), 0))

    def _places(self) -> tuple[Array, list[Array]]:
        """Whether each element of the padded shape exists, and its coordinates in the array."""
        dim = self.elements.form.dim
        place = iota((1, 1, dim[2], 1), 2)
        inside = place < self.counts
        return inside, [views.expanded(el.where(inside, self.starts + place, 0), dim), iota(dim, 1), iota(dim, 3)]

    def load(self, memory: Array) -> Array:
        inside, at = self._places()
        return self.elements.load(el.where(inside, indexing.gather(memory, at, self.elements.form.dim), False))

    def store(self, x: Array, memory: Array) -> Array:
        return Array(indexing.scatter(memory, self.elements.store(x, memory), *self._places()))


def plain(form: Form, format: Format) -> Storage:
    code = format.code
    return Storage(form, dt.uint8 if code else format.dtype, format.decoded, lambda x, _: code.encode(x) if code else x)


def _split(dim: tuple[Index, ...], axis: int, count: int) -> tuple[Index, ...]:
    return (*dim[: axis + 1], count, *dim[axis + 1 :])


def in_vectors(storage: Storage, axis: int, count: int) -> Storage:
    """A vectorised tensor. Its form counts vectors, so its values are `count` times as long along the axis."""
    dim, stride = storage.form
    form = Form(_split(dim, axis, count), _split(tuple(step * count for step in stride), axis, 1))
    whole = with_item(dim, axis, dim[axis] * count)
    return storage.within(form, lambda x: views.reshaped(x, whole), lambda x: views.reshaped(x, form.dim))


def _whole_units(length: Index, unit: int) -> Index:
    """ceil(length / unit), as an extent."""
    guards().assume_multiple(length, unit)
    return guards().extent(ix.ceil_div(guards().resolve(length), unit))


class Blocks(NamedTuple):
    """What a node knows about a tensor of block scales, which its layout in F8_128x4 depends on."""

    along: int  # the axis along which a row's scales lie
    joins_batch: bool = False  # whether the batch's matrices are tiled as one, side by side


def in_tiles(storage: Storage, blocks: Blocks) -> Storage:
    """The F8_128x4 layout. A row's scales lie along one of the last two axes. Each matrix is padded to whole tiles."""
    dim, along = storage.form.dim, blocks.along
    if along < len(dim) - 2 or len(dim) < 2 or storage.dtype.bits != 8:
        raise cudnnGraphNotSupportedError("F8_128x4 is for scales of 8 bits, with blocks along one of two last axes.")
    *batch, rows, scales = (*dim[:along], *dim[along + 1 :], dim[along])
    down, across, first = _whole_units(rows, TILE_ROWS), _whole_units(scales, _TILE_SCALES), len(batch)
    padded, cut = (*batch, down * TILE_ROWS, across * _TILE_SCALES), (down, _GROUPS, TILE_ROWS // _GROUPS, across)

    def swapped(x: Array) -> Array:
        return views.permute_dims(x, [*range(first), *(first + axis for axis in (0, 3, 2, 1, 4))])

    def load(x: Array) -> Array:
        x = views.sliced(views.sliced(views.reshaped(swapped(x), padded), first, 0, rows), first + 1, 0, scales)
        return views.moveaxis(x, -1, along)

    def store(x: Array) -> Array:
        x = views.moveaxis(x, along, -1)
        for axis in (first, first + 1):
            x = views.framed(x, axis, 0, padded[axis])
        return swapped(views.reshaped(x, (*batch, *cut, _TILE_SCALES)))

    tiled = (*batch, down, across, cut[2], _GROUPS, _TILE_SCALES)
    order = list(range(len(tiled)))
    if blocks.joins_batch:
        order.insert(0, order.pop(first))
    return storage.within(strides.dense(tiled, order), load, store)


def _flat(storage: Storage, unit: int) -> Storage:
    """The tensor flattened to one axis, which is padded to a multiple of `unit`."""
    form, size = storage.form, ix.product(storage.form.dim)
    if len(runs := form.runs) > 1 or (runs and not guards().holds(host.equal(runs[0][1], 1))):
        raise cudnnGraphNotSupportedError(
            f"it has {unit} values in a byte, so it must be dense, or have rows that start and end on whole bytes."
        )
    order, room = form.order, _whole_units(size, unit) * unit

    def load(x: Array) -> Array:
        x = views.reshaped(views.sliced(x, 0, 0, size), [form.dim[axis] for axis in order])
        return views.permute_dims(x, strides.inverse(order))

    def store(x: Array) -> Array:
        return views.framed(views.reshaped(views.permute_dims(x, order), [size]), 0, 0, room)

    return storage.within(strides.dense([room]), load, store)


def in_bytes(storage: Storage, bits: int) -> Storage:
    """Packs codes of fewer than 8 bits into bytes. The first code takes a byte's lowest bits."""
    (dim, stride), count = storage.form, 8 // bits
    *outer, axis = storage.form.strided_axes or [0]
    is_unit_stride = bool(dim) and guards().holds(host.equal(stride[axis], 1))
    has_rows = is_unit_stride and guards().assume_multiple(dim[axis], count) == count
    if not has_rows or not all(guards().holds(host.equal(host.remainder(stride[other], count), 0)) for other in outer):
        return in_bytes(_flat(storage, count), bits)
    dim = tuple(map(guards().resolve, dim))
    form = Form(with_item(dim, axis, dim[axis] // count), with_item([step // count for step in stride], axis, 1))
    cut = _split(form.dim, axis, count)

    def shifts() -> Array:
        return casts.convert(iota(cut, axis + 1) * bits, dt.uint8)

    def load(x: Array) -> Array:
        return views.reshaped(views.expand_dims(x, axis + 1) >> shifts() & (1 << bits) - 1, dim)

    def store(x: Array) -> Array:
        return casts.convert(reductions.sum(views.reshaped(x, cut) << shifts(), axis + 1, dtype=dt.int32), dt.uint8)

    return storage.within(form, load, store)


def is_head_major(form: Form) -> bool:
    """Whether a ragged tensor has all of one head's tokens before the next head's."""
    if len(form.dim) != 4 or form.dim[1] == 1:
        return False
    _, per_head, per_token, per_column = form.stride
    row_span = host.multiply(form.dim[3] - 1, host.absolute(per_column))
    return guards().holds(host.logical_and(host.less(row_span, per_token), host.less(per_token, per_head)))


def _in_elements(offsets: Array, multiplier: int) -> Array:
    """The offsets in elements, as int64. The multiplication cannot wrap, so a bad offset stays out of range."""
    offsets = casts.convert(offsets, dt.int64)
    return offsets if multiplier == 1 else el.clip(offsets, -1, 2**62 // multiplier) * multiplier


def ragged(storage: Storage, offsets: Array, multiplier: int, tokens: Index | None) -> Storage:
    """A ragged tensor, stored as [token, head, column]. Past a sequence's end it reads as 0, and is not written."""
    dim, stride = storage.form
    if len(dim) != 4 or offsets.dtype.kind not in "iu" or not guards().equal(ix.product(offsets.extents), dim[0] + 1):
        raise GraphError(
            f"it has dim {described(dim)}, and ragged offsets of {offsets.dtype}{listed(offsets)}. "
            "A ragged tensor is [B, H, S, D], and its offsets are B + 1 integers."
        )
    row = Form((dim[1], dim[3]), (stride[1], stride[3]))
    pitch = stride[2]
    if dim[2] == 1 and not is_head_major(storage.form):  # the stride of an axis of length 1 may be arbitrary
        pitch = next((row.dim[axis] * row.stride[axis] for axis in row.strided_axes), 1)
    if not guards().holds(host.greater(pitch, 0)):
        raise GraphError("it is ragged, so its stride from one token to the next must be positive.")
    tokens, step = tokens or dim[0] * dim[2], number.wrap(pitch)
    offsets = _in_elements(offsets, multiplier)
    offsets = views.reshaped(offsets, (guards().extent(dim[0] + 1), 1, 1, 1))
    first, end = (views.sliced(offsets, 0, at, dim[0]) for at in (0, 1))
    start, count = first // step, el.minimum((end - first + step - 1) // step, number.wrap(dim[2]))
    rules = {
        "must not be negative, or decrease.": (first >= 0) & (first <= end),
        "must be whole tokens. They count elements, times any ragged_offset_multiplier.": start * step == first,
        "must stay within their tensor's array.": start + count <= number.wrap(tokens),
    }
    checks = (checked(holds, Failure(OutOfRangeError, f"ragged offsets {rule}")) for rule, holds in rules.items())
    ok = functools.reduce(el.logical_and, checks)
    layout = Ragged(el.where(ok, start, 0), el.where(ok, count, 0), storage)
    return Storage(Form((tokens, *row.dim), (pitch, *row.stride)), storage.dtype, layout.load, layout.store, layout)
