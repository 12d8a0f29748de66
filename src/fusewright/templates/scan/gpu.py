"""A GPU's scan. A tile stays in registers, and is scanned within each thread, across lanes, and then across warps.

What came before the tile is a carry, if the block walks along its sequences, and otherwise comes from a look-back.
Elements past an end repeat the last one. They affect only each other, and are not stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Program, read_at, reads_in, scalars_at
from fusewright.kernel.logic import TRUE, all_of, any_of, equal, less
from fusewright.templates.epilogue import Load, held, issue_all, store_vector
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import (
    in_vectors,
    is_uniform,
    scalars_of,
    values_of,
    with_host_addresses,
    with_scalars,
)
from fusewright.templates.scan.config import Tile, resident_blocks, tiles
from fusewright.templates.scan.lookback import Lanes, LookBack
from fusewright.templates.scan.problem import Problem, Tuples, accumulators, chosen, combined


@dataclass(frozen=True)
class GpuScan(Configured):
    problem: Problem
    tile: Tile

    @property
    def pattern(self) -> str:
        kind = "look-back scan" if self.tile.looks_back else "scan"
        return f"{self.tile.sequences(self.target)}x{self.tile.length} {kind}"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self.problem, self.tile, self.target).program(), name)


def configurations(problem: Problem, target: Target) -> list[GpuScan]:
    return [GpuScan(problem, target, tile) for tile in tiles(problem, target)]


def _is_backward(read: Element) -> bool:
    return ix.slope(read.at[0], "lane") == -1


class _Axis:
    """Cuts a variable of the scalars into tiles. It counts in vectors of `width`, if they lie along it."""

    def __init__(self, kb: Builder, name: str, extent: Index, size: int, width: int) -> None:
        self.kb, self.name, self.size = kb, name, size // width
        self.count = ix.ceil_div(extent // width, self.size)
        self.tiles = 1 if self.count == 1 else kb.parameter("tiles", self.count)
        self._last_size = kb.parameter("last_size", extent // width - (self.count - 1) * self.size)

    def enter(self, tile: Index) -> None:
        self.tile = tile
        self.live = self.kb.let("live", self.kb.select(less(tile + 1, self.tiles), self.size, self._last_size))

    def define(self, offset: Index, clamps: bool) -> None:
        """Defines the variable at an offset into the tile. If it `clamps`, any offset gives an element."""
        kb = self.kb
        offset = kb.let("clamped", kb.minimum(offset, self.live - 1)) if clamps and offset != 0 else offset
        kb.define(self.name, kb.offset(self.tile * self.size + offset))


class _Kernel:
    def __init__(self, problem: Problem, tile: Tile, target: Target) -> None:
        self.problem, self.spec, self.tile = problem, problem.spec, tile
        kb = self.kb = Builder(target, problem.wide_index, tile.threads(target))
        self.mirror = {"lane": tile.width - 1 - ix.variable("lane", tile.width)}
        self._vectorize()
        length, sequences = map(problem.guards.resolve, (problem.length, problem.sequences))
        names = ("vector", "sequence") if tile.along_axis else ("position", "vector")
        self.along = _Axis(kb, names[0], length, tile.length, tile.width // tile.chains)
        self.across = _Axis(kb, names[1], sequences, tile.sequences(target), tile.chains)
        beside = target.warp_size // tile.lanes
        if tile.along_axis:
            self.lanes, self.group = Lanes(kb, kb.lane % tile.lanes, tile.lanes), kb.lane // tile.lanes
        else:
            self.lanes, self.group = Lanes(kb, kb.lane // beside, tile.lanes, beside), kb.lane % beside
        self.warp = kb.warp if tile.warps > 1 else 0
        self.group += (kb.warp - self.warp) * beside  # the thread's sequences among the tile's, in vectors

    def _vectorize(self) -> None:
        """An array that the vectors run through backward, as in a flip, is accessed with their lanes mirrored."""
        problem, tile = self.problem, self.tile
        name, extent = ("position", problem.length) if tile.along_axis else ("sequence", problem.sequences)
        flipped = scalars_at(problem.scalars, {name: extent - 1 - ix.variable(name, extent)})
        in_vectors(flipped, name, extent, tile.width, problem.guards)  # for the guards on alignment that it adds
        scalars = in_vectors(problem.scalars, name, extent, tile.width, problem.guards)
        if not any(map(_is_backward, reads_in(scalars))):  # or the host's offset would hide the vectors' alignment
            scalars = with_host_addresses(self.kb, scalars)
        self.members = scalars[: len(problem.members)]
        self.outputs = with_scalars(problem.outputs, scalars[len(problem.members) :])
        direct = [read for read in reads_in([*self.members, *values_of(self.outputs)]) if not read.args]
        forward = (read_at(read, self.mirror) if _is_backward(read) else read for read in direct)
        self.loads = list(dict.fromkeys(Load(read, 1 if is_uniform(read) else tile.width) for read in forward))

    def program(self) -> Program:
        kb, tile, dtypes = self.kb, self.tile, self.spec.dtypes
        self.radix = min(kb.target.warp_size, kb.threads // tile.sequences(kb.target))
        self.prefix = Tuples(kb, "warp_prefix", dtypes, tile.chains).zeroed()
        self.carry = Tuples(kb, "carry", dtypes, 1).zeroed()
        if tile.looks_back:
            counts = self.across.count, self.along.count, tile.sequences(kb.target)
            self.look_back = LookBack(kb, self.spec, *counts, self.radix)
            # Other sequences' tiles come in between, so that each starts as long as possible after its predecessor.
            step, strip = ix.divide(self.look_back.next_tile(), self.across.tiles)
            self.across.enter(kb.let("strip", strip))
            self._scan_tile(kb.let("step", step, bound=self.along.tiles))
        else:
            self.across.enter(kb.block)
            for step in kb.serial("step", self.along.tiles):
                self._scan_tile(step)
        blocks = self.across.count * (self.along.count if tile.looks_back else 1)
        return kb.program(blocks, resident=resident_blocks(self.problem, tile, kb.target))

    def _each_vector(self, only_live: bool = False) -> Iterator[Index]:
        """Defines the scalars' variables for each of the thread's vectors, and gives its number."""
        kb, tile = self.kb, self.tile
        in_run = tile.vectors // tile.rounds
        for round_, i in kb.unroll_nest(round=tile.rounds, i=in_run):
            offset = ((self.warp * tile.rounds + round_) * tile.lanes + self.lanes.rank) * in_run + i
            is_live = all_of(less(offset, self.along.live), less(self.group, self.across.live))
            with kb.when(is_live if only_live else TRUE):
                self.along.define(offset, clamps=not only_live)
                self.across.define(self.group, clamps=not only_live)
                yield round_ * in_run + i

    def _loaded(self, number: Index) -> dict[Node, Node]:
        """The register that stands for each read of a vector, in either direction."""
        known = held(self.registers, number)
        reads, registers = (scalars_at(list(side), self.mirror) for side in (known, known.values()))
        return dict(zip(reads, registers, strict=True)) | known

    def _scan_tile(self, step: Index) -> None:
        kb, tile, spec = self.kb, self.tile, self.spec
        self.along.enter(step)
        self.registers = {load: load.registers(kb, tile.vectors) for load in self.loads}
        for number in self._each_vector():
            issue_all(kb, self.registers, number)
        values = Tuples(kb, "values", spec.dtypes, tile.rounds, tile.run, tile.chains)
        for number in self._each_vector():
            for lane in kb.vector(tile.width):
                values[number * tile.width + lane] = with_replacements(self.members, self._loaded(number))

        totals = self._scan_warp(values)
        if tile.warps > 1:
            self._scan_block(totals)
        self._apply_prefix(values, has_prefix=less(0, step + self.warp))
        self._store(values)

    def _scan_warp(self, values: Tuples) -> Tuples:
        """Scans each run, and gives the warp's totals. A run's last element also takes in the warp's earlier runs."""
        kb, tile, spec, lanes = self.kb, self.tile, self.spec, self.lanes
        totals, last = Tuples(kb, "warp_total", spec.dtypes, tile.chains).zeroed(), tile.run - 1
        for round_, chain in kb.unroll_nest(round=tile.rounds, chain=tile.chains):
            for i in kb.unroll("i", last):
                values[round_, i + 1, chain] = combined(spec, values[round_, i, chain], values[round_, i + 1, chain])
            in_round = lanes.scanned(spec, values[round_, last, chain])
            values[round_, last, chain] = combined(spec, totals[chain], in_round, less(0, round_))
            totals[chain] = lanes.of_rank(values[round_, last, chain], tile.lanes - 1)
        return totals

    def _apply_prefix(self, values: Tuples, has_prefix: Node) -> None:
        """Finishes each run's last element, which is then the next run's prefix. `prefix` ends as the warp's last."""
        kb, tile, spec, lanes, last = self.kb, self.tile, self.spec, self.lanes, self.tile.run - 1
        for round_, chain in kb.unroll_nest(round=tile.rounds, chain=tile.chains):
            values[round_, last, chain] = combined(spec, self.prefix[chain], values[round_, last, chain], has_prefix)
        for round_, chain in kb.unroll_nest(round=tile.rounds, chain=tile.chains):
            if last:
                neighbour = lanes.of_rank(values[round_, last, chain], lanes.rank - 1)
                before = kb.evaluate("before", chosen(less(0, lanes.rank), neighbour, self.prefix[chain]))
                has_before = any_of(has_prefix, less(0, round_ + lanes.rank))
                for i in kb.unroll("i", last):
                    values[round_, i, chain] = combined(spec, before, values[round_, i, chain], has_before)
            if last or tile.warps == 1:
                self.prefix[chain] = lanes.of_rank(values[round_, last, chain], tile.lanes - 1)

    def _scan_block(self, own_totals: Tuples) -> None:
        """Sets each warp's `prefix`, from the warps and the tiles before it. `radix` lanes work on each sequence."""
        kb, tile, spec, sequences = self.kb, self.tile, self.spec, self.tile.sequences(self.kb.target)
        step = self.along.tile
        totals = Tuples(kb, "totals", spec.dtypes, sequences, tile.warps, shared=True)
        earlier = Tuples(kb, "earlier", spec.dtypes, sequences, tile.warps + 1, shared=True)
        with kb.when(equal(self.lanes.rank, 0)):
            for chain in kb.unroll("chain", tile.chains):
                totals[self.group * tile.chains + chain, self.warp] = own_totals[chain]
        kb.barrier()
        with kb.when(less(kb.warp * kb.target.warp_size, sequences * self.radix)):
            sequence, rank = ix.divide(kb.thread, self.radix)
            warps = Lanes(kb, rank, tile.warps)
            in_tile = warps.scanned(spec, kb.evaluate("of_warp", totals[sequence, rank % tile.warps]))
            prefix = self.carry[0]
            if tile.looks_back:
                total, lanes = warps.of_rank(in_tile, tile.warps - 1), Lanes(kb, rank, self.radix)
                prefix = self.look_back.prefix(self.across.tile, step, sequence, lanes, total)
            so_far = kb.evaluate("so_far", combined(spec, prefix, in_tile, less(0, step)))
            with kb.when(equal(rank, 0)):
                earlier[sequence, 0] = prefix
            with kb.when(less(rank, tile.warps)):
                earlier[sequence, rank + 1] = so_far
            if not tile.looks_back:
                self.carry[0] = warps.of_rank(so_far, tile.warps - 1)
        kb.barrier()
        for chain in kb.unroll("chain", tile.chains):
            self.prefix[chain] = earlier[self.group * tile.chains + chain, self.warp]

    def _store(self, values: Tuples) -> None:
        width, mirror = self.tile.width, self.mirror if _is_backward(self.outputs[0].dest) else {}
        outputs = with_scalars(self.outputs, scalars_at(scalars_of(self.outputs), mirror))
        for number in self._each_vector(only_live=True):
            results = scalars_at(values[number * width + ix.variable("lane", width)], mirror)
            store_vector(self.kb, outputs, width, self._loaded(number) | accumulators(results))
