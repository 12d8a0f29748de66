"""Matmuls and convolutions. They accumulate in float32 or int32, or in float64 if that is the compute type."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.cudnn import enums, strides
from fusewright.cudnn.enums import data_type, moe_grouped_matmul_mode
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes.operands import Groups, integers_of, one_number, require_bounded_steps, require_rank
from fusewright.cudnn.registry import NOT_SET, SharedOptions, node
from fusewright.cudnn.strides import listed
from fusewright.cudnn.translate import Call, Output, channels_last
from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ir.nodes import MatmulSpec
from fusewright.ops import casts, convolution, indexing, linalg, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.float8 import greatest
from fusewright.ops.creation import full, iota
from fusewright.ops.elementwise import where
from fusewright.ops.trace import guards


def _operands(call: Call, a: Array, b: Array) -> tuple[Array, Array, dict[str, Any]]:
    """Converts a matmul's operands to a common dtype. Also returns its `dtype` and `tf32` options."""
    if call.dtype is dt.float64:
        a, b = map(call.wide, (a, b))
    elif not (a.dtype.bits == b.dtype.bits == 8 and (a.dtype.kind == "f") == (b.dtype.kind == "f")):
        narrow = dt.float16 if dt.float16 in (a.dtype, b.dtype) else dt.bfloat16
        a, b = (casts.convert(x, narrow) if dt.is_float8(x.dtype) else x for x in (a, b))
    a, b = linalg.promoted(call.operation.kind, a, b)
    return a, b, {"dtype": dt.accumulator_dtype(a.dtype), "tf32": call.uses_tf32(a.dtype)}


def _matmul(call: Call, a: Array, b: Array) -> Array:
    if a.ndim != b.ndim or a.ndim < 2:
        shapes = " and ".join(str(listed(x)) for x in (a, b))
        raise GraphError(f"A and B must have equally many dimensions, two or more; got dims {shapes}.")
    for axis in range(a.ndim - 2):  # as in GQA, the smaller batch repeats each matrix
        few, many = sorted((a, b), key=lambda x: guards().value(x.extents[axis]))
        if few.extents[axis] not in (0, 1) and not guards().equal(few.extents[axis], many.extents[axis]):
            more = views.repeat(few, many.shape[axis] // few.shape[axis], axis=axis)
            a, b = (more, b) if few is a else (a, more)
    a, b, options = _operands(call, a, b)
    return linalg.matmul(a, b, **options)


@node("::C")
def matmul(call: Call, A: Array, B: Array, compute_data_type: data_type = NOT_SET, padding: float = 0.0) -> Array:
    """[..., M, K] times [..., K, N]. `padding` fills what lies beyond overrides, which only `matmul_fp8` takes."""
    return _matmul(call, A, B)


def _within(name: str, limit: Array, x: Array, axis: int) -> Array:
    """Whether each element lies before its matrix's limit along one of the last two axes."""
    require_rank(x.ndim, **{name: limit})
    if limit.dtype.kind not in "iu" or limit.extents[-2:] != (1, 1):
        raise GraphError(f"{name} must have an integer for each matrix, as [..., 1, 1].")
    inside: Array = iota(x.extents, x.ndim + axis) < limit
    return inside


@node("::C", "::Amax_C")
def matmul_fp8(
    call: Call,
    A: Array,
    B: Array,
    descale_A: Array,
    descale_B: Array,
    scale_C: Array,
    m_override: Array | None = None,
    n_override: Array | None = None,
    k_override: Array | None = None,
    padding: float = 0.0,
) -> list[Array]:
    """A @ B times the descales and scale_C, and its amax before scale_C. Overrides shorten each matrix."""
    if k_override is not None:
        A, B = (where(_within("k_override", k_override, x, axis), x, False) for x, axis in ((A, -1), (B, -2)))
    scales = {"descale_A": descale_A, "descale_B": descale_B, "scale_C": scale_C}
    of_a, of_b, of_c = (call.wide(one_number(*item)) for item in scales.items())
    total = call.wide(_matmul(call, A, B)) * of_a * of_b
    result = total * of_c
    for name, limit, axis in (("m_override", m_override, -2), ("n_override", n_override, -1)):
        if limit is not None:
            inside = _within(name, limit, total, axis)
            total, result = where(inside, total, 0), where(inside, result, padding)
    return [result, views.reshaped(greatest(total), (1,) * total.ndim)]


class _Geometry(NamedTuple):
    pre_padding: list[int] = []  # noqa: RUF012
    post_padding: list[int] = []  # noqa: RUF012
    stride: list[int] = []  # noqa: RUF012
    dilation: list[int] = []  # noqa: RUF012
    convolution_mode: enums.convolution_mode = enums.convolution_mode.CROSS_CORRELATION

    def as_correlation(self, weight: Array) -> Array:
        is_flipped = self.convolution_mode is enums.convolution_mode.CONVOLUTION
        return views.flip(weight, axis=tuple(range(2, weight.ndim))) if is_flipped else weight


_CONVOLUTION: dict[str, Any] = {
    "options": SharedOptions(_Geometry),
    "shorthand": ("padding", ("pre_padding", "post_padding")),
}


def _convolved(
    call: Call, given: _Geometry, op: Callable[..., Array], a: Array, b: Array, channels: Sequence[Index], *shape: Any
) -> Array:
    """Applies a convolution or one of its gradients. `channels` has the image's and the filter's channel counts."""
    for name in ("pre_padding", "post_padding", "stride", "dilation"):
        items = getattr(given, name)
        if len(items) != a.ndim - 2:
            raise GraphError(f"{name} is {list(items)}, and must have an item for each of {a.ndim - 2} spatial axes.")
        require_bounded_steps(**{name: items})
    a, b, options = _operands(call, a, b)
    groups = max(1, guards().value(channels[0]) // max(1, guards().value(channels[1])))
    padding = list(zip(given.pre_padding, given.post_padding, strict=True))
    return op(a, b, *shape, stride=given.stride, padding=padding, dilation=given.dilation, groups=groups, **options)


def _channels(*dims: Sequence[Index]) -> list[Index]:
    if {len(dim) for dim in dims} not in ({3}, {4}, {5}):
        shapes = " and ".join(str(listed(dim)) for dim in dims)
        raise GraphError(f"the image and the filter must both have 3, 4 or 5 dimensions, got dims {shapes}.")
    return [dim[1] for dim in dims]


@node("::Y", **_CONVOLUTION)
def conv_fprop(call: Call, image: Array, weight: Array, options: _Geometry) -> Output:
    """Convolves an image [N, C, ...] with filters [K, C / groups, ...]. One `padding` may replace the two."""
    channels = _channels(image.extents, weight.extents)
    return channels_last(_convolved(call, options, convolution.conv, image, options.as_correlation(weight), channels))


@node("::DX", **_CONVOLUTION)
def conv_dgrad(call: Call, loss: Array, filter: Array, options: _Geometry) -> Output:
    """The gradient of a convolution's image. The output needs `set_dim`."""
    channels, weight = _channels(call.output_dim(), filter.extents), options.as_correlation(filter)
    return channels_last(
        _convolved(call, options, convolution.conv_data_gradient, loss, weight, channels, call.output_dim())
    )


@node("::DW", **_CONVOLUTION)
def conv_wgrad(call: Call, image: Array, loss: Array, options: _Geometry) -> Output:
    """The gradient of a convolution's filters. The output needs `set_dim`."""
    channels = _channels(image.extents, call.output_dim())
    found = _convolved(call, options, convolution.conv_weight_gradient, loss, image, channels, call.output_dim())
    return channels_last(options.as_correlation(found))


def _rows(**operands: Array) -> list[Array]:
    require_rank(3, **operands)
    for name, x in operands.items():
        if x.extents[0] != 1:
            raise GraphError(f"{name} must have dim [1, tokens, size], got {listed(x)}.")
    return [x[0] for x in operands.values()]


def routed(
    token: Array,
    weight: Array,
    first_token_offset: Array,
    token_index: Array | None,
    token_ks: Array | None,
    mode: moe_grouped_matmul_mode,
    top_k: int,
    rounded: Callable[[Array], Array],
    tf32: bool = False,
) -> Array:
    """Computes `moe_grouped_matmul` for operands that already have a common dtype.

    The sums are `rounded` before they are masked and moved, so that the matmul stores no wider result.
    """
    modes, (rows,) = moe_grouped_matmul_mode, _rows(token=token)
    require_rank(3, weight=weight)
    if mode is not modes.NONE and token_index is None:
        raise GraphError(f"mode {mode.name} needs token_index.")
    places = None if token_index is None else casts.convert(integers_of("token_index", token_index), dt.int64)
    rows = indexing.take(rows, places, axis=0) if mode is modes.GATHER else rows
    groups = Groups("first_token_offset", first_token_offset, rows.extents[0])
    ends = groups.bounds[1:]
    if not guards().equal(ends.extents[0], weight.extents[0]):  # each batch has a group for each expert
        weight = views.tile(weight, (ends.shape[0] // max(weight.shape[0], 1), 1, 1))
    total = linalg.grouped_matmul(rows, weight, ends, dtype=dt.accumulator_dtype(rows.dtype), tf32=tf32)
    total = where(iota((rows.extents[0], 1), 0) >= groups.first, rounded(total), 0)
    if mode is modes.SCATTER:
        if token_ks is None or places is None or top_k < 1:
            raise GraphError("mode SCATTER needs token_ks, and a top_k of 1 or more.")
        places = places * top_k + casts.convert(integers_of("token_ks", token_ks), dt.int64)
        # The copy into the caller's array gathers the rows, so no array has to be filled with zeros first.
        sources = indexing.put(full(total.shape[:1], total.shape[0]), places, iota(total.extents[:1], 0))
        total = indexing.take(total, sources, axis=0, mode="fill")
    return views.expand_dims(total, 0)


@node("::Output")
def moe_grouped_matmul(
    call: Call,
    token: Array,
    weight: Array,
    first_token_offset: Array,
    token_index: Array | None = None,
    token_ks: Array | None = None,
    mode: moe_grouped_matmul_mode = moe_grouped_matmul_mode.NONE,
    compute_data_type: data_type = data_type.FLOAT,
    top_k: int = 0,
) -> Array:
    """Each run of tokens [1, T, K] times its expert's matrix of [E, K, N].

    GATHER reads row r from token_index[r]. SCATTER writes it to token_index[r] * top_k + token_ks[r].
    """
    token, weight, options = _operands(call, token, weight)
    rounded = functools.partial(call.rounded, call.output())
    return routed(token, weight, first_token_offset, token_index, token_ks, mode, top_k, rounded, options["tf32"])


@node("::DWeight")
def moe_grouped_matmul_bwd(
    call: Call, doutput: Array, token: Array, first_token_offset: Array, compute_data_type: data_type = data_type.FLOAT
) -> Output:
    """The gradient of the experts' matrices."""
    g, rows, options = _operands(call, *_rows(doutput=doutput, token=token))
    if not guards().equal(g.extents[0], rows.extents[0]) or g.dtype.kind != "f":
        raise GraphError("doutput and token must be floats, with equally many tokens.")
    # The rows before the first group form an extra group, whose result is dropped.
    ends = Groups("first_token_offset", first_token_offset, rows.extents[0]).bounds
    found = linalg.matmul_node(rows.mT, g, MatmulSpec(options["tf32"], "terms"), ends)[1:]
    if (dim := call.declared(call.output())[0]) and len(dim) == 3 and not guards().equal(dim[0], found.extents[0]):
        found = reductions.sum(views.reshape(found, (-1, *dim)), 0)  # each batch has a group for each expert
    return Output(found, strides.dense(found.extents, [0, 2, 1]).stride)
