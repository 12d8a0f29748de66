"""The epilogue of every template: from accumulators in registers, load the other inputs, compute, and store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import rewritten, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Check, Map, Node
from fusewright.ir.scalars import Holds, Read
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, read_at, reads_in
from fusewright.kernel.layout import Fragment
from fusewright.kernel.logic import TRUE, all_of, where
from fusewright.kernel.passes.vectorize import access_width, rounded_operand
from fusewright.templates.scalars import Output, is_uniform, values_of


class Load(NamedTuple):
    """A read whose whole vector is brought into registers before its use. It has one lane if they are all alike."""

    read: Element
    lanes: int
    prefetches: bool = False  # whether it also brings the memory around it into L2

    @property
    def words(self) -> int:
        return max(1, self.lanes * self.read.dtype.itemsize // 4)

    def registers(self, kb: Builder, count: int = 1) -> Buffer:
        """Room for this many of its vectors."""
        allocate = kb.fragment if self.lanes > 1 else kb.registers
        return allocate("loaded", self.read.dtype, count * self.lanes)

    def held(self, registers: Buffer, number: Index = 0) -> Element:
        return registers[number * self.lanes + ix.variable("lane", self.lanes)]

    def issue(self, kb: Builder, registers: Buffer, number: Index = 0) -> Element:
        if self.prefetches:
            width, size = access_width(self.read, "lane", self.lanes), self.read.dtype.itemsize
            for piece in kb.unroll("piece", self.lanes // width):
                word, read = (
                    (number * self.lanes + piece * width) * size // 4,
                    read_at(self.read, {"lane": piece * width}),
                )
                kb.call(intrinsics.LOAD_AND_PREFETCH, width * size, registers, word, read)
        else:
            for _ in kb.vector(self.lanes):
                kb.store(self.held(registers, number), self.read)
        return self.held(registers, number)


def issue_all(kb: Builder, loads: Mapping[Load, Buffer], number: Index = 0) -> None:
    for load, registers in loads.items():
        load.issue(kb, registers, number)


def held(loads: Mapping[Load, Buffer], number: Index = 0) -> dict[Node, Node]:
    """The register that stands for each of the reads."""
    return {load.read: load.held(registers, number) for load, registers in loads.items()}


def loads_in(roots: Sequence[Node], width: int) -> list[Load]:
    """The reads of global memory that take one access, or a few wide ones, for a vector."""
    direct = (read for read in reads_in(roots) if read.source.space == "global" and not read.args)
    loads = (Load(read, 1 if is_uniform(read) else width) for read in direct)
    return [load for load in loads if load.lanes == 1 or access_width(load.read, "lane", width) > 1]


def _instantiated(outputs: Sequence[Output], known: Mapping[Node, Node], live: Node) -> list[Output]:
    """The outputs with the known scalars put in. Their checks pass wherever the element is not live."""

    def excused(node: Node) -> Node:
        if not isinstance(node, Check):
            return node
        return all_of(node.with_args([where(live, node.args[0], TRUE)]), node.args[0])

    # A destination is not replaced itself, though it is among the known scalars if the epilogue reads its old value.
    roots = values_of(outputs)
    given = with_replacements(roots, known)
    new = dict(zip(roots, given if live is TRUE else rewritten(given, excused), strict=True))
    return [
        Output(dest.with_args([new[arg] for arg in dest.args]), new[value], new[predicate], partial)
        for dest, value, predicate, partial in outputs
    ]


def _is_wanted(output: Output) -> Node:
    dest = output.dest
    return all_of(Holds(dest.args, (), dt.bool_, dest.when) if dest.when else TRUE, output.predicate)


def _unmasked(dest: Element) -> Element:
    return Read(dest.args, (), dest.dtype, dest.source, dest.at, ())


def _lanes(kb: Builder, name: str, dtype: dt.DType, width: int) -> Element:
    return kb.fragment(name, dtype, width)[ix.variable("lane", width)]


def _store_each(kb: Builder, outputs: Sequence[Output], live: Node, running: Mapping[Element, Element]) -> None:
    """Computes all of the outputs together, and only then stores them, since one may overwrite another's input."""
    roots = [x for one in outputs for x in (one.value, _is_wanted(one), *(bind.args[0] for bind in one.dest.args))]
    computed = dict(zip(roots, kb.evaluate("result", roots), strict=True))
    for output in outputs:
        value, dest = computed[output.value], output.dest
        if output.partial:
            total = running[dest]
            kb.store(total, where(live, Map((total, value), (), total.dtype, output.partial.combine), total))
        else:
            dest = _unmasked(dest.with_args([bind.with_args([computed[bind.args[0]]]) for bind in dest.args]))
            kb.store(dest, value, all_of(live, computed[_is_wanted(output)]) if dest.source.space == "global" else TRUE)


def store_element(kb: Builder, outputs: Sequence[Output], known: Mapping[Node, Node]) -> None:
    """Runs an epilogue on one element. `known` has the accumulators."""
    _store_each(kb, _instantiated(outputs, known, TRUE), TRUE, {})


def store_vector(
    kb: Builder,
    outputs: Sequence[Output],
    width: int,
    known: Mapping[Node, Node],
    live: Node = TRUE,
    running: Mapping[Element, Element] | None = None,
) -> None:
    """Runs an epilogue on a GPU thread's vector. Unless that is `live`, it loads and computes, but stores nothing.

    `known` has the registers of the accumulators, and of any inputs that were loaded earlier. A partial reduction is
    not stored, but combined into the `running` registers that its destination maps to.
    """
    late = (load for load in loads_in(values_of(outputs), width) if load.read not in known)
    known = {**known, **{load.read: load.issue(kb, load.registers(kb)) for load in late}}
    by_lane, whole = [], []
    for output in _instantiated(outputs, known, live):
        if output.partial or output.predicate is not TRUE or access_width(output.dest, "lane", width) == 1:
            by_lane.append(output)
        elif isinstance(output.value, Read) and isinstance(output.value.source, Fragment):
            whole.append(output)
        else:
            value = rounded_operand(output.value) or output.value
            by_lane.append(Output(_lanes(kb, "results", value.dtype, width), value))
            whole.append(output._replace(value=by_lane[-1].dest))
    for _ in kb.vector(width) if by_lane else ():
        _store_each(kb, by_lane, live, running or {})
    for output in whole:
        value = output.value
        if value.dtype is not output.dest.dtype:  # rounded ahead of the branch, which then holds only the store
            value = _lanes(kb, "packed", output.dest.dtype, width)
            for _ in kb.vector(width):
                kb.store(value, Cast((output.value,), (), value.dtype))
        with kb.when(all_of(live, kb.value("is_wanted", _is_wanted(output)))):
            for _ in kb.vector(width):
                kb.store(_unmasked(output.dest), value)
