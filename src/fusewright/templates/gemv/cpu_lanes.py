"""Rewrites a weight's scalar for SIMD lanes of 32 bits, with the same value and the roundings that change it.

Integers of any width become int32 arithmetic on bit fields. A function of a few bits that has no SIMD instruction,
such as a look-up in a codebook, becomes a table that a permutation looks up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, constant_value, is_map, rewritten, toposort, with_replacements
from fusewright.ir.nodes import Cast, Check, Constant, Map, Node
from fusewright.ir.scalars import Bind, Read, Round, Variable
from fusewright.ir.target import CPU_TABLE_SIZE
from fusewright.kernel.passes.roundings import fused_rounding
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.ops.ranges import result_range
from fusewright.schedule.inline import own_indices
from fusewright.templates.gemv.weights import BitField, bit_field, elements_at

_LANE_BITS = 32
_ARITHMETIC = ("add", "subtract", "multiply")
#: These primitives give the same result on operands that are extended to 32 bits, unless that result wraps.
_EXTENDED = {*_ARITHMETIC, "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"}
_EXTENDED |= {"where", "equal", "not_equal", "less", "less_equal"}


def _fits(bounds: tuple[int, int] | None, dtype: DType) -> bool:
    """Whether the dtype has every integer in a range."""
    if bounds is None:
        return False
    if dtype.kind == "f":
        return max(map(abs, bounds)) <= 2 << int(dt.finfo(dtype).nmant)
    least, most = dt.limits(dtype)
    return bool(least <= bounds[0] and bounds[1] <= most)


def _unrounded_range(node: Node) -> tuple[int, int] | None:
    """The range of a scalar before it is rounded or wraps, if its operands show that it is an integer."""
    if isinstance(node, Constant):
        value = constant_value(node)
        return (int(value), int(value)) if float(value).is_integer() else None
    if isinstance(node, Cast | Round):
        return _range(node.args[0])
    if not isinstance(node, Map) or node.primitive.name not in _ARITHMETIC:
        return None
    a, b = map(_range, node.args)
    return result_range(node.primitive.name, (a, b)) if a and b else None


@functools.lru_cache(maxsize=1024)
def _range(node: Node) -> tuple[int, int] | None:
    """The least and the greatest value of a scalar that is always an integer."""
    found = _unrounded_range(node)
    if _fits(found, node.narrow if isinstance(node, Round) else node.dtype):
        return found
    return bit_field(node).limits if node.dtype.kind in "iu" else None


def _int32(value: int) -> Node:
    return constant(value, dt.int32)


def _extracted(word: Node, field: BitField) -> Node:
    """A field, from its word as an int32."""
    if field.is_signed:
        raised = mapped("bitwise_left_shift", word, _int32(_LANE_BITS - field.shift - field.bits))
        return mapped("bitwise_right_shift", raised, _int32(_LANE_BITS - field.bits))
    lowered, dtype = mapped("bitwise_right_shift", word, _int32(field.shift)), field.word.dtype
    has_zeros_above = dtype.kind == "u" and field.shift + field.bits == dtype.bits < _LANE_BITS
    return lowered if has_zeros_above else mapped("bitwise_and", lowered, _int32((1 << field.bits) - 1))


def _is_extensible(node: Node) -> bool:
    return node.dtype.kind in "iu" and _fits(_range(node), dt.int32)


@functools.lru_cache(maxsize=1024)
def _extended(node: Node) -> Node:
    """An integer scalar, modulo 2**32, as an int32."""
    if isinstance(node, Constant):
        return _int32(constant_value(node).astype(dt.int32.numpy))
    field = bit_field(node)
    if field.word is not node and field.shift + field.bits <= _LANE_BITS and field.bits < _LANE_BITS:
        return _extracted(_extended(field.word), field)
    if isinstance(node, Cast) and node.args[0].dtype.kind in "iu" and node.dtype.bits >= _LANE_BITS:
        return _extended(node.args[0])
    if isinstance(node, Map) and node.primitive.name in _EXTENDED and (wide := _with_extended_operands(node)):
        if node.dtype.bits >= _LANE_BITS or _fits(_unrounded_range(node), node.dtype):
            return wide
        return _extracted(wide, BitField(wide, 0, node.dtype.bits, node.dtype.kind == "i"))
    return casts.cast(node, dt.int32)


def _with_extended_operands(node: Map) -> Node | None:
    """The primitive on int32, if that has the lowest 32 bits of its result."""
    is_shift_of_long = node.primitive.name == "bitwise_left_shift" and node.dtype.bits > _LANE_BITS
    if is_shift_of_long or not all(x.dtype is dt.bool_ or _is_extensible(x) for x in node.args):
        return None
    return mapped(node.primitive.name, *(x if x.dtype is dt.bool_ else _extended(x) for x in node.args))


def _widened(node: Node) -> Node:
    """A float scalar as a float32. A choice between narrow floats becomes one between wide ones."""
    if is_map(node, "where"):
        return mapped("where", node.args[0], *map(_widened, node.args[1:]))
    wide = fused_rounding(casts.cast(node, dt.float32))
    is_exact = isinstance(wide, Round) and _fits(_range(wide.args[0]), wide.narrow)
    return wide.args[0] if is_exact else wide


def _without_exact_roundings(node: Node) -> Node:
    return _widened(node.args[0]) if isinstance(node, Cast) and dt.is_narrow(node.args[0].dtype) else node


def _with_int32(node: Node) -> Node:
    """Extends the integers that a float or a test is computed from."""
    if isinstance(node, Cast) and node.dtype is dt.float32 and _is_extensible(node.args[0]):
        return casts.cast(_extended(node.args[0]), dt.float32)
    if isinstance(node, Map) and node.dtype is dt.bool_ and node.primitive.name in _EXTENDED:
        return _with_extended_operands(node) or node
    return node


def _is_code(node: Node) -> bool:
    """Whether the scalar is a field of a loaded word, with so few bits that a table can have all of its values."""
    if node.dtype.kind not in "iu":
        return False
    word, _, bits, _ = bit_field(node)
    return 1 << bits <= CPU_TABLE_SIZE and isinstance(word, Read)


def _code_of(node: Node) -> Node | None:
    """The one code that a scalar depends on, if that is all it depends on, and it is not plain arithmetic."""
    codes = set(filter(_is_code, toposort([node])))
    nodes = toposort([node], codes)
    used, others = [x for x in nodes if x in codes], [x for x in nodes if x not in codes]
    binds = {x.name for x in others if isinstance(x, Bind)}
    variables = set[str]().union(*(ix.variables(index) for x in others for index in own_indices(x)))
    if len(used) != 1 or not variables <= binds or any(isinstance(x, Check) for x in others):
        return None
    is_plain = not binds and all(x.primitive.name in _EXTENDED for x in others if isinstance(x, Map))
    return None if is_plain else used[0]


class Tables:
    """`entries` has the scalars that the kernel must store in each table, before it computes any weight."""

    def __init__(self, fresh: Callable[[str], str]) -> None:
        self._fresh = fresh
        self.entries: dict[Buffer, list[Node]] = {}
        self._table = functools.cache(self._new_table)

    def _new_table(self, function: Node, code: Node, least: int, most: int) -> Buffer:
        """Each value of the code has the entry that its lowest bits number."""
        table = Buffer(self._fresh("table"), dt.float32, (CPU_TABLE_SIZE,), (1,), space="local")
        values = (constant(least + (i - least) % (most - least + 1), code.dtype) for i in range(CPU_TABLE_SIZE))
        self.entries[table] = [with_replacements([function], {code: value})[0] for value in values]
        return table

    def _look_up(self, node: Node, code: Node) -> Node:
        parameter = Variable((), (), code.dtype, "code")
        (function,) = elements_at([(with_replacements([node], {code: parameter})[0], {})])
        table, name = self._table(function, parameter, *bit_field(code).limits), self._fresh("code")
        index = mapped("bitwise_and", _extended(code), _int32(CPU_TABLE_SIZE - 1))
        return Read((Bind((index,), (), dt.int32, name),), (), dt.float32, table, (ix.open_variable(name),), ())

    def looked_up(self, roots: Sequence[Node]) -> list[Node]:
        """The scalars, with the largest functions of a code read from tables."""
        codes = {x: code for x in toposort(roots) if x.dtype is dt.float32 and (code := _code_of(x))}
        return with_replacements(roots, {x: self._look_up(x, codes[x]) for x in toposort(roots, codes) if x in codes})


def for_lanes(weights: Sequence[Node], tables: Tables) -> list[Node]:
    """The weights as float32."""
    wide = rewritten([casts.cast(weight, dt.float32) for weight in weights], _without_exact_roundings)
    return rewritten(tables.looked_up(wide), _with_int32)
