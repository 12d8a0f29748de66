"""Many independent CUDA kernels as one launch. Each block looks up its kernel and its arguments in a table."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.backends.cuda.printer import HEADERS, WAIT, CudaPrinter
from fusewright.codegen.helpers import with_helpers
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.code import Argument, KernelCode
from fusewright.ir.index import Index
from fusewright.kernel.ir import Program
from fusewright.schedule.nest import THREADS

#: A kernel's parameters must fit 4 kB. Each distinct body adds to the compile time.
_MOST_SLOTS, _MOST_BODIES = 500, 8


class _PartPrinter(CudaPrinter):
    """Prints a function's parameters and body. Lengths are arguments, so that arrays of any size share it."""

    block_number = "block"

    def thread_variables(self) -> list[str]:
        """A launch has one row of threads, so that parts whose blocks differ in shape can share it."""
        assumption = f"__builtin_assume(threadIdx.x < {math.prod(self.threads)});"
        return [*self.unflattened("threadIdx.x", list(THREADS)), assumption]

    def resident_blocks(self) -> int:
        return 0

    def limit(self, bound: Index) -> str:
        return self.index(bound) if ix.varies(bound) else self.offset(bound)

    def source(self, name: str) -> str:
        body = self.body()
        parameters = "".join(f", {kind} {parameter}" for kind, parameter in self.parameters())
        return "\n".join([f"(const u32 block{parameters}) {{", *body, "}"])


class _Part(NamedTuple):
    code: KernelCode
    printer: _PartPrinter

    @property
    def slots(self) -> int:
        return len(self.code.buffers) + len(self.code.arguments) + 1


def _calls(kinds: Sequence[Sequence[_Part]], ends: int) -> Iterator[str]:
    """The table has every kernel's arrays. Its numbers are where each one's blocks end, then their arguments."""
    first, arrays, numbers = 0, 0, ends
    for kind, parts in enumerate(kinds):
        (code, printer), count = parts[0], len(parts)
        pointers, scalars = len(code.buffers), len(code.arguments)
        places = [f"arrays[{arrays + at} + (part - {first}) * {pointers}]" for at in range(pointers)]
        places += [f"numbers[{numbers + at} + (part - {first}) * {scalars}]" for at in range(scalars)]
        typed = zip(printer.parameters(), places, strict=True)
        passed = "".join(f", fw_bitcast<{type_}>(table.{place})" for (type_, _), place in typed)
        yield f"  if (part < {first + count}) return body{kind}(block{passed});"
        first, arrays, numbers = first + count, arrays + count * pointers, numbers + count * scalars


def _joined(parts: Sequence[_Part], name: str) -> KernelCode:
    kinds = [list(alike) for _, alike in itertools.groupby(parts, key=lambda part: part.code.source)]
    codes, printer = [part.code for part in parts], parts[0].printer
    ends = list(itertools.accumulate(code.blocks for code in codes))
    buffers = tuple(buffer for code in codes for buffer in code.buffers)
    arguments = numbers = (*(Argument(end, dt.uint64) for end in ends), *(x for code in codes for x in code.arguments))
    has_pdl = codes[0].target.has_pdl
    flag, opening = "", [f"  {WAIT}"] if has_pdl else []
    if has_pdl and all(part.printer.program.launches_next for part in parts):
        flag, arguments = "u64 starts_early; ", (Argument(0, dt.int32), *arguments)
        opening = [f"  if (!table.starts_early) {WAIT}", "  fw_launch_dependents();", *opening]
    lines = [
        printer.index_types,
        *(f"INLINE void body{kind}{alike[0].code.source}" for kind, alike in enumerate(kinds)),
        f"struct Table {{ Global<u8> arrays[{len(buffers)}]; {flag}u64 numbers[{len(numbers)}]; }};",
        f"{printer.entry(name)}(const __grid_constant__ Table table) {{",
        "  u32 part = 0;",
        f"  for (u32 step = {1 << len(parts).bit_length() - 1}; step; step /= 2)",
        f"    if (part + step < {len(parts)} && (u32)table.numbers[part + step - 1] <= blockIdx.x) part += step;",
        "  const u32 block = blockIdx.x - (part ? (u32)table.numbers[part - 1] : 0);",
        *opening,
        *_calls(kinds, len(parts)),
        "}",
    ]
    return replace(
        codes[0],
        name=name,
        source=with_helpers("\n".join(lines), HEADERS),
        buffers=buffers,
        written=tuple(buffer for code in codes for buffer in code.written),
        arguments=arguments,
        blocks=ends[-1],
        threads=(math.prod(codes[0].threads), 1),
        waits=has_pdl,
        early_loads=() if flag else None,
        shared_bytes=max(code.shared_bytes for code in codes),
        failures=tuple(dict.fromkeys(failure for code in codes for failure in code.failures)),
    )


def fuse_horizontally(programs: Sequence[Program], name: str) -> Iterator[tuple[KernelCode, list[int]]]:
    """As few launches as fit, each with the positions of its programs. All must have as many threads a block."""
    parts = [_Part(printer.kernel(name), printer) for printer in map(_PartPrinter, programs)]
    bodies = list(dict.fromkeys(part.code.source for part in parts))
    chunks: list[list[int]] = [[]]
    for position in sorted(range(len(parts)), key=lambda at: bodies.index(parts[at].code.source)):
        grown = [parts[at] for at in (*chunks[-1], position)]
        is_full = sum(part.slots for part in grown) > _MOST_SLOTS or len({p.code.source for p in grown}) > _MOST_BODIES
        if is_full and chunks[-1]:
            chunks.append([])
        chunks[-1].append(position)
    return ((_joined([parts[at] for at in chunk], name), chunk) for chunk in chunks)
