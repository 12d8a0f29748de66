"""The options that all of attention's ops share. `attention` describes them."""

from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError, DTypeError


class Options(NamedTuple):
    causal: Any = False
    scale: Any = None
    score_mod: Any = None
    mask_mod: Any = None
    align: Any = "top_left"
    window: Any = None
    block_mask: Any = None
    bias: Any = None
    alibi: Any = None
    sinks: Any = None
    dropout: Any = 0.0
    seed: Any = None
    dropout_mask: Any = None
    q_lengths: Any = None
    kv_lengths: Any = None
    q_offsets: Any = None
    kv_offsets: Any = None
    page_table: Any = None


def options_of(op: str, given: dict[str, Any]) -> Options:
    if unknown := sorted(given.keys() - Options._fields):
        raise ArgumentError(f"{op} has no option {unknown[0]!r}. It shares these: {', '.join(Options._fields)}.")
    return Options(**given)


def result_dtype(dtype: Any, default: dt.DType) -> dt.DType:
    chosen = default if dtype is None else dt.as_dtype(dtype)
    if chosen.kind != "f":
        raise DTypeError(f"attention's dtype must be a float, got {chosen}.")
    return chosen


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ArgumentError(f"attention's {name} must be True or False, got {value!r}.")
