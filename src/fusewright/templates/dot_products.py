"""Lets the CPU's microkernel use dot-product instructions, which take several elements of K as one 32-bit word.

Only the C compiler knows whether the CPU has them. If it has none, a word is one float32. The results have the same
bits either way: VNNI is exact, and AVX512-BF16 rounds as two FMAs do, unless it flushes a subnormal number. So operands
that are small enough for that set a flag while they are packed, and then take FMAs.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.builder import Builder
from fusewright.kernel.intrinsics import Intrinsic
from fusewright.kernel.ir import Element
from fusewright.templates.microkernel import MULTIPLY_PANEL

#: The formats of operands. Each intrinsic takes one first.
BFLOAT16, SIGNED_BYTES = 1, 2

_GROUP_SIZE = Intrinsic("group_size", ("constant",))
_GROUP_ROWS = Intrinsic(
    "group_rows", ("constant", "constant", "constant", "address", "address", "value", "value", "address")
)
_GROUP_COLUMNS = Intrinsic(
    "group_columns", ("constant", "constant", "constant", "address", "value", "value", "address")
)
_FINISH_PANEL = Intrinsic("finish_panel", ("constant", "address", "value"))
_MULTIPLY_GROUPS = Intrinsic("multiply_groups", ("constant", *MULTIPLY_PANEL.operands, "array"))


class DotProducts:
    def __init__(self, kb: Builder, format: int) -> None:
        self.kb, self.format = kb, format
        self._size = kb.let("group_size", kb.apply(_GROUP_SIZE, format, dtype=dt.int32))
        self._tiny = kb.registers("tiny", dt.int32, 2)  # the flags of B and of A

    def words(self, depth: Index) -> Index:
        return self.kb.let("words", self.kb.divide(depth + self._size - 1, self._size))

    def begin(self, is_a: bool) -> None:
        """Clears an operand's flag, before its next part is packed."""
        self.kb.store(self._tiny[int(is_a)], 0)

    def group_rows(self, is_a: bool, stride: int, dest: Element, source: Element, rows: Index, depth: Index) -> None:
        """Makes words of rows in which K is contiguous. The source is int8 for that format, and otherwise `dest`."""
        self.kb.call(_GROUP_ROWS, self.format, int(is_a), stride, dest, source, rows, depth, self._tiny[int(is_a)])

    def group_columns(self, is_a: bool, stride: int, matrix: Element, columns: Index, depth: Index) -> None:
        """Makes words, in place, of float32 in which M or N is contiguous. A stride of 0 stands for a panel's."""
        self.kb.call(_GROUP_COLUMNS, self.format, int(is_a), stride, matrix, columns, depth, self._tiny[int(is_a)])

    def finish_panel(self, panel: Element, depth: Index) -> None:
        self.kb.call(_FINISH_PANEL, self.format, panel, depth)

    def multiply(self, *operands: Index | Node | Buffer) -> None:
        """Takes the operands of `MULTIPLY_PANEL`."""
        self.kb.call(_MULTIPLY_GROUPS, self.format, *operands, self._tiny)


def format_of(operands: Sequence[dt.DType]) -> int | None:
    """The format that holds each value of these dtypes, if one does."""
    if all(dtype is dt.int8 for dtype in operands):
        return SIGNED_BYTES
    fit_bfloat16 = all(dtype is dt.bfloat16 or dt.is_float8(dtype) for dtype in operands)
    return BFLOAT16 if fit_bfloat16 else None
