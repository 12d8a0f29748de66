"""Builds the attention op from the options of cuDNN's sdpa nodes."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusewright.cudnn.enums import diagonal_alignment
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes.call import Call, Scoring, integers_of, lengths_from, one_number, require_dim, require_rank
from fusewright.cudnn.nodes.sampling import stream_of
from fusewright.cudnn.nodes.scores import table_of, unpaged
from fusewright.ir import dtypes as dt
from fusewright.ir.attention import PLACES
from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index
from fusewright.ops import casts, quick, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array, described
from fusewright.ops.attention import scores
from fusewright.ops.attention.nodes import place
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.passes import AttentionCall, Backward, Forward, Units
from fusewright.ops.attention.scalars import element, on_grid
from fusewright.ops.creation import full, zeros
from fusewright.ops.elementwise import where
from fusewright.ops.trace import differentiated, guards


def has_stats(given: Mapping[str, Any]) -> bool:
    stats, inference = given["generate_stats"], given.get("is_inference")
    if (stats is None) == (inference is None):
        raise GraphError("give exactly one of generate_stats and is_inference.")
    return bool(stats or inference is False)


def _one_of(given: Mapping[str, Any], *names: str) -> Any:
    found = [name for name in names if given.get(name) is not None and given[name] is not False]
    if len(found) > 1:
        raise GraphError(f"{' and '.join(found)} say the same thing. Give one of them.")
    return given[found[0]] if found else None


def window_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """The `window` and `align` options of `fw.attention`, from any of cuDNN's ways to give a diagonal band."""
    left = _one_of(given, "sliding_window_length", "sliding_window", "diagonal_band_left_bound", "left_bound")
    right = _one_of(
        given, "use_causal_mask", "use_causal_mask_bottom_right", "diagonal_band_right_bound", "right_bound"
    )
    is_bottom_right = given["diagonal_alignment"] is diagonal_alignment.BOTTOM_RIGHT and not given["use_causal_mask"]
    return {
        "window": (None if left is None else left - 1, 0 if right is True else right),
        "align": "bottom_right" if is_bottom_right or given["use_causal_mask_bottom_right"] else "top_left",
    }


def is_ragged(call: Call, operands: Iterable[str]) -> bool:
    return any(call.attrs(call.operand(name)).ragged_offset is not None for name in operands)


def _four_axes(name: str, x: Array | None) -> Array | None:
    if x is not None and (x.ndim > 4 or x.dtype.kind != "f"):
        raise GraphError(f"{name} must be floats with at most 4 dimensions, got {x.dtype} with {x.ndim}.")
    return None if x is None else views.reshaped(x, (1,) * (4 - x.ndim) + x.extents)


class SdpaBuilder:
    """Builds one sdpa node. `given` has the node's arguments and its `call`. An option that the node lacks is None."""

    def __init__(self, given: Mapping[str, Any], operands: Sequence[Array], units: Units | None = None) -> None:
        self.given = given = collections.defaultdict(lambda: None, given)
        self.call: Call = given["call"]
        require_rank(4, **dict(zip("qkv", operands, strict=True)))
        window = window_of(given)
        if any(side is not None and side < 0 for side in window["window"]):
            raise GraphError("a left bound must be 1 or more, and a right bound 0 or more.")
        self.bias, sink = (_four_axes(name, given[name]) for name in ("bias", "sink_token"))
        if sink is not None and sink.extents[2:] != (1, 1):
            raise GraphError("sink_token must have dim [1, H, 1, 1].")
        self.sinks = None if sink is None else views.reshaped(sink, sink.extents[:2])
        (q, k, v), sequences = self._sequences(operands)
        self.shape = [*q.extents[:3], None if "page_table" in sequences else k.extents[2]]
        scale, dropout = given["attn_scale"], list[Any](given["dropout"] or (0.0, 0, 0))
        is_drawn, self.modify = isinstance(dropout[0], float), _one_of(given, "score_mod", "fn")
        is_modified = self.modify or given["score_mod_bprop"] or given["use_alibi_mask"] or self.bias is not None
        options = Options(
            scale=one_number("attn_scale", scale) if isinstance(scale, Array) else 1.0 if scale is None else scale,
            score_mod=self._logit if is_modified else None,
            block_mask=given["block_mask"],
            sinks=self.sinks,
            dropout=dropout[0] if is_drawn else 0.0,
            seed=stream_of(*dropout[1:]) if is_drawn else None,
            **window,
            **sequences,
        )
        self.attention = self._attention((q, k, v), options, units)
        self.call.uses_tf32(dt.bfloat16)
        if not is_drawn:
            self.attention.dropout_mask = casts.convert(self._picked("the dropout mask", dropout[0]), dt.float32)
            self.attention.dropout_scale = casts.convert(
                element(one_number("the dropout scale", dropout[1])), dt.float32
            )
        if given["rng_dump"]:
            self._dump(given["rng_dump"])

    @staticmethod
    def _attention(operands: Sequence[Array], options: Options, units: Units | None) -> AttentionCall:
        """Promotes q, k and v to one dtype, with float8 as bfloat16."""
        operands = [casts.convert(x, dt.bfloat16) if x.dtype.kind == "f" and x.dtype.bits == 8 else x for x in operands]
        dtype = functools.reduce(casts.promote, (x.dtype for x in operands))
        return AttentionCall([casts.convert(x, dtype) for x in operands], options, units, any_size=True)

    def _lengths(self, side: str, batch: Index) -> Array | None:
        """The sequence lengths of side "q" or "kv", from either of their two forms."""
        plain, cumulative = f"seq_len_{side}", f"cu_seq_len_{side}"
        given = _one_of(self.given, plain, cumulative)
        if given is None:
            if self.given["use_padding_mask"] or is_ragged(self.call, side):
                raise GraphError(f"a padding mask and ragged tensors need {plain}, or in a forward node {cumulative}.")
            return None
        if self.given[cumulative] is None:
            return integers_of(plain, given)
        lengths = lengths_from(cumulative, given)
        if not guards().equal(lengths.extents[0], batch):
            raise GraphError(
                f"{cumulative} has dim {list(described(given.extents))}. For a batch of {guards().shown(batch)}, "
                "it must hold one more prefix sum than that."
            )
        return lengths

    def _sequences(self, operands: Sequence[Array]) -> tuple[list[Array], dict[str, Any]]:
        """The operands, and the options of `fw.attention` for sequence lengths and page tables."""
        given, (q, *others), found = self.given, operands, dict[str, Any]()
        for side in ("q", "kv"):
            found[f"{side}_lengths"] = self._lengths(side, q.extents[0])
        names = "paged_attention_k_table", "paged_attention_v_table"
        tables = [None if given[name] is None else table_of(name, given[name]) for name in names]
        if len(both := [table for table in tables if table is not None]) == 2:
            found["page_table"] = tuple(both)
            if found["kv_lengths"] is None and (longest := given["paged_attention_max_seq_len_kv"]) is not None:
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
        scoring, backward = Scoring(places, self._picked, {}), self.given["score_mod_bprop"]
        logit = casts.convert(self.call.scored(self.modify, score, scoring), dt.float32) if self.modify else score
        if backward:
            logit = logit * 1.0  # a separate node, which carries the user's derivative
            differentiated([logit], [score], lambda g: [self.call.scored(backward, g, scoring)])
        if self.bias is not None:
            logit = logit + casts.convert(self._picked("bias", self.bias), dt.float32)
        if self.given["use_alibi_mask"]:
            slope = scores.usual_slope(guards().fix(self.given["q"].extents[1]))
            logit = logit + slope * casts.convert(places[3] - places[2], dt.float32)
        return logit

    def _dump(self, link: Any) -> None:
        grid, survives = self.attention.spec.grid, self.attention.dropout_mask
        declared = self.call.declared(link.index)[0] or grid
        grid = (*grid[:3], declared[-1]) if self.shape[3] is None else grid
        givens = {name: place(grid[axis], axis, 4) for axis, name in enumerate(PLACES)}
        self.call.write(
            link, full(grid, 1.0) if survives is None else views.expanded(on_grid(survives.node, givens), grid)
        )

    def forward(self, dtype: DType) -> Forward:
        found = self.attention.forward(dtype)
        max_logit = found.row_max * self.attention.gain
        row_max = where(found.max_weight == 0, -math.inf, max_logit)
        row_max = (
            row_max if self.sinks is None else el.maximum(row_max, casts.convert(self.sinks, dt.float32)[..., None])
        )
        is_empty = found.lse == -math.inf
        rows = {
            "score_max": (-math.inf, row_max),
            "score_sum_exp": (0, el.exp(found.log_sum + (max_logit - row_max))),
        }
        for name, (if_empty, value) in rows.items():
            if self.given[name]:
                self.call.write(self.given[name], where(is_empty, if_empty, value)[..., None])
        return found

    def stats(self, found: Forward) -> Array:
        lse = found.lse * quick.LOG2_E if self.given["stats_use_log2"] else found.lse
        return views.expand_dims(lse, 3)

    def backward(self, out: Array, stats: Array, g: Array, dtype: DType, unrounded_g: Array | None = None) -> Backward:
        """The gradients. If `unrounded_g` is given, it replaces `g` in each row's sum of out * g."""
        attention = self.attention
        require_dim((*attention.operands[0].extents[:3], 1), {"stats": stats})
        lse = views.squeeze(stats, 3)
        attention.require_results(out=out, lse=lse, cotangent=g)
        excess = None
        if unrounded_g is not None:
            attention.require_results(dO_f16=unrounded_g)
            excess = reductions.sum(casts.widen(out) * (casts.widen(g) - casts.widen(unrounded_g)), 3)
        found = attention.backward(out, None, lse, g, excess, dtype)
        for name, source, x in (("dBias", "bias", self.bias), ("dSink_token", "sink_token", self.sinks)):
            if link := self.given[name]:
                if x is None:
                    raise GraphError(f"it has a {name}, and no {source}.")
                parts = [
                    part for read, part in zip(attention.others, found.of_others, strict=True) if read.node is x.node
                ]
                total = zeros(x.extents) if 0 in x.extents else functools.reduce(el.add, parts)
                total, dim = views.reshaped(total, self.given[source].extents), self.call.declared(link.index)[0]
                if dim and len(dim) == total.ndim:
                    total = reductions.summed_to(
                        total, [1 if n == 1 else own for n, own in zip(dim, total.extents, strict=True)]
                    )
                self.call.write(link, total)
        return found
