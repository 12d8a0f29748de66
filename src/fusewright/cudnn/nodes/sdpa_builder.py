"""Builds the attention op from the options of cuDNN's sdpa nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusewright.cudnn import enums, strides
from fusewright.cudnn.description import Link, Scores
from fusewright.cudnn.enums import attention_implementation
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes.operands import (
    integers_of,
    lengths_from,
    one_number,
    require_dim,
    require_rank,
    summed_to_dim,
)
from fusewright.cudnn.nodes.sampling import random_key
from fusewright.cudnn.nodes.scores import page_table_of, unpaged
from fusewright.cudnn.packing import Packing
from fusewright.cudnn.strides import listed
from fusewright.cudnn.translate import Call, Output, Scoring
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import (
    COTANGENT,
    FEW_QUERIES,
    KEY,
    MAX_HEAD_SIZE,
    MAX_SEQUENCE_LENGTH,
    PLACES,
    QUERY,
    VALUE,
)
from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index
from fusewright.ops import casts, quick, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.attention import scores
from fusewright.ops.attention.nodes import place
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.passes import AttentionCall, Backward, Forward, Units
from fusewright.ops.attention.scalars import element, on_grid
from fusewright.ops.creation import full, zeros
from fusewright.ops.elementwise import where
from fusewright.ops.trace import differentiated, guards

#: (probability, seed, offset), or (mask, scale) which multiply the weights, or (mask, scale, inverse of the scale).
_Dropout = tuple[float, Array, Array] | tuple[Array, Array] | tuple[Array, Array, Link] | None
#: The inputs that have a row for each query, and for each key.
_SIDES = {"q": ("q", "o", "dO", "stats"), "kv": ("k", "v")}


class SdpaOptions(NamedTuple):
    """The options of all the sdpa nodes. One that a node lacks has its default."""

    # The scores and the weights.
    attn_scale: Array | float | None = None
    bias: Array | None = None
    use_alibi_mask: bool = False
    score_mod: Scores | None = None
    fn: Scores | None = None
    score_mod_bprop: Scores | None = None
    sink_token: Array | None = None
    dropout: _Dropout = None
    # The masks.
    block_mask: Array | None = None
    use_causal_mask: bool = False
    use_causal_mask_bottom_right: bool = False
    diagonal_alignment: enums.diagonal_alignment = enums.diagonal_alignment.TOP_LEFT
    sliding_window_length: int | None = None
    sliding_window: int | None = None
    diagonal_band_left_bound: int | None = None
    left_bound: int | None = None
    diagonal_band_right_bound: int | None = None
    right_bound: int | None = None
    # The sequences.
    use_padding_mask: bool = False
    seq_len_q: Array | None = None
    seq_len_kv: Array | None = None
    cu_seq_len_q: Array | None = None
    cu_seq_len_kv: Array | None = None
    max_total_seq_len_q: int | None = None
    max_total_seq_len_kv: int | None = None
    paged_attention_k_table: Array | None = None
    paged_attention_v_table: Array | None = None
    paged_attention_max_seq_len_kv: int | None = None
    # The other outputs.
    generate_stats: bool | None = None
    is_inference: bool | None = None
    stats_use_log2: bool = False
    score_max: Link | None = None
    score_sum_exp: Link | None = None
    rng_dump: Link | None = None
    dBias: Link | None = None
    dSink_token: Link | None = None
    # These change nothing.
    implementation: attention_implementation = attention_implementation.AUTO
    unfuse_fma: bool = False
    use_deterministic_algorithm: bool = False

    def has_stats(self) -> bool:
        if (self.generate_stats is None) == (self.is_inference is None):
            raise GraphError("give exactly one of generate_stats and is_inference.")
        return bool(self.generate_stats or self.is_inference is False)

    def one_of(self, *names: str) -> Any:
        """The value of whichever of these synonyms is given, or None."""
        found = [name for name in names if getattr(self, name) is not None and getattr(self, name) is not False]
        if len(found) > 1:
            raise GraphError(f"{' and '.join(found)} say the same thing. Give one of them.")
        return getattr(self, found[0]) if found else None

    def window(self) -> dict[str, Any]:
        """The `window` and `align` options of `fw.attention`, from any of cuDNN's ways to give a diagonal band."""
        left = self.one_of("sliding_window_length", "sliding_window", "diagonal_band_left_bound", "left_bound")
        right = self.one_of(
            "use_causal_mask", "use_causal_mask_bottom_right", "diagonal_band_right_bound", "right_bound"
        )
        is_bottom_right = self.diagonal_alignment is enums.diagonal_alignment.BOTTOM_RIGHT and not self.use_causal_mask
        return {
            "window": (None if left is None else left - 1, 0 if right is True else right),
            "align": "bottom_right" if is_bottom_right or self.use_causal_mask_bottom_right else "top_left",
        }


def is_ragged(call: Call, operands: Iterable[str]) -> bool:
    return any(call.attrs(call.operand(name)).ragged_offset is not None for name in operands)


def _four_axes(name: str, x: Array | None) -> Array | None:
    if x is not None and (x.ndim > 4 or x.dtype.kind != "f"):
        raise GraphError(f"{name} must be floats with at most 4 dimensions, got {x.dtype} with {x.ndim}.")
    return None if x is None else views.reshaped(x, (1,) * (4 - x.ndim) + x.extents)


class SdpaBuilder:
    """Builds one sdpa node. Where a side is ragged, its results are packed, and `output` gives their padded values."""

    def __init__(self, call: Call, given: SdpaOptions, operands: Sequence[Array], units: Units | None = None) -> None:
        """The operands are q, k, v and, in a backward node, dO."""
        self.call, self.given, self.operands = call, given, operands
        require_rank(4, **dict(zip("qkv", operands, strict=False)))
        window = given.window()
        if any(side is not None and side < 0 for side in window["window"]):
            raise GraphError("a left bound must be 1 or more, and a right bound 0 or more.")
        self.bias, sink = _four_axes("bias", given.bias), _four_axes("sink_token", given.sink_token)
        if sink is not None and sink.extents[2:] != (1, 1):
            raise GraphError("sink_token must have dim [1, H, 1, 1].")
        self.sinks = None if sink is None else views.reshaped(sink, sink.extents[:2])
        (q, k, v), sequences = self._sequences(operands[:3])
        self.lengths = {side: sequences[f"{side}_lengths"] for side in _SIDES}
        self.heads = q.extents[1]
        self.shape = [*q.extents[:3], None if "page_table" in sequences else k.extents[2]]
        scale, dropout = given.attn_scale, list[Any](given.dropout or (0.0, 0, 0))
        is_drawn, self.modify = isinstance(dropout[0], float), given.one_of("score_mod", "fn")
        is_modified = self.modify or given.score_mod_bprop or given.use_alibi_mask or self.bias is not None
        options = Options(
            scale=one_number("attn_scale", scale) if isinstance(scale, Array) else 1.0 if scale is None else scale,
            score_mod=self._logit if is_modified else None,
            block_mask=given.block_mask,
            sinks=self.sinks,
            dropout=dropout[0] if is_drawn else 0.0,
            seed=random_key(*dropout[1:]) if is_drawn else None,
            **window,
            **sequences,
        )
        self.packings: dict[str, Packing] = {}  # by side
        self.g_in_place: Array | None = None
        self.padded = self._attention((q, k, v), options, units)
        self.attention = self._packed_attention(options, units) or self.padded
        self.call.uses_tf32(dt.bfloat16)
        if not is_drawn:
            mask, factor = self._picked("the dropout mask", dropout[0]), one_number("the dropout scale", dropout[1])
            self.attention.dropout_mask = casts.convert(mask, dt.float32)
            self.attention.dropout_scale = casts.convert(element(factor), dt.float32)
        if given.rng_dump:
            self._dump(given.rng_dump)

    @staticmethod
    def _attention(operands: Sequence[Array], options: Options, units: Units | None) -> AttentionCall:
        """Promotes q, k and v to one dtype, with float8 as bfloat16."""
        operands = [casts.convert(x, dt.bfloat16) if dt.is_float8(x.dtype) else x for x in operands]
        dtype = functools.reduce(casts.promote, (x.dtype for x in operands))
        return AttentionCall([casts.convert(x, dtype) for x in operands], options, units, any_size=True)

    def _ragged_sides(self) -> list[str]:
        """The sides whose tokens are packed. A few queries stay padded, as the decode kernel needs."""
        given, spec, (q, _, v) = self.given, self.padded.spec, self.padded.operands
        if not is_ragged(self.call, "qkv"):
            return []
        has_scores_in_memory = given.dBias or max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE
        if has_scores_in_memory or given.block_mask is not None or 0 in spec.grid:
            return []
        is_forward = len(self.operands) <= COTANGENT
        if is_forward and guards().at_most(spec.grid[2] * spec.group, FEW_QUERIES):
            return []  # the decode kernel gathers as it loads, so packing would only add launches
        is_paged = given.paged_attention_k_table is not None or given.paged_attention_v_table is not None
        sides = ["q"] if is_ragged(self.call, "q") and not guards().at_most(spec.grid[2], FEW_QUERIES) else []
        sides += ["kv"] if is_ragged(self.call, "kv") and not is_paged else []
        rows = {"q": spec.grid[2] * spec.group, "kv": spec.grid[3]}
        return [side for side in sides if guards().allows(spec.grid[0] * rows[side], MAX_SEQUENCE_LENGTH)]

    def _packed_attention(self, options: Options, units: Units | None) -> AttentionCall | None:
        """The attention on packed tokens, if it has a ragged side. The padded one has checked the shapes."""
        if not (sides := self._ragged_sides()):
            return None
        call, operands = self.call, [*self.padded.given, *self.operands[3:]]
        if len(operands) > COTANGENT:
            self.padded.require_results(cotangent=operands[COTANGENT])
            operands[COTANGENT] = casts.convert(operands[COTANGENT], operands[QUERY].dtype)
        for side in sides:
            places = [at for at in ((QUERY, COTANGENT) if side == "q" else (KEY, VALUE)) if at < len(operands)]
            own, lengths = [operands[at] for at in places], getattr(options, f"{side}_lengths")
            has_total = (getattr(self.given, f"max_total_seq_len_{side}") or 0) > 0
            total = ix.symbol(f"m{call.output()}_{side}") if has_total else None
            packing = self.packings[side] = Packing(side, own, lengths, total, call.ragged_inputs, call.tables)
            # If k and v differ in their heads, one is repeated, which takes a copy.
            own, offsets = packing.operands(own, in_place=guards().equal(own[0].extents[1], own[-1].extents[1]))
            for at, x in zip(places, own, strict=True):
                operands[at] = x
            options = options._replace(**{f"{side}_lengths": None, f"{side}_offsets": offsets})
        self.g_in_place = operands[COTANGENT] if len(operands) > COTANGENT else None
        return AttentionCall(operands[:3], options, units)

    def _packed(self, x: Array) -> Array:
        """A padded array with a row for each query, as the attention takes it."""
        return self.packings["q"].packed(x) if "q" in self.packings else x

    def output(self, x: Array, model: str | None = None, fill: float = 0.0) -> Output:
        """An output from an array that has the results' rows. It has `fill` past each length.

        Its side and the order of its axes are the operand `model`'s. By default it is row-major, on the queries' side.
        """
        side = "kv" if model in ("k", "v") else "q"
        packing = self.packings.get(side)
        value = packing.padded(x, fill) if packing else x
        found = self.call.ordered(value, model) if model else Output(value, strides.dense(value.extents).stride)
        return found._replace(packed=(packing, x) if packing else None, lengths=self.lengths[side])

    def _lengths(self, side: str, batch: Index) -> Array | None:
        """The sequence lengths of side "q" or "kv", from either of their two forms."""
        plain, cumulative = f"seq_len_{side}", f"cu_seq_len_{side}"
        given = self.given.one_of(plain, cumulative)
        if given is None:
            if self.given.use_padding_mask or is_ragged(self.call, side):
                raise GraphError(f"a padding mask and ragged tensors need {plain}, or in a forward node {cumulative}.")
            return None
        if getattr(self.given, cumulative) is None:
            return integers_of(plain, given)
        lengths = lengths_from(cumulative, given)
        if not guards().equal(lengths.extents[0], batch):
            raise GraphError(
                f"{cumulative} has dim {listed(given)}. For a batch of {guards().shown(batch)}, "
                "it must hold one more prefix sum than that."
            )
        return lengths

    def _within_inputs(self, side: str, lengths: Array | None) -> Array | None:
        """The lengths, which a call checks against the offsets of that side's ragged inputs."""
        call = self.call
        for name in (name for name in _SIDES[side] if call.operation.arguments.get(name) is not None):
            is_paged = getattr(self.given, f"paged_attention_{name}_table", None) is not None
            found = None if is_paged else call.ragged_inputs.get(call.values[call.operand(name)].node)
            if found and lengths is not None and guards().equal(lengths.extents[0], found.layout.counts.extents[0]):
                fitting = views.reshaped(found.layout.up_to(lengths, name).counts, lengths.extents)
                lengths = where(lengths < 0, lengths, casts.convert(fitting, lengths.dtype))
        return lengths

    def _sequences(self, operands: Sequence[Array]) -> tuple[list[Array], dict[str, Any]]:
        """The operands, and the options of `fw.attention` for sequence lengths and page tables."""
        given, (q, *others), found = self.given, operands, dict[str, Any]()
        for side in _SIDES:
            found[f"{side}_lengths"] = self._within_inputs(side, self._lengths(side, q.extents[0]))
        paged = {name: getattr(given, name) for name in ("paged_attention_k_table", "paged_attention_v_table")}
        tables = [None if table is None else page_table_of(name, table) for name, table in paged.items()]
        if len(both := [table for table in tables if table is not None]) == 2:
            found["page_table"] = tuple(both)
            if found["kv_lengths"] is None and (longest := given.paged_attention_max_seq_len_kv) is not None:
                if not all(0 <= longest <= table.shape[1] * x.shape[2] for table, x in zip(both, others, strict=True)):
                    raise GraphError(f"the page tables do not hold paged_attention_max_seq_len_kv, {longest}.")
                found["kv_lengths"] = full(q.shape[0], longest)
            return [q, *others], found
        for at, table in enumerate(tables):
            if table is not None:  # only one of K and V is paged, so that one is gathered first
                others[at] = unpaged(others[at], table, found["kv_lengths"], others[1 - at].extents[2])
        return [q, *others], found

    def _picked(self, name: str, x: Array) -> Array:
        return scores.picked(name, x, self.shape, list(map(Array, PLACES)))

    def _logit(self, score: Array, *places: Array) -> Array:
        """cuDNN adds the bias after the user's function, and counts ALiBi's distances from the top left."""
        scoring, backward = Scoring(places, self._picked, {}), self.given.score_mod_bprop
        logit = casts.convert(self.call.scored(self.modify, score, scoring), dt.float32) if self.modify else score
        if backward:
            logit = logit * 1.0  # a separate node, which carries the user's derivative
            differentiated([logit], [score], lambda g: [self.call.scored(backward, g, scoring)])
        if self.bias is not None:
            logit = logit + casts.convert(self._picked("bias", self.bias), dt.float32)
        if self.given.use_alibi_mask:
            slope = scores.usual_slope(guards().fix(self.heads))
            logit = logit + slope * casts.convert(places[3] - places[2], dt.float32)
        return logit

    def _dump(self, link: Link) -> None:
        grid, survives = self.padded.spec.grid, self.attention.dropout_mask
        declared = self.call.declared(link.index)[0] or grid
        grid = (*grid[:3], declared[-1]) if self.shape[3] is None else grid
        givens = {name: place(grid[axis], axis, 4) for axis, name in enumerate(PLACES)}
        kept = full(grid, 1.0) if survives is None else views.expanded(on_grid(survives.node, givens), grid)
        self.call.write(link, kept)

    def forward(self, dtype: DType) -> Forward:
        found = self.attention.forward(dtype)
        max_logit, is_empty = found.row_max * self.attention.gain, found.lse == -math.inf
        row_max = where(found.max_weight == 0, -math.inf, max_logit)
        if self.sinks is not None:
            row_max = el.maximum(row_max, casts.convert(self.sinks, dt.float32)[..., None])
        if self.given.score_max:
            score_max = where(is_empty, -math.inf, row_max)[..., None]
            self.call.write(self.given.score_max, self.output(score_max, fill=-math.inf))
        if self.given.score_sum_exp:
            row_sum = el.exp(found.log_sum + (max_logit - row_max))
            self.call.write(self.given.score_sum_exp, self.output(where(is_empty, 0, row_sum)[..., None]))
        return found

    def stats(self, found: Forward) -> Output:
        lse = found.lse * quick.LOG2_E if self.given.stats_use_log2 else found.lse
        return self.output(views.expand_dims(lse, 3), fill=-math.inf)

    def backward(self, out: Array, stats: Array, dtype: DType, unrounded_g: Array | None = None) -> Backward:
        """The gradients. If `unrounded_g` is given, it replaces dO in each row's sum of out * dO."""
        attention, g = self.attention, self.operands[COTANGENT]
        require_dim((*self.padded.operands[0].extents[:3], 1), {"stats": stats})
        self.padded.require_results(out=out, lse=views.squeeze(stats, 3), cotangent=g)
        out, stats, g = map(self._packed, (out, stats, g))
        excess = None
        if unrounded_g is not None:
            self.padded.require_results(dO_f16=unrounded_g)
            excess = reductions.sum(casts.widen(out) * (casts.widen(g) - casts.widen(self._packed(unrounded_g))), 3)
        found = attention.backward(out, None, views.squeeze(stats, 3), g, excess, dtype, self.g_in_place)
        for name, source, x in (("dBias", "bias", self.bias), ("dSink_token", "sink_token", self.sinks)):
            link = getattr(self.given, name)
            if link is None:
                continue
            if x is None:
                raise GraphError(f"it has a {name}, and no {source}.")
            parts = [part for read, part in zip(attention.others, found.of_others, strict=True) if read.node is x.node]
            total = zeros(x.extents) if 0 in x.extents else functools.reduce(el.add, parts)
            total, dim = views.reshaped(total, getattr(self.given, source).extents), self.call.declared(link.index)[0]
            self.call.write(link, summed_to_dim(total, dim) if dim and len(dim) == total.ndim else total)
        return found
