"""From scheduled fusions to launches. On a GPU, independent kernels share one if alike or small."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.backends.generate import code_generator
from fusewright.explain.summary import Computed, Kernel
from fusewright.fusion.cost import transfers
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost, KernelCode, Transfer
from fusewright.ir.nodes import View
from fusewright.kernel.passes.early_loads import is_small
from fusewright.kernel.stages import build_loops
from fusewright.runtime.executable import Launch
from fusewright.schedule import Schedule, Verified
from fusewright.schedule.fusion import op_name
from fusewright.schedule.nest import BLOCKS
from fusewright.templates.interface import Configured

#: A matmul does about this many multiply-adds in the time that another kernel takes for an element.
_MULTIPLY_ADDS_AN_ELEMENT = 16
_OPS_IN_A_NAME = 5
_ARITHMETIC = frozenset(
    {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "neg", "negative", "pow", "where"}
)
_TRIVIAL = frozenset({"astype", "to_copy", "clone", "copy", "scalar_tensor", "full", "zeros", "ones", "new_ones"})


@dataclass(frozen=True, eq=False)
class Piece:
    """A fusion with its schedule. `depth` is the longest chain of pieces that must run before it."""

    schedule: Schedule
    kernels: Sequence[Verified]
    pattern: str
    depth: int = 0
    template: Configured | None = None  # in place of the schedule's steps and kernels

    def computed(self, kernel: Verified | None) -> Computed:
        fusion, stages = self.schedule.fusion, kernel.memories if kernel else {}
        if len(self.kernels) <= 1:
            return Computed(fusion, fusion.nodes)
        # The second pass of a split reduction computes none of the nodes that the first pass inlined.
        own = ((*(() if stage.partial else self.schedule.inlined(stage)), stage.node) for stage in stages)
        return Computed(fusion, [node for nodes in own for node in nodes])

    def ops(self, kernel: Verified | None) -> tuple[str, ...]:
        fusion, nodes = self.computed(kernel)
        inner = [node for node in nodes if node not in fusion.reads and node.args and not isinstance(node, View)]
        return tuple(dict.fromkeys(fusion.labels[node] for node in inner if node in fusion.labels)) or ("copy",)


@dataclass(frozen=True)
class Built:
    """One launch, with the pieces that it computes and the description that users see."""

    pieces: Sequence[Piece]
    kernel: Kernel
    launch: Launch

    def with_kernel(self, **changes: Any) -> Built:
        return replace(self, kernel=replace(self.kernel, **changes))


def _name(ops: Sequence[str]) -> str:
    """A kernel's name, from its most distinctive ops in their order. It is a C identifier, whatever their labels."""
    chosen = sorted(ops, key=lambda op: (op in _TRIVIAL, op in _ARITHMETIC))[:_OPS_IN_A_NAME]
    return re.sub(r"[^A-Za-z0-9_]", "_", "_".join(["fused", *(op for op in ops if op in chosen)]))


def _traffic(pieces: Sequence[Piece]) -> tuple[Transfer, ...]:
    return tuple(one for piece in pieces for one in transfers(piece.schedule.fusion, piece.schedule.guards))


def _built(pieces: Sequence[Piece], verified: Verified, code: KernelCode, pattern: str) -> Built:
    first = pieces[0]
    guards = first.schedule.guards
    if len(first.kernels) == 1:
        cost = Cost(_traffic(pieces))
    else:
        cost = Cost(tuple(Transfer(buffer.size, buffer.size, buffer.dtype.itemsize) for buffer in code.buffers))
    moved, computed = cost.bytes_moved(guards.value), tuple(piece.computed(verified) for piece in pieces)
    work = max((ix.product(stage.axes.values()) for stage in verified.memories), key=guards.value)
    kernel = Kernel(
        code.name, code.source, first.ops(verified), moved, pattern, (), code, cost, computed, first.schedule
    )
    return Built(pieces, kernel, Launch(code, work))


def _with_scratch_named(code: KernelCode, name: str) -> KernelCode:
    """Buffers with one name share one memory, so each kernel's scratch buffer needs a name of its own."""
    if not code.scratch:
        return code
    scratch = replace(code.scratch, name=name)

    def renamed(buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
        return tuple(scratch if buffer == code.scratch else buffer for buffer in buffers)

    reporter = code.reporter and replace(code.reporter, buffers=renamed(code.reporter.buffers))
    return replace(
        code, scratch=scratch, buffers=renamed(code.buffers), written=renamed(code.written), reporter=reporter
    )


def _templated(piece: Piece, template: Configured) -> Iterator[Built]:
    ops, work = piece.ops(None), template.problem.work
    code = _with_scratch_named(template.build(_name(ops)), f"scratch{piece.depth}")  # no two templates have one depth
    cost = Cost(_traffic([piece]), work.multiply_adds, work.counts_masked)
    moved, computed = cost.bytes_moved(template.problem.guards.value), (piece.computed(None),)
    kernel = Kernel(code.name, code.source, ops, moved, template.pattern, (), code, cost, computed)
    yield Built([piece], kernel, Launch(code, work.elements + work.multiply_adds // _MULTIPLY_ADDS_AN_ELEMENT))
    if after := code.reporter:
        why = ("not fused into the previous kernel: an assertion there would hold up its tensor cores.",)
        kernel = Kernel(after.name, after.source, ops, 0, "report", why, after)
        yield Built([piece], kernel, Launch(after, 1))


def alone(piece: Piece) -> Iterator[Built]:
    """The launches of a piece that shares none with another."""
    if piece.template:
        yield from _templated(piece, piece.template)
    why = ("not fused into the previous kernel: it runs over other blocks, or needs what they make.",)
    for position, verified in enumerate(piece.kernels):
        code = code_generator(verified.target).generate(build_loops(verified), _name(piece.ops(verified)))
        built = _built([piece], verified, code, piece.pattern)
        yield built.with_kernel(_boundaries=why) if position else built


def _likeness(piece: Piece, mixes: bool) -> Hashable:
    """A key for horizontal fusion: pieces with equal keys can share a launch.

    With `mixes`, small pieces need not do the same work.
    """
    if piece.template:
        return piece
    (kernel, *later), guards = piece.kernels, piece.schedule.guards
    if later or not kernel.target.is_gpu or kernel.wide_index or "cluster" in kernel.parallel:
        return piece
    blocks = ix.product(extent for binding, extent in kernel.parallel.items() if binding in BLOCKS)
    threads = ix.product(extent for binding, extent in kernel.parallel.items() if binding not in BLOCKS)
    if mixes and is_small(blocks, threads, kernel.target):  # its launch takes longer than its work, whatever that is
        return piece.depth, threads
    shape = frozenset(item for item in kernel.parallel.items() if item[0] not in BLOCKS)
    work = tuple((op_name(node), node.dtype) for node in piece.schedule.fusion.nodes)
    # With so few blocks each, the pieces of any horizontal fusion fit one grid.
    return (piece.depth, piece.pattern, work, shape) if guards.at_most(blocks, 2**22) else piece


def _ops(pieces: Sequence[Piece]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(op for piece in pieces for op in piece.ops(None)))


def build_kernels(pieces: Sequence[Piece]) -> list[Built]:
    """The pieces are in an order that can run, and so are the launches."""
    alike: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        alike.setdefault(_likeness(piece, mixes=False), []).append(piece)
    mixed: dict[Hashable, list[Piece]] = {}
    for key, members in alike.items():
        mixed.setdefault(key if members[1:] else _likeness(members[0], mixes=True), []).extend(members)
    groups = list(mixed.values())
    if len(groups) < len(pieces):
        groups.sort(key=lambda group: group[0].depth)
    found: list[Built] = []
    for members in groups:
        first = members[0]
        if len(members) == 1:
            found += alone(first)
            continue
        programs = [build_loops(piece.kernels[0]) for piece in members]
        name = _name(_ops(members))
        for code, chosen in code_generator(programs[0].target).generate_fused(programs, name):
            fused = [members[at] for at in chosen]
            pattern = f"{len(fused)}-fold {' and '.join(dict.fromkeys(piece.pattern for piece in fused))}"
            found.append(_built(fused, first.kernels[0], code, pattern).with_kernel(ops=_ops(fused)))
    return found
