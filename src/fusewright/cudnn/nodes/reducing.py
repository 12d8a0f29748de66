"""The reduction node, over whole axes or over groups of tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.cudnn.enums import data_type, reduction_mode
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.formats import converted
from fusewright.cudnn.nodes.operands import Groups, broadcasts
from fusewright.cudnn.registry import NOT_SET, node
from fusewright.cudnn.strides import listed
from fusewright.cudnn.translate import Call, Output, channels_last
from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ops import casts, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.scatter import scatter_add
from fusewright.ops.trace import guards


def _floats(x: Array) -> Array:
    return x if x.dtype.kind == "f" else casts.convert(x, dt.float64)


class _Mode(NamedTuple):
    """A reduction mode: `terms` maps the elements, `combine` reduces them, and `finish` takes the total and count."""

    combine: Callable[..., Array]
    identity: Callable[[dt.DType], Any]
    terms: Callable[[Array], Any] = lambda x: x
    finish: Callable[[Array, Any], Any] = lambda total, count: total


_SUM, _PRODUCT = _Mode(reductions.sum, lambda _: 0), _Mode(reductions.prod, lambda _: 1)
_MODES = {
    reduction_mode.ADD: _SUM,
    reduction_mode.MUL: _PRODUCT,
    reduction_mode.MIN: _Mode(reductions.min, lambda dtype: dt.limits(dtype)[1]),
    reduction_mode.MAX: _Mode(reductions.max, lambda dtype: dt.limits(dtype)[0]),
    reduction_mode.AMAX: _Mode(reductions.max, lambda _: 0, abs),
    reduction_mode.AVG: _SUM._replace(terms=_floats, finish=lambda total, count: total / count),
    reduction_mode.NORM1: _SUM._replace(terms=abs),
    reduction_mode.NORM2: _SUM._replace(terms=lambda x: el.square(_floats(x)), finish=lambda total, _: el.sqrt(total)),
    reduction_mode.MUL_NO_ZEROS: _PRODUCT._replace(terms=lambda x: el.where(x == 0, 1, x)),
}


def _reduced_axes(dim: Sequence[Index], whole: Sequence[Index]) -> list[int]:
    if not broadcasts(dim, whole):
        raise GraphError(
            f"the output has dim {listed(dim)}, which must be the input's {listed(whole)} with 1 for the reduced axes."
        )
    return [axis for axis, length in enumerate(dim) if length == 1]


def _grouped(mode: _Mode, terms: Array, dim: Sequence[Index], group_offset: Array) -> Any:
    if terms.ndim != 3 or terms.extents[0] != 1:
        raise GraphError(f"with group_offset, the input must have dim [1, T, N]; got {listed(terms)}.")
    groups = Groups("group_offset", group_offset, terms.extents[1])
    if len(dim) != 3 or not guards().equal(dim[0], groups.count):
        raise GraphError(
            f"the output has dim {listed(dim)}. With {guards().shown(groups.count)} group offsets, it must "
            "have three axes, and that length along the first."
        )
    axes = _reduced_axes((1, *dim[1:]), terms.extents)
    columns = [2] if 2 in axes else []
    count: Any = reductions.count_as_scalar(_floats(terms), columns)
    terms = mode.combine(terms, columns, keepdims=True)
    if 1 in axes:
        count = count * casts.convert(el.maximum(groups.sizes(), 1), count.dtype)[:, None, None]
    if 1 in axes and mode.combine is reductions.sum and terms.dtype.kind == "f":
        group = groups.of_rows()[None, :, None]
        places = [el.maximum(group, 0), iota(terms.extents, 0), iota(terms.extents, 2)]
        places = views.broadcast_together(places, "reduction")
        total = scatter_add((groups.count, 1, terms.extents[2]), el.where(group >= 0, terms, 0), places)
    else:
        total = el.where(groups.members()[:, :, None], terms, casts.convert(mode.identity(terms.dtype), terms.dtype))
        total = mode.combine(total, [1] if 1 in axes else [], keepdims=True)
    return mode.finish(total, count)


@node("::Y")
def reduction(
    call: Call,
    input: Array,
    mode: reduction_mode,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    group_offset: Array | None = None,
) -> Output:
    """Reduces over the axes that have length 1 in the output's dim.

    `group_offset` holds the first rows of G groups in an input [1, T, N], as a grouped matmul's `first_token_offset`
    does. The output is then [G, 1 or T, 1 or N], and each group is reduced by itself. Where a group has no element, it
    holds the mode's identity, or 0 for AVG.
    """
    dim = call.output_dim()
    if mode not in _MODES:
        raise GraphError("its mode is NOT_SET. Choose one.")
    chosen = _MODES[mode]
    terms = chosen.terms(casts.widen(converted(input, call.dtype)))
    if group_offset is not None:
        return channels_last(_grouped(chosen, terms, dim, group_offset))
    axes = _reduced_axes(dim, input.extents)
    count = reductions.count_as_scalar(_floats(terms), axes)
    return channels_last(chosen.finish(chosen.combine(terms, axes, keepdims=True), count))
