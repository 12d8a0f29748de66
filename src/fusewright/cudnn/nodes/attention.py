"""The sdpa nodes. `SdpaOptions` has the types and defaults of their options, and `SdpaBuilder` applies them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fusewright.cudnn.description import Link
from fusewright.cudnn.errors import cudnnGraphNotSupportedError
from fusewright.cudnn.nodes.operands import require_dim, require_rank
from fusewright.cudnn.nodes.scaling import block_scales, repeated_scales
from fusewright.cudnn.nodes.sdpa_builder import SdpaBuilder, SdpaOptions, is_ragged
from fusewright.cudnn.registry import F, SharedOptions, node
from fusewright.cudnn.translate import Call, Output
from fusewright.ir import dtypes as dt
from fusewright.ir.attention import Element
from fusewright.ops import casts, views
from fusewright.ops.array import Array
from fusewright.ops.attention import float8
from fusewright.ops.attention.passes import FLOATS, Units
from fusewright.ops.elementwise import where

_GRADIENTS, _AMAXES = ("::dQ", "::dK", "::dV"), ("::Amax_dQ", "::Amax_dK", "::Amax_dV")

# The options that each node takes after its operands, in cuDNN's order. The float8 backward nodes take the same.
_FORWARD = SharedOptions(
    SdpaOptions,
    """is_inference attn_scale bias block_mask use_alibi_mask use_padding_mask seq_len_q seq_len_kv use_causal_mask
    use_causal_mask_bottom_right sliding_window_length diagonal_alignment diagonal_band_left_bound
    diagonal_band_right_bound dropout rng_dump paged_attention_k_table paged_attention_v_table
    paged_attention_max_seq_len_kv compute_data_type name score_mod generate_stats implementation score_max
    score_sum_exp sink_token unfuse_fma max_total_seq_len_q max_total_seq_len_kv cu_seq_len_q cu_seq_len_kv
    stats_use_log2""",
)
_BACKWARD = SharedOptions(
    SdpaOptions,
    """attn_scale bias dBias use_alibi_mask use_padding_mask seq_len_q seq_len_kv max_total_seq_len_q
    max_total_seq_len_kv use_causal_mask use_causal_mask_bottom_right sliding_window_length diagonal_alignment
    diagonal_band_left_bound diagonal_band_right_bound dropout rng_dump use_deterministic_algorithm compute_data_type
    name score_mod score_mod_bprop sink_token dSink_token""",
)
_FP8 = SharedOptions(
    SdpaOptions,
    """is_inference attn_scale bias use_alibi_mask use_padding_mask seq_len_q seq_len_kv use_causal_mask
    use_causal_mask_bottom_right sliding_window diagonal_alignment left_bound right_bound dropout rng_dump
    paged_attention_k_table paged_attention_v_table paged_attention_max_seq_len_kv compute_data_type name fn
    generate_stats score_max score_sum_exp sink_token unfuse_fma implementation max_total_seq_len_q
    max_total_seq_len_kv cu_seq_len_q cu_seq_len_kv stats_use_log2""",
)
_FP8_BACKWARD = SharedOptions(
    SdpaOptions,
    """attn_scale use_padding_mask seq_len_q seq_len_kv use_causal_mask use_causal_mask_bottom_right diagonal_alignment
    left_bound right_bound use_deterministic_algorithm dropout compute_data_type name sink_token dSink_token
    max_total_seq_len_q max_total_seq_len_kv""",
)
_MXFP8 = SharedOptions(
    SdpaOptions,
    """attn_scale use_causal_mask use_causal_mask_bottom_right diagonal_alignment diagonal_band_left_bound
    diagonal_band_right_bound compute_data_type name generate_stats sink_token unfuse_fma implementation
    use_padding_mask seq_len_q seq_len_kv max_total_seq_len_q max_total_seq_len_kv cu_seq_len_q cu_seq_len_kv
    paged_attention_k_table paged_attention_v_table paged_attention_max_seq_len_kv""",
    required=("generate_stats",),
)


def _sdpa_node(*suffixes: str, **fields: Any) -> Callable[[F], F]:
    """As `node`. Options that contradict each other are refused as soon as the node is added."""

    def omitted(given: Mapping[str, Any]) -> list[str]:
        given["options"].window()
        return ["::Stats"] if "::Stats" in suffixes and not given["options"].has_stats() else []

    return node(*suffixes, omitted=omitted, **fields)


def _stored_dtype(call: Call, *outputs: int) -> dt.DType:
    """The dtype that the attention kernel stores: the outputs' own if it can round to that, or else float32."""
    dtype, *others = {call.format(call.output(position)) for position in outputs}
    return dtype.dtype if dtype.dtype in FLOATS and not dtype.code and not others else dt.float32


def _amax(x: Array) -> Array:
    return views.reshaped(float8.greatest(x), (1, 1, 1, 1))


@_sdpa_node("::O", "::Stats", names=["sdpa", "scaled_dot_product_flash_attention"], options=_FORWARD)
def sdpa(call: Call, q: Array, k: Array, v: Array, options: SdpaOptions) -> list[Output | Array]:
    """Attention on [B, H, S, D], and each query's log-sum-exp. `score_mod(graph, scores)` adds pointwise nodes.

    A side's lengths are B numbers in `seq_len_*`, or their B + 1 prefix sums in `cu_seq_len_*`. Neither says where a
    sequence lies, which is up to the tensors' strides and ragged offsets.
    """
    builder = SdpaBuilder(call, options, (q, k, v))
    found = builder.forward(_stored_dtype(call, 0))
    return [builder.output(found.out, "q"), builder.stats(found)]


@_sdpa_node(*_GRADIENTS, names=["sdpa_backward", "scaled_dot_product_flash_attention_backward"], options=_BACKWARD)
def sdpa_backward(
    call: Call, q: Array, k: Array, v: Array, o: Array, dO: Array, stats: Array, options: SdpaOptions
) -> list[Output]:
    """The gradients of `sdpa`, always deterministic. Without `score_mod_bprop`, `score_mod` is differentiated."""
    builder = SdpaBuilder(call, options, (q, k, v, dO))
    found = builder.backward(o, stats, _stored_dtype(call, 0, 1, 2))
    return list(map(builder.output, found.of_operands, "qkv"))


@_sdpa_node("::O", "::Stats", "::Amax_S", "::Amax_O", options=_FP8)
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
    options: SdpaOptions,
) -> list[Output | Array]:
    """`sdpa` in float8. The weights times scale_s are rounded to q's data type. Amaxes are taken before scaling."""
    operands, units = zip(*map(float8.widened, "qkv", (q, k, v), (descale_q, descale_k, descale_v)), strict=True)
    rounding = float8.rounding_of("s", scale_s, descale_s, q.dtype)
    builder = SdpaBuilder(call, options, operands, Units(*units)._replace(weight=rounding))
    found = builder.forward(dt.float32)
    out = found.out * float8.one_number("scale_o", scale_o)
    return [builder.output(out, "q"), builder.stats(found), _amax(found.max_weight), _amax(found.out)]


@_sdpa_node(*_GRADIENTS, *_AMAXES, "::Amax_dP", options=_FP8_BACKWARD)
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
    options: SdpaOptions,
) -> list[Output | Array]:
    """The scores' gradients times scale_dP are rounded to dO's data type."""
    descales = descale_q, descale_k, descale_v, descale_dO
    operands, units = zip(*map(float8.widened, ("q", "k", "v", "dO"), (q, k, v, dO), descales), strict=True)
    roundings = map(float8.rounding_of, ("s", "dP"), (scale_s, scale_dP), (descale_s, descale_dP), (q.dtype, dO.dtype))
    out = casts.widen(o) * float8.one_number("descale_o", descale_o)
    builder = SdpaBuilder(call, options, operands, Units._make((*units, *roundings)))
    found = builder.backward(out, stats, dt.float32)
    scales = map(float8.one_number, ("scale_dQ", "scale_dK", "scale_dV"), (scale_dQ, scale_dK, scale_dV))
    scaled = (x * scale for x, scale in zip(found.of_operands, scales, strict=True))
    return [*map(builder.output, scaled, "qkv"), *map(_amax, (*found.of_operands, found.max_ds))]


#: The shape of an MXFP8 block along an operand's rows, and down its columns.
_ALONG, _DOWN = (1, float8.BLOCK), (float8.BLOCK, 1)


class _Dequantised(NamedTuple):
    values: Array
    descales: Array  # broadcasts to the values


def _dequantised(call: Call, name: str, x: Array, descale: Link, sizes: tuple[int, int]) -> _Dequantised:
    """Dequantises MXFP8. cuDNN tiles column descales as one matrix [D, B * H * S / 32], and row descales by head."""
    if is_ragged(call, [name]):
        raise cudnnGraphNotSupportedError(f"{name} is ragged, and MXFP8 attention takes padded tensors. Use sdpa_fp8.")
    require_rank(4, **{name: x})
    scales = block_scales(call, f"descale_{name}", descale, x, sizes, joins_batch=sizes == _DOWN)
    value, unit = float8.widened(name, x, scales)
    if isinstance(unit.node, Element):  # there is only one block
        value = casts.convert(casts.widen(value) * Array(unit.node.source), value.dtype)
    return _Dequantised(value, repeated_scales(scales, x, sizes))


def _from_both_copies(call: Call, name: str, codes: Array, descale: Link, codes_T: Array, descale_T: Link) -> Array:
    """An operand that is quantised both by rows and by columns, in bfloat16.

    Descales are powers of two, so the copies round alike but for underflow. Where the rows' copy has underflowed, the
    columns' is taken if its descale is smaller.
    """
    require_dim(codes.extents, {f"{name}_T": codes_T})
    rows = _dequantised(call, name, codes, descale, _ALONG)
    columns = _dequantised(call, f"{name}_T", codes_T, descale_T, _DOWN)
    has_underflowed = abs(casts.widen(codes)) < casts.finfo(codes.dtype).smallest_normal
    is_finer = casts.widen(columns.descales) < casts.widen(rows.descales)
    return where(has_underflowed & is_finer, columns.values, rows.values)


@_sdpa_node("::O", "::Stats", "::Amax_O", options=_MXFP8)
def sdpa_mxfp8(
    call: Call, q: Array, k: Array, v: Array, descale_q: Link, descale_k: Link, descale_v: Link, options: SdpaOptions
) -> list[Output | Array]:
    """q and k have a descale for each 32 values of a row, and v for each 32 of a column."""
    if options.paged_attention_k_table is not None or options.paged_attention_v_table is not None:
        raise cudnnGraphNotSupportedError("MXFP8 attention takes no page tables. Use sdpa_fp8, or padded k and v.")
    parts = ("q", q, descale_q, _ALONG), ("k", k, descale_k, _ALONG), ("v", v, descale_v, _DOWN)
    found = SdpaBuilder(call, options, [_dequantised(call, *part).values for part in parts]).forward(dt.float32)
    return [call.ordered(found.out, "q"), found.lse[..., None], _amax(found.out)]


@_sdpa_node(*_GRADIENTS, *_AMAXES, options=_FP8_BACKWARD)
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
    options: SdpaOptions,
) -> list[Output | Array]:
    """q, k, v and dO have a descale for each 32 values of a row, and q_T, k_T and dO_T for each 32 of a column.

    The two copies are quantised from one tensor. Each row's sum of O * dO is taken from o_f16 and dO_f16.
    """
    q = _from_both_copies(call, "q", q, descale_q, q_T, descale_q_T)
    k = _from_both_copies(call, "k", k, descale_k, k_T, descale_k_T)
    v = _dequantised(call, "v", v, descale_v, _ALONG).values
    g = _from_both_copies(call, "dO", dO, descale_dO, dO_T, descale_dO_T)
    found = SdpaBuilder(call, options, (q, k, v, g)).backward(o_f16, stats, dt.float32, dO_f16)
    return [*map(call.ordered, found.of_operands, "qkv"), *map(_amax, found.of_operands)]
