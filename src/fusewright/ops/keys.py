"""Sort keys: unsigned integers that are ordered as the elements are. These functions serve arrays and scalars alike."""

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, filled
from fusewright.ir.nodes import Bitcast, Node
from fusewright.ir.sorting import Order
from fusewright.ops.casts import cast
from fusewright.ops.pointwise import mapped


def _like(x: Node, value: int) -> Node:
    return filled(constant(value, x.dtype), x.shape) if x.shape else constant(value, x.dtype)


def with_constant(primitive: str, x: Node, value: int) -> Node:
    return mapped(primitive, x, _like(x, value))


def key_dtype(order: Order) -> DType:
    return dt.uint32 if order.bits <= 32 else dt.uint64


def _bits_of(x: Node, order: Order) -> Node:
    return cast(Bitcast((x,), x.shape, dt.unsigned(x.dtype.bits)), key_dtype(order))


def is_nan(x: Node) -> Node:
    wide = cast(x, dt.compute_dtype(x.dtype))
    return mapped("not_equal", wide, wide)


def key_of(x: Node, order: Order) -> Node:
    """A key below 2 ** order.bits. Ascending keys give the order, and elements that tie have equal keys."""
    key, sign, greatest = _bits_of(x, order), 1 << x.dtype.bits - 1, (1 << order.bits) - 1
    if x.dtype.kind == "f":
        negated = with_constant("bitwise_and", mapped("subtract", _like(key, 0), key), greatest)
        key = mapped("where", with_constant("less", key, sign), with_constant("bitwise_or", key, sign), negated)
        key = mapped("where", is_nan(x), _like(key, greatest), key)
    elif x.dtype.kind == "i" and order.bits == x.dtype.bits:
        key = with_constant("bitwise_xor", key, sign)
    return with_constant("bitwise_xor", key, greatest) if order.descending else key


def is_lost(x: Node, order: Order) -> Node:
    """Whether a float is a NaN or -0.0, whose bits its key does not keep."""
    return mapped("bitwise_or", is_nan(x), with_constant("equal", _bits_of(x, order), 1 << x.dtype.bits - 1))


def element_of(key: Node, dtype: DType, order: Order) -> Node:
    """The inverse of `key_of`, for elements that are not lost."""
    sign = 1 << dtype.bits - 1
    bits = with_constant("bitwise_xor", key, (1 << order.bits) - 1) if order.descending else key
    if dtype.kind == "f":
        negated = mapped("subtract", _like(bits, 0), bits)
        bits = mapped("where", with_constant("less", bits, sign), negated, with_constant("bitwise_xor", bits, sign))
    elif dtype.kind == "i" and order.bits == dtype.bits:
        bits = with_constant("bitwise_xor", bits, sign)
    return Bitcast((cast(bits, dt.unsigned(dtype.bits)),), key.shape, dtype)


def bit_field(key: Node, first: int, bits: int) -> Node:
    """Some bits of a key, as int32."""
    return cast(
        with_constant("bitwise_and", with_constant("bitwise_right_shift", key, first), (1 << bits) - 1), dt.int32
    )
