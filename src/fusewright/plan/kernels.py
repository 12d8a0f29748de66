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
from fusewright.ir.index import Index
from fusewright.ir.nodes import View
from fusewright.kernel.ir import Program
from fusewright.kernel.stages import build_loops
from fusewright.runtime.executable import Launch
from fusewright.schedule import Schedule, Verified
from fusewright.schedule.fusion import op_name
from fusewright.schedule.nest import THREADS
from fusewright.templates.interface import Configured

#: A matmul does about this many multiply-adds in the time that another kernel takes for an element.
_MULTIPLY_ADDS_AN_ELEMENT = 16
_OPS_IN_A_NAME = 5
#: The most threads in a block of a small kernel.
_SMALL_BLOCK = 256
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


def _blocks_and_threads(kernel: Verified) -> tuple[Index, Index]:
    extents = kernel.parallel.items()
    blocks = ix.product(extent for binding, extent in extents if binding not in THREADS)
    return blocks, ix.product(extent for binding, extent in extents if binding in THREADS)


def _is_small(piece: Piece, kernel: Verified) -> bool:
    """Whether the kernel's launch takes longer than its work, and its blocks leave room on every SM."""
    blocks, threads = map(piece.schedule.guards.value, _blocks_and_threads(kernel))
    return blocks <= kernel.target.sm_count and threads <= _SMALL_BLOCK


def _program(piece: Piece, kernel: Verified, beside_early_loads: bool) -> Program:
    """A small kernel lets the next one start its early loads at once.

    Other kernels gain nothing from that. Their blocks gather on the SMs that have room, and run up to 25% slower.
    """
    return replace(build_loops(kernel), launches_next=beside_early_loads and _is_small(piece, kernel))


def alone(piece: Piece, beside_early_loads: bool = False) -> Iterator[Built]:
    """The launches of a piece that shares none with another."""
    if piece.template:
        yield from _templated(piece, piece.template)
    why = ("not fused into the previous kernel: it runs over other blocks, or needs what they make.",)
    for position, verified in enumerate(piece.kernels):
        program = _program(piece, verified, beside_early_loads)
        code = code_generator(verified.target).generate(program, _name(piece.ops(verified)))
        built = _built([piece], verified, code, piece.pattern)
        yield built.with_kernel(_boundaries=why) if position else built


def _can_share(piece: Piece) -> bool:
    if piece.template or len(piece.kernels) != 1:
        return False
    (kernel,), guards = piece.kernels, piece.schedule.guards
    if not kernel.target.is_gpu or kernel.wide_index or "cluster" in kernel.parallel:
        return False
    # With so few blocks each, the pieces of any horizontal fusion fit one grid.
    return guards.at_most(_blocks_and_threads(kernel)[0], 2**22)


def _likeness(piece: Piece) -> Hashable:
    shape = frozenset(item for item in piece.kernels[0].parallel.items() if item[0] in THREADS)
    work = tuple((op_name(node), node.dtype) for node in piece.schedule.fusion.nodes)
    return piece.depth, piece.pattern, work, shape


def _horizontal_groups(pieces: Sequence[Piece], beside_early_loads: bool) -> list[list[Piece]]:
    """Independent pieces share a launch if they do the same work. Of the others, the small ones share one."""
    alike: dict[Hashable, list[Piece]] = {}
    for piece in pieces:
        alike.setdefault(_likeness(piece) if _can_share(piece) else piece, []).append(piece)
    groups: dict[Hashable, list[Piece]] = {}
    for key, (first, *others) in alike.items():
        if key is not first and not others and _is_small(first, first.kernels[0]):
            blocks, threads = _blocks_and_threads(first.kernels[0])
            stays_small = isinstance(blocks, int) or beside_early_loads
            key = (first.depth, threads) if stays_small else key
        groups.setdefault(key, []).extend([first, *others])
    if len(groups) == len(pieces):
        return list(groups.values())
    return sorted(groups.values(), key=lambda group: group[0].depth)


def _together(members: Sequence[Piece], beside_early_loads: bool) -> Iterator[Built]:
    def ops(pieces: Sequence[Piece]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op for piece in pieces for op in piece.ops(None)))

    programs = [_program(piece, piece.kernels[0], beside_early_loads) for piece in members]
    for code, chosen in code_generator(programs[0].target).generate_fused(programs, _name(ops(members))):
        fused = [members[at] for at in chosen]
        pattern = f"{len(fused)}-fold {' and '.join(dict.fromkeys(piece.pattern for piece in fused))}"
        yield _built(fused, fused[0].kernels[0], code, pattern).with_kernel(ops=ops(fused))


def build_kernels(pieces: Sequence[Piece]) -> list[Built]:
    """The pieces are in an order that can run, and so are the launches."""
    templated = {piece: list(alone(piece)) for piece in pieces if piece.template}
    has_early_loads = any(built.launch.code.early_loads for launches in templated.values() for built in launches)
    found: list[Built] = []
    for first, *others in _horizontal_groups(pieces, has_early_loads):
        if others:
            found += _together([first, *others], has_early_loads)
        else:
            found += templated.get(first) or alone(first, has_early_loads)
    return found
