"""The CPU dialect: header-free C++, with OpenMP threads over the blocks and SIMD over vector loops."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path

from fusewright.backends.cpu.passes.prefetch import NearPrefetch
from fusewright.backends.cpu.passes.roundings import UncheckedRound
from fusewright.backends.cpu.passes.simd import Transfer
from fusewright.backends.cpu.vectors import VectorPrinter
from fusewright.codegen.helpers import Header, with_helpers
from fusewright.codegen.printer import c_type
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import is_map, toposort
from fusewright.ir.nodes import Cast, Constant, Node
from fusewright.ir.scalars import Bind, IndexValue, Read
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.kernel.ir import Element, For, If, Prefetch, Statement, scalars_in
from fusewright.schedule.nest import BLOCKS

_HEADER_NAMES = ("intrinsics.h", "microkernel.h", "dot_products.h", "vectors.h")
_HEADERS = tuple(Header(Path(__file__).with_name(name)) for name in _HEADER_NAMES)
#: g++ 12.2 loses the mask of a gather whose indices are all one constant. With this tuning it emits no gathers.
_NO_GATHERS = '#if defined(__x86_64__) && !defined(__clang__)\n#pragma GCC target("tune=generic")\n#endif\n'
#: Instruction scheduling interleaves a loop's independent vectors, to hide latency. On x86 it is off by default.
#: Templates interleave their own work, and run slower with it. Before g++ 12, the pragma drops other options.
_INTERLEAVE = (
    '#if defined(__x86_64__) && __GNUC__ >= 12\n#pragma GCC optimize("schedule-insns", "sched-pressure")\n#endif\n'
)
#: Where g++ 12.2 can reduce a gather's index to a comparison, as in `table[x > 0]`, it reads the comparison's mask as
#: the offsets. An XOR with this zero, whose value it cannot see, hides the comparison.
_OPAQUE_ZERO = 'idx opaque_zero = 0; asm("" : "+r"(opaque_zero));'
_AFFINE = ("add", "subtract", "multiply")


def _is_affine(index: Node) -> bool:
    """Whether the compiler can tell how the value changes from lane to lane, and so needs no gather."""
    nodes = (node for node in toposort([index]) if not isinstance(node, IndexValue | Constant | Cast | Bind))
    return all(any(is_map(node, name) for name in _AFFINE) for node in nodes)


def _repeats_elements(loop: Statement) -> bool:
    """Whether it is a vector loop in which several lanes read each element, at constant distances from the first."""
    if not isinstance(loop, For) or loop.binding != "vector" or not isinstance(loop.extent, int):
        return False
    quotients = (x for node in scalars_in(loop.body) if isinstance(node, Read) for x in ix.atoms(node.at[0]) if x.args)
    return any(x.op == "//" and isinstance(x.args[1], int) and x.names == {loop.name} for x in quotients)


def _is_unaligned(buffer: Buffer) -> bool:
    """Whether its elements may start on any byte."""
    return buffer.dtype.kind != "t" and buffer.alignment < buffer.dtype.itemsize


class CpuPrinter(VectorPrinter):
    dialect, maths_prefix = "cpu", "__builtin_"

    @functools.cached_property
    def in_lanes(self) -> list[Statement]:
        """What runs directly inside a vector loop."""
        lanes = (loop for loop in self.statements if isinstance(loop, For) and loop.binding == "vector")
        return [statement for loop in lanes for statement in loop.body]

    @functools.cached_property
    def gather_indices(self) -> set[Node]:
        """The indices that vector loops compute from values."""
        return {node for node in scalars_in(tuple(self.in_lanes)) if isinstance(node, Bind) and not _is_affine(node)}

    def bind(self, node: Bind, value: str) -> None:
        is_hidden = node in self.gather_indices and not self.varies(node)
        super().bind(node, f"{value} ^ opaque_zero" if is_hidden else value)

    @functools.cached_property
    def streamed(self) -> dict[Buffer, str]:
        """The results that may use non-temporal stores, and the flag that says so for each."""
        transfers = (s for s in self.statements if isinstance(s, Transfer) and s.how == "stream")
        results = dict.fromkeys(transfer.dest.source for transfer in transfers)
        return {buffer: f"streams{number}" for number, buffer in enumerate(results)}

    @functools.cached_property
    def prefetched(self) -> set[Buffer]:
        return {statement.source.source for statement in self.statements if isinstance(statement, Prefetch)}

    def is_cached(self, read: Element) -> bool:
        """Whether the kernel prefetches the element, or prefetches others and reads this one in every block."""
        is_weight = not read.args and ix.names(*read.at).isdisjoint(BLOCKS.values())
        return read.source in self.prefetched or (is_weight and bool(self.prefetched))

    def expression(self, node: Node, names: dict[Node, str]) -> str:
        if isinstance(node, UncheckedRound):
            return f"fw_round_unchecked_bfloat16({names[node.args[0]]})"
        return super().expression(node, names)

    def streams(self, dest: Element) -> str:
        """The test for a non-temporal store, which must fill whole cache lines."""
        return f"{self.streamed[dest.source]} && (u64)&{self.place(dest)} % {CPU_LINE_BYTES} == 0"

    def flags(self) -> list[str]:
        """Declares the flags, which each launch computes once."""
        every = sum(buffer.size * buffer.dtype.itemsize for buffer in self.pointers)
        sizes = {buffer: self.index(buffer.size * buffer.dtype.itemsize) for buffer in self.streamed}
        return [
            f"  const bool {flag} = fw_streams({self.array(buffer)}, {sizes[buffer]}, {self.index(every)});"
            for buffer, flag in self.streamed.items()
        ]

    def source(self, name: str) -> str:
        blocks, indices = self.index(self.blocks), self.unflattened("number", list(BLOCKS))
        flags, parameters = self.flags(), self.parameters()
        given = [*parameters, *(("bool", flag) for flag in self.streamed.values())]
        # The body is a function of its own because a lambda's captures lose __restrict__.
        declared = "".join(f", {kind} {parameter}" for kind, parameter in given)
        passed = "".join(f", {parameter}" for _, parameter in given)
        unpacked = (
            f"  {kind} const {parameter} = fw_bitcast<{kind.removesuffix(' __restrict__')}>(slots[{slot}]);"
            for slot, (kind, parameter) in enumerate(parameters)
        )
        sharing = "dynamic" if self.program.is_template else "static"  # a template's tiles differ in their work
        loose = dict.fromkeys(c_type(buffer.dtype) for buffer in self.pointers if _is_unaligned(buffer))
        zero = [_OPAQUE_ZERO] if self.gather_indices else []
        text = "\n".join(
            [
                "typedef i64 idx; typedef u64 uidx;",
                *(f"typedef {kind} __attribute__((aligned(1))) loose_{kind};" for kind in loose),
                f"static __attribute__((noinline)) void block(const uidx number, int* failure{declared}) {{",
                *(f"  {line}" for line in (*indices, *zero, *self.lines)),
                "}\n",
                f'extern "C" int {name}(const u64* slots, int threaded) {{',
                *unpacked,
                *flags,
                "  int failure = 0;",
                f"  const auto run = [=, &failure](idx number) {{ block(number, &failure{passed}); }};",
                f"  fw_share_{sharing}<{bool(self.streamed):d}>(threaded, {blocks}, run);",
                "  return failure;",
                "}",
            ]
        )
        pragmas = _NO_GATHERS * any(map(_repeats_elements, self.statements)) + _INTERLEAVE * (
            not self.program.is_template
        )
        return pragmas + with_helpers(text, _HEADERS)

    def loop(self, loop: For, resumed: bool) -> None:
        """A mask on the last lanes becomes the loop's length, since compilers vectorise few masked loops."""
        match loop:
            case For(name, extent, "vector", (If((mask,), body, ()),)) if ix.slope(mask, name) == 1:
                left = self.index(-ix.substitute(mask, {name: 0}))
                self.emit("#pragma omp simd")
                with self.braces(f"for (idx {name} = 0; {name} < fw_fewer({left}, {extent}); ++{name})"):
                    self.block(body)
            case _:
                super().loop(loop, resumed)

    def extreme(self, bounds: Sequence[ix.Index], which: str) -> str:
        return functools.reduce(lambda a, b: f"fw_{which}({a}, {b})", map(self.index, bounds))

    def statement(self, statement: Statement) -> None:
        match statement:
            case Transfer(dest, source, count, how, live):
                self.compute([*dest.args, *source.args])
                arguments = [f"&{self.place(dest)}", f"&{self.place(source)}"]
                if how == "stream":
                    arguments.append(self.streams(dest))
                if live is not None:
                    arguments += self.extreme(live.starts, "more"), self.extreme(live.ends, "fewer")
                if how == "load_live" and self.is_cached(source):
                    how = "load_cached_live"
                self.emit(f"fw_{how}<{count}>({', '.join(arguments)});")
            case Prefetch(source) if source.source in self.streamed or isinstance(statement, NearPrefetch):
                line = f"fw_prefetch{'_near' * isinstance(statement, NearPrefetch)}(&{self.place(source)});"
                self.emit(f"if (!({self.streams(source)})) {line}" if source.source in self.streamed else line)
            case _:
                super().statement(statement)

    def pointer(self, qualifier: str, buffer: Buffer) -> str:
        return f"{qualifier}{'loose_' if _is_unaligned(buffer) else ''}{c_type(buffer.dtype)}* __restrict__"

    def pragma(self, loop: For) -> str | None:
        # Without a pragma, g++ fully unrolls each loop whose bound is small, which only costs compile time here.
        if loop.binding == "serial" and self.program.is_template:
            return f"#pragma GCC unroll {loop.factor}"
        unrolled = f"#pragma GCC unroll {loop.extent}" if loop.binding == "unroll" and loop in self.in_lanes else None
        return "#pragma omp simd" if loop.binding == "vector" else unrolled
