"""Vectorised stores of the 16-bit results that have an element for each score, such as a bias's gradient."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.kernel import intrinsics
from fusewright.kernel.layout import Layout
from fusewright.kernel.logic import all_of, less
from fusewright.ops import casts
from fusewright.templates.attention.rows import trade_runs
from fusewright.templates.attention.scores import Coordinates, ScoreMaths
from fusewright.templates.epilogue import store_vector
from fusewright.templates.scalars import in_vectors, outputs_for, scalars_of, with_scalars

#: An accumulator is made of square blocks of this side, and a lane stores one row of a block.
_SIDE = 8


class ScoreWriter:
    """Four lanes trade their pairs from four blocks. If the tile's rows are keys, each block is transposed first."""

    def __init__(self, maths: ScoreMaths, layout: Layout) -> None:
        kb, problem, keys = maths.kb, maths.problem, maths.spec.grid[3]
        self.kb, self.maths, self.layout = kb, maths, layout
        has_blocks = (layout.count("row"), layout.run("column"), len(layout.lane_bits("column"))) == (2, 2, 2)
        narrow = [at for at, x in enumerate(maths.spec.results) if x.kind == "each" and x.dtype.bits == 16]
        #: The stores of each result that it takes.
        self.outputs = {}
        for which in narrow if narrow and has_blocks and problem.guards.assume_multiple(keys, _SIDE) == _SIDE else ():
            cut = in_vectors(scalars_of(problem.outputs[which]), "column", keys, _SIDE, problem.guards)
            self.outputs[which] = outputs_for(kb, with_scalars(problem.outputs[which], cut))

    def write(self, which: int, values: Buffer, place: Callable[[Index, Index], Coordinates]) -> None:
        """`place` gives the coordinates of a row and a column of the warp's scores."""
        kb, layout, spec = self.kb, self.layout, self.maths.spec
        result, (line, own) = self.maths.accumulator(which), ix.divide(kb.lane, 4)
        for square in kb.unroll("square", layout.count("column") // 4):
            vector = kb.fragment("score_results", result.dtype, _SIDE)
            words = kb.words(vector)
            for across, i in kb.unroll_nest(across=2, i=2):
                for lane in kb.vector(2):
                    value = values[layout.register(i, 4 * square + 2 * across + lane)]
                    kb.store(vector[4 * across + 2 * i + lane], casts.cast(value, result.dtype))
            for number in kb.unroll("word", 4) if spec.side else ():
                kb.store(words[number], kb.apply(intrinsics.TRANSPOSE_MATRIX, words[number]))
            trade_runs(kb, words, layout.lane_bits("column"))
            top, left = own % 2 * _SIDE, (2 * square + own // 2) * _SIDE
            b, h, query, key = self.maths.in_order(place(top, left + line) if spec.side else place(top + line, left))
            with kb.when(all_of(less(query, spec.grid[2]), less(key, spec.grid[3]))):
                self.maths.define_axes([b, h, query])
                kb.define("vector", key // _SIDE)
                store_vector(kb, self.outputs[which], _SIDE, {result: vector[ix.variable("lane", _SIDE)]})
