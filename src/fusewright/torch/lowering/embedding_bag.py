"""`embedding_bag` and its backward ops."""

import functools
import math

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import OutOfRangeError, ShapeError
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, grouping, indexing, reductions, scatter, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, zeros
from fusewright.ops.elementwise import isnan, maximum, minimum, where
from fusewright.ops.pointwise import checked
from fusewright.torch.lowering.indexing import slices_at
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers
from fusewright.torch.lowering.scatter import table_gradient

_MODES = _SUM, _MEAN, _MAX = "sum", "mean", "max"
_EARLY_END = Failure(OutOfRangeError, "the last offset is not the number of indices.")


def _bag_of_each(ids: Array, offsets: Array) -> Array:
    return scatter.segment_of(iota(ids.extents, 0), offsets)


def _first_greatest(rows: Array, starts: Array, ends: Array, is_kept: Array | None, bags: Array) -> tuple[Array, Array]:
    """Each bag's greatest element in each column, and its position. For an empty bag, that is one past the end.

    Eager keeps the first element unless a later one is greater, so NaN counts only in the first place.
    """
    count, numbers = rows.shape[0], where(rows > -math.inf, rows, -math.inf)
    positions, first = casts.convert(iota(rows.extents[:1], 0), dt.int32), where(starts < ends, starts, count)
    if is_kept is not None:
        positions, numbers = where(is_kept, positions, count), where(is_kept[:, None], numbers, -math.inf)
        first = minimum(scatter.segment_reduced(positions, 0, starts, ends, "minimum"), count)
    greatest = scatter.segment_reduced(numbers, 0, starts, ends, "maximum")
    candidates = where(numbers < scatter.rows_at(greatest, bags), count, positions[:, None])
    places = scatter.segment_reduced(candidates, 0, starts, ends, "minimum")
    is_empty, first_rows = (first == count)[:, None], scatter.rows_at(rows, minimum(first, count - 1))
    keeps_first = is_empty | isnan(first_rows) | (first_rows == greatest)
    return where(is_empty, 0, where(keeps_first, first_rows, greatest)), where(keeps_first, first[:, None], places)


def _embedding_bag(
    op: Op,
    table: Array,
    ids: Array,
    offsets: Array,
    _by_frequency: bool,
    mode: int,
    _is_sparse: bool,
    weights: Array | None,
    has_end: bool,
    padding: int,
    is_for_training: bool = True,
) -> Result:
    """Returns the bags, each index's bag, the bags' sizes, and the index of each greatest element.

    The lengths of the last three depend on the device and the mode, as they do in eager.
    """
    if (table.ndim, ids.ndim, offsets.ndim) != (2, 1, 1) or (weights is not None and _MODES[mode] != _SUM):
        raise ShapeError("it takes a matrix and two vectors, and weights only for a sum.")
    if 0 in (*table.extents, *ids.extents) or offsets.shape[0] <= has_end:
        raise Unsupported("it has no indices, no bags or an empty table.")
    reduce, is_kept = _MODES[mode], ids != padding if padding >= 0 else None
    starts = offsets[:-1] if has_end else offsets
    if has_end and not op.on_gpu:  # on a GPU eager ignores the last offset, but on the CPU only some of its kernels do
        starts = where(checked(offsets[-1] == ids.shape[0], _EARLY_END), starts, 0)
    starts, ends = grouping.bag_bounds(starts, ids.extents[0])
    bags, sizes = _bag_of_each(ids, starts), grouping.bag_sizes(starts, ends, is_kept)
    rows = casts.widen(slices_at(table, 0, ids).read(table))
    if reduce == _MAX:
        result, places = _first_greatest(rows, starts, ends, is_kept, bags)
        chosen = indexing.take(ids, places, mode="fill", fill_value=-1 if op.on_gpu else 0)
    else:
        rows = rows if weights is None else rows * casts.widen(views.reshape(weights, (ids.shape[0], 1)))
        result = grouping.bags_of(rows, starts, ends, reduce, is_kept)
        chosen = zeros((0,)) if op.on_gpu else sizes
    if op.on_gpu or not is_for_training:
        sizes = views.padded(sizes, [0], zeros(offsets.extents, dtype=sizes.dtype))
    is_fast = not op.on_gpu and reduce == _SUM and padding < 0 and table.dtype in (dt.float32, dt.float16)
    return result, zeros((0,)) if is_fast else bags, sizes, chosen


lowers("_embedding_bag")(_embedding_bag)
lowers("_embedding_bag_forward_only")(functools.partial(_embedding_bag, is_for_training=False))


def _bag_gradients(grad: Array, ids: Array, offsets: Array, bags: Array) -> tuple[Array, indexing.Selection]:
    """For each index, the gradient of its bag."""
    selection = slices_at(grad, 0, bags if bags.extents == ids.extents else _bag_of_each(ids, offsets[: grad.shape[0]]))
    return casts.widen(selection.read(grad)), selection


@lowers("_embedding_bag_backward")
def _embedding_bag_backward(
    _: Op,
    grad: Array,
    ids: Array,
    offsets: Array,
    bags: Array,
    sizes: Array,
    chosen: Array,
    count: int,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    weights: Array | None,
    padding: int,
) -> Result:
    if is_sparse or by_frequency:
        raise Unsupported("its gradient is sparse, or scaled by frequencies that differ between eager's kernels.")
    rows, selection = _bag_gradients(grad, ids, offsets, bags)
    if _MODES[mode] == _MAX:
        is_used = (sizes[: grad.shape[0], None] > 0) & (chosen >= 0)
        table = zeros((count, grad.shape[1]), dtype=grad.dtype)
        return grouping.scatter_add(table, where(is_used, chosen, count), grad, mode="drop")
    if _MODES[mode] == _MEAN:
        inverses = 1 / casts.convert(maximum(sizes, 1), rows.dtype)
        rows = rows * scatter.rows_at(inverses, selection.indices[0])[:, None]
    if weights is not None:
        rows = rows * casts.widen(views.reshape(weights, (ids.shape[0], 1)))
    return table_gradient(rows, ids, count, padding, by_frequency=False)


@lowers("_embedding_bag_per_sample_weights_backward")
def _weights_backward(
    _: Op, grad: Array, table: Array, ids: Array, offsets: Array, bags: Array, _mode: int, padding: int
) -> Result:
    rows, _selection = _bag_gradients(grad, ids, offsets, bags)
    products = reductions.sum(rows * casts.widen(slices_at(table, 0, ids).read(table)), 1)
    return where(ids != padding, products, 0)
