"""Attention for the reference: a dense graph, with error bounds that allow for a kernel's roundings."""

import functools
from collections.abc import Mapping
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import Attention, opened
from fusewright.ir.graph import Graph
from fusewright.ir.nodes import CTemplates, Input, Primitive
from fusewright.ops import casts
from fusewright.ops.array import Array
from fusewright.ops.attention import dense
from fusewright.ops.pointwise import apply
from fusewright.ops.trace import Trace


def _maybe_rounded(x: Array, dtype: dt.DType) -> Array:
    """x, with bounds that allow a kernel to round it to the dtype after scaling by any power of two."""
    info, single = casts.finfo(dtype), casts.finfo(dt.float32)
    loosened = Primitive("loosened", lambda x: x, CTemplates(), ulps=4 + info.eps / single.eps)
    least = (apply(loosened, [casts.convert(1, dt.float32)], dt.float32) - 1) * info.smallest_normal
    return apply(loosened, [x], dt.float32) + least


def written_out(node: Attention, symbols: Mapping[str, Any]) -> Graph:
    """The node as a graph of its arguments, at this call's sizes."""
    size = functools.partial(ix.evaluate, values=symbols)
    inputs = [Input((), tuple(map(size, arg.shape)), arg.dtype, at) for at, arg in enumerate(node.args)]
    with Trace().active():
        spec = opened(node.with_args(inputs), size)
        return Graph((), (dense.written_out(spec, node.result, list(map(Array, inputs)), _maybe_rounded).node,))
