"""The sdpa nodes. Their many options share names, so each node passes all of its arguments to `SdpaBuilder`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.cudnn import enums
from fusewright.cudnn.description import Link, Scores
from fusewright.cudnn.enums import attention_implementation, data_type
from fusewright.cudnn.errors import cudnnGraphNotSupportedError
from fusewright.cudnn.nodes.call import Call, Output, require_dim, require_rank
from fusewright.cudnn.nodes.registry import NOT_SET, node
from fusewright.cudnn.nodes.scaling import block_scales, for_each_element
from fusewright.cudnn.nodes.sdpa_builder import SdpaBuilder, has_stats, is_ragged, window_of
from fusewright.ir import dtypes as dt
from fusewright.ir.attention import Element
from fusewright.ops import casts, views
from fusewright.ops.array import Array
from fusewright.ops.attention import float8
from fusewright.ops.attention.passes import FLOATS, Units
from fusewright.ops.elementwise import where

_TOP_LEFT = enums.diagonal_alignment.TOP_LEFT
#: (probability, seed, offset), or (mask, scale) which multiply the weights, or (mask, scale, inverse of the scale).
_Dropout = tuple[float, Array, Array] | tuple[Array, Array] | tuple[Array, Array, Link] | None
_GRADIENTS, _AMAXES = ("::dQ", "::dK", "::dV"), ("::Amax_dQ", "::Amax_dK", "::Amax_dV")


def _forward_outputs(given: Mapping[str, Any]) -> Sequence[bool]:
    window_of(given)
    return True, has_stats(given), True, True


def _backward_outputs(given: Mapping[str, Any]) -> Sequence[bool]:
    window_of(given)
    return [True] * 7


def _summed_in(call: Call, *outputs: int) -> dt.DType:
    """The dtype that the attention kernel stores: the outputs' own if it can round to that, or else float32."""
    dtype, *others = {call.format(call.output(position)) for position in outputs}
    return dtype.dtype if dtype.dtype in FLOATS and not dtype.code and not others else dt.float32


def _amax(x: Array) -> Array:
    return views.reshaped(float8.greatest(x), (1, 1, 1, 1))


@node("::O", "::Stats", names=["sdpa", "scaled_dot_product_flash_attention"], wanted=_forward_outputs)
def sdpa(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    is_inference: bool | None = None,
    attn_scale: Array | float | None = None,
    bias: Array | None = None,
    block_mask: Array | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: _Dropout = None,
    rng_dump: Link | None = None,
    paged_attention_k_table: Array | None = None,
    paged_attention_v_table: Array | None = None,
    paged_attention_max_seq_len_kv: int | None = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    score_mod: Scores | None = None,
    generate_stats: bool | None = None,
    implementation: attention_implementation = attention_implementation.AUTO,
    score_max: Link | None = None,
    score_sum_exp: Link | None = None,
    sink_token: Array | None = None,
    unfuse_fma: bool = False,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    cu_seq_len_q: Array | None = None,
    cu_seq_len_kv: Array | None = None,
    stats_use_log2: bool = False,
) -> list[Output | Array]:
    """Attention on [B, H, S, D], and each query's log-sum-exp. `score_mod(graph, scores)` adds pointwise nodes.

    A side's lengths are B numbers in `seq_len_*`, or their B + 1 prefix sums in `cu_seq_len_*`. Neither says where a
    sequence lies, which is up to the tensors' strides and ragged offsets.
    """
    builder = SdpaBuilder(locals(), (q, k, v))
    found = builder.forward(_summed_in(call, 0))
    return [call.ordered(found.out, "q"), builder.stats(found)]


@node(*_GRADIENTS, names=["sdpa_backward", "scaled_dot_product_flash_attention_backward"], wanted=_backward_outputs)
def sdpa_backward(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    dO: Array,
    stats: Array,
    attn_scale: Array | float | None = None,
    bias: Array | None = None,
    dBias: Link | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window_length: int | None = None,
    diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    dropout: _Dropout = None,
    rng_dump: Link | None = None,
    use_deterministic_algorithm: bool = False,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    score_mod: Scores | None = None,
    score_mod_bprop: Scores | None = None,
    sink_token: Array | None = None,
    dSink_token: Link | None = None,
) -> list[Output]:
    """The gradients of `sdpa`, always deterministic. Without `score_mod_bprop`, `score_mod` is differentiated."""
    found = SdpaBuilder(locals(), (q, k, v)).backward(o, stats, dO, _summed_in(call, 0, 1, 2))
    return list(map(call.ordered, found.of_operands, "qkv"))


@node("::O", "::Stats", "::Amax_S", "::Amax_O", wanted=_forward_outputs)
def sdpa_fp8(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    descale_q: Array,
    descale_k: Array,
    descale_v: Array,
    descale_s: Array,
    scale_s: Array,
    scale_o: Array,
    is_inference: bool | None = None,
    attn_scale: Array | float | None = None,
    bias: Array | None = None,
    use_alibi_mask: bool = False,
    use_padding_mask: bool = False,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    sliding_window: int | None = None,
    diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
    left_bound: int | None = None,
    right_bound: int | None = None,
    dropout: _Dropout = None,
    rng_dump: Link | None = None,
    paged_attention_k_table: Array | None = None,
    paged_attention_v_table: Array | None = None,
    paged_attention_max_seq_len_kv: int | None = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    fn: Scores | None = None,
    generate_stats: bool | None = None,
    score_max: Link | None = None,
    score_sum_exp: Link | None = None,
    sink_token: Array | None = None,
    unfuse_fma: bool = False,
    implementation: attention_implementation = attention_implementation.AUTO,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    cu_seq_len_q: Array | None = None,
    cu_seq_len_kv: Array | None = None,
    stats_use_log2: bool = False,
) -> list[Output | Array]:
    """`sdpa` in float8. The weights times scale_s are rounded to q's data type. Amaxes are taken before scaling."""
    given = dict(locals())
    operands, units = zip(*map(float8.widened, "qkv", (q, k, v), (descale_q, descale_k, descale_v)), strict=True)
    rounding = float8.rounding_of("s", scale_s, descale_s, q.dtype)
    builder = SdpaBuilder(given, operands, Units(*units)._replace(weight=rounding))
    found = builder.forward(dt.float32)
    out = found.out * float8.one_number("scale_o", scale_o)
    return [call.ordered(out, "q"), builder.stats(found), _amax(found.max_weight), _amax(found.out)]


@node(*_GRADIENTS, *_AMAXES, "::Amax_dP", wanted=_backward_outputs)
def sdpa_fp8_backward(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    o: Array,
    dO: Array,
    stats: Array,
    descale_q: Array,
    descale_k: Array,
    descale_v: Array,
    descale_o: Array,
    descale_dO: Array,
    descale_s: Array,
    descale_dP: Array,
    scale_s: Array,
    scale_dQ: Array,
    scale_dK: Array,
    scale_dV: Array,
    scale_dP: Array,
    attn_scale: Array | float | None = None,
    use_padding_mask: bool = False,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
    left_bound: int | None = None,
    right_bound: int | None = None,
    use_deterministic_algorithm: bool = False,
    dropout: _Dropout = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    sink_token: Array | None = None,
    dSink_token: Link | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
) -> list[Output | Array]:
    """The scores' gradients times scale_dP are rounded to dO's data type."""
    given, descales = dict(locals()), (descale_q, descale_k, descale_v, descale_dO)
    (*operands, g), units = zip(*map(float8.widened, ("q", "k", "v", "dO"), (q, k, v, dO), descales), strict=True)
    roundings = map(float8.rounding_of, ("s", "dP"), (scale_s, scale_dP), (descale_s, descale_dP), (q.dtype, dO.dtype))
    out = casts.widen(o) * float8.one_number("descale_o", descale_o)
    found = SdpaBuilder(given, operands, Units._make((*units, *roundings))).backward(out, stats, g, dt.float32)
    scales = map(float8.one_number, ("scale_dQ", "scale_dK", "scale_dV"), (scale_dQ, scale_dK, scale_dV))
    scaled = (x * scale for x, scale in zip(found.of_operands, scales, strict=True))
    return [*map(call.ordered, scaled, "qkv"), *map(_amax, (*found.of_operands, found.max_ds))]


#: The shape of an MXFP8 block along an operand's rows, and down its columns.
_ALONG, _DOWN = (1, float8.BLOCK), (float8.BLOCK, 1)


class _Dequantised(NamedTuple):
    values: Array
    descales: Array  # broadcasts to the values


def _microscaled(call: Call, name: str, x: Array, descale: Link, sizes: tuple[int, int]) -> _Dequantised:
    """Dequantises MXFP8. cuDNN tiles column descales as one matrix [D, B * H * S / 32], and row descales by head."""
    if is_ragged(call, [name]):
        raise cudnnGraphNotSupportedError(f"{name} is ragged, and MXFP8 attention takes padded tensors. Use sdpa_fp8.")
    require_rank(4, **{name: x})
    scales = block_scales(call, f"descale_{name}", descale, x, sizes, joins_batch=sizes == _DOWN)
    value, unit = float8.widened(name, x, scales)
    if isinstance(unit.node, Element):  # there is only one block
        value = casts.convert(casts.widen(value) * Array(unit.node.source), value.dtype)
    return _Dequantised(value, for_each_element(scales, x, sizes))


def _from_both_copies(call: Call, name: str, given: Mapping[str, Any]) -> Array:
    """An operand that is quantised both by rows and by columns, in bfloat16.

    Descales are powers of two, so the copies round alike but for underflow. Where the rows' copy has underflowed, the
    columns' is taken if its descale is smaller.
    """
    codes = given[name]
    require_dim(codes.extents, {f"{name}_T": given[f"{name}_T"]})
    rows, columns = (
        _microscaled(call, key, given[key], given[f"descale_{key}"], sizes)
        for key, sizes in ((name, _ALONG), (f"{name}_T", _DOWN))
    )
    has_underflowed = abs(casts.widen(codes)) < casts.finfo(codes.dtype).smallest_normal
    is_finer = casts.widen(columns.descales) < casts.widen(rows.descales)
    chosen: Array = where(has_underflowed & is_finer, columns.values, rows.values)
    return chosen


@node("::O", "::Stats", "::Amax_O", wanted=_forward_outputs)
def sdpa_mxfp8(
    call: Call,
    q: Array,
    k: Array,
    v: Array,
    descale_q: Link,
    descale_k: Link,
    descale_v: Link,
    attn_scale: Array | float | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
    diagonal_band_left_bound: int | None = None,
    diagonal_band_right_bound: int | None = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    *,
    generate_stats: bool | None,
    sink_token: Array | None = None,
    unfuse_fma: bool = False,
    implementation: attention_implementation = attention_implementation.AUTO,
    use_padding_mask: bool = False,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
    cu_seq_len_q: Array | None = None,
    cu_seq_len_kv: Array | None = None,
    paged_attention_k_table: Array | None = None,
    paged_attention_v_table: Array | None = None,
    paged_attention_max_seq_len_kv: int | None = None,
) -> list[Output | Array]:
    """q and k have a descale for each 32 values of a row, and v for each 32 of a column."""
    given = dict(locals())
    if paged_attention_k_table is not None or paged_attention_v_table is not None:
        raise cudnnGraphNotSupportedError("MXFP8 attention takes no page tables. Use sdpa_fp8, or padded k and v.")
    parts = ("q", q, descale_q, _ALONG), ("k", k, descale_k, _ALONG), ("v", v, descale_v, _DOWN)
    found = SdpaBuilder(given, [_microscaled(call, *part).values for part in parts]).forward(dt.float32)
    return [call.ordered(found.out, "q"), found.lse[..., None], _amax(found.out)]


@node(*_GRADIENTS, *_AMAXES, wanted=_backward_outputs)
def sdpa_mxfp8_backward(
    call: Call,
    q: Array,
    q_T: Array,
    k: Array,
    k_T: Array,
    v: Array,
    o_f16: Array,
    dO_f16: Array,
    dO: Array,
    dO_T: Array,
    stats: Array,
    descale_q: Link,
    descale_q_T: Link,
    descale_k: Link,
    descale_k_T: Link,
    descale_v: Link,
    descale_dO: Link,
    descale_dO_T: Link,
    attn_scale: Array | float | None = None,
    use_padding_mask: bool = False,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    use_causal_mask: bool = False,
    use_causal_mask_bottom_right: bool = False,
    diagonal_alignment: enums.diagonal_alignment = _TOP_LEFT,
    left_bound: int | None = None,
    right_bound: int | None = None,
    use_deterministic_algorithm: bool = False,
    dropout: _Dropout = None,
    compute_data_type: data_type = NOT_SET,
    name: str = "",
    sink_token: Array | None = None,
    dSink_token: Link | None = None,
    max_total_seq_len_q: int | None = None,
    max_total_seq_len_kv: int | None = None,
) -> list[Output | Array]:
    """q, k, v and dO have a descale for each 32 values of a row, and q_T, k_T and dO_T for each 32 of a column.

    The two copies are quantised from one tensor. Each row's sum of O * dO is taken from o_f16 and dO_f16.
    """
    given = dict(locals())
    operands = [_from_both_copies(call, name, given) for name in "qk"]
    operands.append(_microscaled(call, "v", v, descale_v, _ALONG).values)
    g = _from_both_copies(call, "dO", given)
    found = SdpaBuilder(given, operands).backward(o_f16, stats, g, dt.float32, dO_f16)
    return [*map(call.ordered, found.of_operands, "qkv"), *map(_amax, found.of_operands)]
