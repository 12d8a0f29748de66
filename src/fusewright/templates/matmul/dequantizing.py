"""A GPU's loader for packed weights. The producer's threads load the words a step ahead, and dequantise them in pairs.

So the weights cross the memory bus packed, while the tensor cores find an ordinary 16-bit tile in shared memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.graph import toposort, with_replacements
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Node
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, reads_in
from fusewright.kernel.logic import less
from fusewright.templates.gemv.loads import Load, loads_of, registers_of, vector_of
from fusewright.templates.gemv.pairs import Pairs
from fusewright.templates.gemv.weights import elements_at, largest_read

#: The 16-bit elements in one store to shared memory, and in one line of a stage.
_STORED, _K_STEP = VECTOR_BYTES // 2, LINE_BYTES // 2
#: A thread has at most this many weights in a stage. Their loads take at most this many registers, and twice over.
_MOST_WEIGHTS, _MOST_REGISTERS = 64, 26
#: The words of this many steps ahead are prefetched into L2.
_STEPS_AHEAD = 4


class WeightTile(NamedTuple):
    """The weights that one vector of words holds: `width` adjacent lines of the operand by `depth` values of k.

    The scalars' variables `tile_line` and `tile_k` count in those units.
    """

    width: int
    depth: int
    scalars: list[Node]  # line by line
    loads: list[Load]
    words: Load  # the first load from the largest array


def holds_codes(dtype: dt.DType) -> bool:
    """Whether an array of this dtype may be a quantised weight's."""
    return dtype.kind != "f" or dtype.bits == 8


def packed_words(value: Node, guards: Guards) -> Element | None:
    """The read of the codes, if an operand's scalar is a float that is computed from such."""
    words = largest_read(value, guards)
    return words if words and holds_codes(words.dtype) and not holds_codes(value.dtype) else None


def weight_tile(value: Node, lines: Index, depth: Index, guards: Guards) -> WeightTile | None:
    """None unless the value is a 16-bit float that is computed from narrower codes at fixed places."""
    words, (lines, depth) = packed_words(value, guards), map(guards.resolve, (lines, depth))
    if value.dtype not in (dt.float16, dt.bfloat16) or not isinstance(lines, int) or not isinstance(depth, int):
        return None
    if not words or depth % _K_STEP:
        return None
    if any(read.args for read in reads_in([value])) or any(isinstance(node, Check) for node in toposort([value])):
        return None
    vector = vector_of(elements_at([(value, {"mn": ix.variable("column", lines)})])[0], guards)
    width = 1 if vector.columns == 1 else _MOST_WEIGHTS // _STORED
    run = max(_STORED, min(vector.depth, _MOST_WEIGHTS // width))
    if lines % width:
        return None
    line, k = ix.variable("tile_line", lines // width) * width, ix.variable("tile_k", depth // run) * run
    scalars = elements_at((value, {"mn": line + i, "k": k + j}) for i in range(width) for j in range(run))
    loads = loads_of(scalars)
    registers = registers_of(loads) * _MOST_WEIGHTS // len(scalars)
    first = next((load for load in loads if load.first.source == words.source), None)
    if not first or registers > _MOST_REGISTERS or any(load.first.when for load in loads):
        return None
    return WeightTile(width, run, scalars, loads, first)


class Dequantizer:
    """One operand's loads and stores for one tile of the matmul. Neighbouring threads are neighbours along K.

    The operand has `size` lines from `start` on. Those beyond `length` repeat the last, and reach no stored result.
    """

    def __init__(
        self, kb: Builder, tile: WeightTile, thread: Index, threads: int, size: int, start: Index, length: Index
    ) -> None:
        self.kb, self.tile, self.thread, self.threads, self.start, self.length = (
            kb,
            tile,
            thread,
            threads,
            start,
            length,
        )
        self.tiles = size * _K_STEP // len(tile.scalars)
        self.copies = -(-self.tiles // threads)
        self.ahead, self.current = self._registers(), self._registers()

    def _registers(self) -> dict[Load, Buffer]:
        return {load: load.registers(self.kb, self.copies) for load in self.tile.loads}

    def _each(self, k: Index) -> Iterator[tuple[Index, Index, Index]]:
        """Defines the variables of each of the thread's tiles. Gives its number, and its line and k in the stage."""
        kb, (width, depth, *_) = self.kb, self.tile
        for copy in kb.unroll("copy", self.copies):
            number = copy * self.threads + self.thread
            with kb.when(less(number, self.tiles)):
                line, run = ix.divide(number, _K_STEP // depth)
                kb.define("tile_line", kb.minimum(self.start // width + line, self.length // width - 1))
                kb.define("tile_k", k // depth + run)
                yield copy, line * width, run * depth

    def load(self, k: Index, depth: Index) -> None:
        """Issues the loads of the step at k, or those of the last one if K has no such step."""
        kb = self.kb
        own, later = (kb.let("k_loaded", kb.minimum(k + n * _K_STEP, depth - _K_STEP)) for n in (0, _STEPS_AHEAD))
        for copy, _, _ in self._each(own):
            for load, registers in self.ahead.items():
                load.issue(kb, registers, copy, is_streamed=False)
        for _ in self._each(later):
            kb.call(intrinsics.PREFETCH_ANYWHERE, self.tile.words.first)

    def advance(self) -> None:
        """The loaded step becomes the one that `store` dequantises."""
        for load, registers in self.ahead.items():
            self.kb.copy(self.kb.words(self.current[load]), self.kb.words(registers))

    def store(self, k: Index, place: Callable[[Index, Index], Element]) -> None:
        """`place` gives the element of the stage for a line and a k."""
        kb, tile = self.kb, self.tile
        dtype = tile.scalars[0].dtype
        for copy, line, first_k in self._each(k):
            held = {read: x for load, at in self.current.items() for read, x in load.held(at, copy).items()}
            scalars, pairs = with_replacements(tile.scalars, held), Pairs(dtype)
            computed = kb.fragment("dequantized", dtype, len(scalars))
            for i, word in enumerate(kb.evaluate("weights", list(map(pairs.word, scalars[::2], scalars[1::2])))):
                kb.store(kb.words(computed)[i], word)
            for first in range(0, len(scalars), _STORED):
                i, j = divmod(first, tile.depth)
                for lane in kb.vector(_STORED):
                    kb.store(place(line + i, first_k + j + lane), computed[first + lane])
