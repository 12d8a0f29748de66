"""Dequantises two weights at a time, in the halves of a 32-bit word, with the roundings that their scalars have.

A small integer becomes a float with no conversion instruction. It is put in the mantissa of a power of two whose last
place is 1, such as 128 in bfloat16, and that bias is subtracted later.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, constant_value, is_map, rewritten
from fusewright.ir.nodes import Bitcast, Cast, Constant, Map, Node
from fusewright.ir.scalars import NarrowIndex, Read
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.intrinsics import Apply, Intrinsic
from fusewright.kernel.layout import Fragment
from fusewright.ops.codes import FROM_FLOAT4
from fusewright.ops.pointwise import mapped
from fusewright.templates.gemv.weights import BitField, bit_field

_WORD_BITS, _FLOAT32_MANTISSA = 32, 23


def _word(value: int) -> Node:
    return constant(value, dt.uint32)


def _apply(intrinsic: Intrinsic, *operands: Node) -> Node:
    return Apply(operands, (), dt.uint32, intrinsic)


def _shifted(word: Node, count: int) -> Node:
    return mapped("bitwise_right_shift", word, _word(count)) if count else word


def _in_word(field: BitField) -> tuple[Node, int] | None:
    """The 32-bit word that holds a field, and the field's first bit there. A loaded vector is never split up."""
    x, shift = field.word, field.shift
    if isinstance(x, Read) and isinstance(x.source, Fragment) and x.dtype.bits <= _WORD_BITS:
        number, bit = ix.divide(x.at[0] * x.dtype.bits, _WORD_BITS)
        if isinstance(bit, int):
            return Builder.words(x.source)[number], bit + shift
    if shift + field.bits > _WORD_BITS:
        return None
    x = Bitcast((x,), (), dt.unsigned(x.dtype.bits)) if x.dtype.kind == "f" else x
    return (x if x.dtype is dt.uint32 else Cast((x,), (), dt.uint32)), shift


def _side_by_side(low: BitField, high: BitField) -> Node | None:
    """A word whose halves start with the two fields. What lies above them is arbitrary."""
    first, second = _in_word(low), _in_word(high)
    if first is None or second is None:
        return None
    (a, a_bit), (b, b_bit) = first, second
    if a is b and b_bit == a_bit + 16:
        return _shifted(a, a_bit)
    a_byte, b_byte = a_bit // 8, b_bit // 8 + 4
    selector = a_byte | min(a_byte + 1, 3) << 4 | b_byte << 8 | min(b_byte + 1, 7) << 12
    picked = NarrowIndex((), (), dt.int32, selector)
    if a_bit % 8 == b_bit % 8:  # then the fields of one byte share the permutation
        return _shifted(_apply(intrinsics.PERMUTE_BYTES, picked, a, b), a_bit % 8)
    return _apply(intrinsics.PERMUTE_BYTES, picked, _shifted(a, a_bit % 8), _shifted(b, b_bit % 8))


def _widened_with_neighbour(x: Node) -> Node | None:
    """A float8 as float32, by a conversion that it shares with its neighbour in a loaded word."""
    found = _in_word(BitField(x, 0, 8, False))
    if found is None or not isinstance(found[0], Read):
        return None
    word, bit = found
    both = _apply(intrinsics.WIDEN_FLOAT8_PAIR, _shifted(word, bit // 16 * 16))
    own = Cast((_shifted(both, bit % 16 * 2),), (), dt.uint16)
    return Cast((Bitcast((own,), (), dt.float16),), (), dt.float32)


def without_conversions(node: Node) -> Node:
    """The scalar, with each conversion of a narrow integer to float32 done by the same bias as for a pair."""

    def rule(x: Node) -> Node:
        if isinstance(x, Cast) and x.args[0].dtype is dt.float8_e4m3fn:
            return _widened_with_neighbour(x.args[0]) or x
        if not isinstance(x, Cast) or x.dtype is not dt.float32 or x.args[0].dtype.kind not in "iu":
            return x
        field = bit_field(x.args[0])
        if field.bits > _FLOAT32_MANTISSA or (found := _in_word(field)) is None:
            return x
        bias = constant(2**_FLOAT32_MANTISSA - field.limits[0], dt.float32)
        bits = _word(int.from_bytes(bias.data, "little"))
        biased = _apply(intrinsics.AND_XOR, _shifted(*found), _word((1 << field.bits) - 1), bits)
        return mapped("subtract", Bitcast((biased,), (), dt.float32), bias)

    return rewritten([node], rule)[0]


class _Integers(NamedTuple):
    """Two integers from `least` to `most`, each of which is a half of `word` less `bias`. A constant has no word."""

    word: Node | None
    bias: int
    least: int
    most: int


class Pairs:
    """Computes two scalars of one 16-bit float dtype as a word. The first is its low half."""

    def __init__(self, dtype: DType) -> None:
        self.dtype, self.mantissa = dtype, int(dt.finfo(dtype).nmant)
        self.largest = 2 << self.mantissa  # every integer up to this is exact
        self._integers = functools.cache(self._find_integers)

    def _twice(self, value: float) -> Node:
        return _word(int.from_bytes(constant(value, self.dtype).data * 2, "little"))

    def _fma(self, a: Node, b: Node, c: Node) -> Node:
        return _apply(intrinsics.PACKED_FMA[self.dtype.name], a, b, c)

    def _sum(self, a: Node, b: Node, sign: int = 1) -> Node:
        return self._fma(b, self._twice(sign), a)

    def _with_bias(self, x: _Integers, bias: int) -> Node:
        if x.word is None:
            return self._twice(bias - x.bias)
        return x.word if bias == x.bias else self._sum(x.word, self._twice(bias - x.bias))

    def _fields(self, low: BitField, high: BitField) -> _Integers | None:
        is_alike = (low.bits, low.is_signed) == (high.bits, high.is_signed) and low.bits <= 8
        if not is_alike or (word := _side_by_side(low, high)) is None:
            return None
        (least, most), unit = low.limits, 1 << self.mantissa

        def biased(mask: int, bias: int) -> Node:
            return _apply(intrinsics.AND_XOR, word, _word(mask * 0x10001), self._twice(bias))

        if low.bits <= self.mantissa:  # the bias flips a sign bit too
            return _Integers(biased((1 << low.bits) - 1, unit - least), unit - least, least, most)
        # A byte has one bit too many for bfloat16. Its top bit lands in the exponent, where it doubles 128.
        top = biased(unit, unit if low.is_signed else 2 * unit)
        return _Integers(self._sum(biased(unit - 1, unit), top, -1), 0 if low.is_signed else -unit, least, most)

    def _combined(self, a: _Integers, b: _Integers, sign: int) -> _Integers | None:
        """a + sign * b. All of a's bias goes into b, which is usually a zero point that many weights share."""
        least, most = sorted((sign * b.least, sign * b.most))
        if b.word is None:
            return _Integers(a.word, a.bias + sign * b.bias, a.least + least, a.most + most)
        if a.word is None or max(abs(least - a.bias), abs(most - a.bias), abs(sign * a.bias + b.bias)) > self.largest:
            return None
        return _Integers(self._sum(a.word, self._with_bias(b, -sign * a.bias), sign), 0, a.least + least, a.most + most)

    def _arithmetic(self, low: Node, high: Node) -> _Integers | None:
        if isinstance(low, Constant):
            value = float(constant_value(low))
            is_whole = low is high and value.is_integer() and (value or not any(low.data))
            return _Integers(None, -int(value), int(value), int(value)) if is_whole else None
        if isinstance(low, Cast) and isinstance(high, Cast):
            return self._integers(low.args[0], high.args[0])
        for name, sign in (("add", 1), ("subtract", -1)):
            if is_map(low, name) and is_map(high, name):
                a, b = map(self._integers, low.args, high.args)
                return a and b and self._combined(a, b, sign)
        return None

    def _find_integers(self, low: Node, high: Node) -> _Integers | None:
        """The scalars as small integers, which is only so if no step wraps around or rounds."""
        dtype = low.dtype
        if dtype is not high.dtype or (dtype.kind not in "iu" and dtype not in (self.dtype, dt.float32)):
            return None
        if found := self._arithmetic(low, high):
            least, most = dt.limits(dtype)
            fits = least <= found.least and found.most <= most
            if fits and max(abs(found.bias), -found.least, found.most) <= self.largest:
                return found
        return self._fields(bit_field(low), bit_field(high)) if dtype.kind in "iu" else None

    def _float4(self, low: Node, high: Node) -> Node | None:
        """Moves two float4 codes' bits to their places in the dtype, and multiplies to correct the exponent's bias."""
        first, second = (bit_field(x).lowest(4, False) for x in (low, high))
        if not (first and second and first.bits == second.bits == 4) or (word := _side_by_side(first, second)) is None:
            return None
        sizes, signs = (mapped("bitwise_left_shift", word, _word(count)) for count in (self.mantissa - 1, 12))
        sizes = mapped("bitwise_and", sizes, _word(0x70007 << self.mantissa - 1))
        tiny = _apply(intrinsics.AND_XOR, signs, _word(0x80008000), sizes)
        return self._fma(tiny, self._twice(1 / float(dt.finfo(self.dtype).smallest_normal)), self._twice(-0.0))

    def _exact(self, low: Node, high: Node) -> Node | None:
        """The word of two scalars whose values the dtype holds, or None if that is not known."""
        if integers := self._integers(low, high):
            return self._with_bias(integers, 0)
        if low.dtype is high.dtype is self.dtype:
            return self.word(low, high)
        if is_map(low, FROM_FLOAT4.name) and is_map(high, FROM_FLOAT4.name):
            return self._float4(low.args[0], high.args[0])
        if isinstance(low, Constant) and low is high:
            value = float(constant_value(low))
            return self._twice(value) if float(constant_value(constant(value, self.dtype))) == value else None
        are_widened = all(isinstance(x, Cast) and x.args[0].dtype is self.dtype for x in (low, high))
        return self.word(low.args[0], high.args[0]) if are_widened else None

    def _operands(self, low: Node, high: Node, name: str) -> list[Node]:
        """The words of a primitive's operands, or none unless all are exact."""
        if not is_map(low, name) or not is_map(high, name):
            return []
        words = list(map(self._exact, low.args, high.args))
        return [word for word in words if word] if all(words) else []

    def _rounded(self, low: Node, high: Node) -> Node:
        """The word of two float32 scalars. Where their operands are exact, a packed instruction rounds the same."""
        if word := self._exact(low, high):
            return word
        if factors := self._operands(low, high, "multiply"):
            return self._fma(factors[0], factors[1], self._twice(-0.0))
        if operands := self._operands(low, high, "fma"):
            return self._fma(*operands)
        for name, sign in (("add", 1), ("subtract", -1)):
            if terms := self._operands(low, high, name):
                return self._sum(terms[0], terms[1], sign)
        if isinstance(low, Map) and is_map(low, "add") and is_map(high, "add"):  # the product only feeds this sum
            factors = self._operands(low.args[0], high.args[0], "multiply")
            if factors and (term := self._exact(low.args[1], high.args[1])):
                return self._fma(factors[0], factors[1], term)
        return _apply(intrinsics.PACKED_CAST[self.dtype.name], *map(without_conversions, (low, high)))

    def word(self, low: Node, high: Node) -> Node:
        if isinstance(low, Cast) and isinstance(high, Cast):
            return self._rounded(low.args[0], high.args[0])
        word = _side_by_side(*(BitField(without_conversions(x), 0, 16, False) for x in (low, high)))
        assert word is not None
        return word
