"""Builds kernel IR from Python that reads like the kernel.

    for i in kb.unroll("i", 4):
        row = kb.let("row", top + 8 * i)
        with kb.when(less(row, rows)):
            kb.store(out[row], registers[i])

The body of each loop and branch runs once, in Python, and records its statements. An integer is an `Index`, which is a
formula in the kernel's variables: it is evaluated where a statement uses it, and `let` takes a snapshot.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer, dense_strides
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Constant, Node
from fusewright.ir.scalars import IndexValue, NarrowIndex, Variable
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel import intrinsics, ir, logic
from fusewright.kernel.intrinsics import Apply, Call, Intrinsic
from fusewright.kernel.ir import Block, Element, Statement
from fusewright.kernel.layout import SWIZZLE_128, Fragment, SharedMatrix, SharedTile, Swizzle
from fusewright.ops.pointwise import mapped
from fusewright.schedule.nest import PARALLEL


class Builder:
    """Variables have 32 bits. Only the addresses in global memory follow `wide_index`."""

    def __init__(self, target: Target, wide_index: bool, threads: int = 1) -> None:
        self.target, self.wide_index, self.threads = target, wide_index or not target.is_gpu, threads
        self.thread = ix.variable(PARALLEL["thread.x"], threads)
        self.block = ix.open_variable(PARALLEL["block.x"])  # with clusters, the number of the cluster
        self.shared_bytes = 0
        self._blocks: list[list[Statement]] = [[]]
        self._uses: collections.Counter[str] = collections.Counter()
        self._defined: set[str] = set()
        self._parameters: dict[str, Index] = {}
        self._symbols: dict[Index, Index] = {}
        self._scratch: Buffer | None = None
        self.lane = self.let("lane_id", self.thread % target.warp_size, bound=target.warp_size)
        warp = self.apply(intrinsics.UNIFORM, self.thread // target.warp_size)
        self.warp = self.let("warp", warp, bound=threads // target.warp_size) if target.is_gpu else 0

    def program(
        self, blocks: Index, cluster: int = 1, failure_flag: Element | None = None, resident: int | None = None
    ) -> ir.Program:
        """`blocks` counts clusters, if there are any. Unless they are persistent, `resident` of them share an SM."""
        parallel: dict[str, Index] = {"block.x": blocks}
        parallel |= {binding: n for binding, n in (("thread.x", self.threads), ("cluster", cluster)) if n > 1}
        program = ir.Program(tuple(self._blocks[0]), parallel, self.target, self.wide_index, is_template=True)
        return replace(
            program, parameters=self._parameters, failure_flag=failure_flag, resident=resident, scratch=self._scratch
        )

    def emit(self, *statements: Statement) -> None:
        self._blocks[-1] += statements

    def fresh(self, name: str) -> str:
        assert name not in self._defined, name
        self._uses[name] += 1
        separator = "_" if len(name) == 1 else ""  # or the 32nd `i` would be named like the type i32
        return name if self._uses[name] == 1 else f"{name}{separator}{self._uses[name]}"

    # Integers

    def parameter(self, name: str, value: Index, least: int | None = None) -> Index:
        """A number that the host computes. It is an argument even if constant, so that many sizes share a binary."""
        symbol = ix.symbol(name := self.fresh(name), least)
        self._parameters[name] = value
        return symbol

    def with_host_terms(self, address: Index) -> Index:
        """The host works out each variable's stride and the offset. Only their alignment stays in the kernel's text."""
        factors: dict[ix.Monomial, Index] = {}
        for monomial, coefficient in ix.terms(address):
            fixed = ix.polynomial([(tuple(atom for atom in monomial if not atom.varies), coefficient)])
            moving = tuple(atom for atom in monomial if atom.varies)
            factors[moving] = factors.get(moving, 0) + fixed
        found: Index = 0
        for moving, factor in factors.items():
            if not (moving and isinstance(factor, int)):
                alignment = math.gcd(ix.content(factor), VECTOR_BYTES)
                if (factor := factor // alignment) not in self._symbols:
                    self._symbols[factor] = self.parameter("stride" if moving else "offset", factor)
                factor = self._symbols[factor] * alignment
            found += ix.polynomial([(moving, 1)]) * factor
        return found

    def scalar(self, x: Index | Node) -> Node:
        return x if isinstance(x, Node) else NarrowIndex((), (), dt.int32, x)

    def offset(self, x: Index, binds: tuple[Node, ...] = ()) -> Node:
        """An offset into global memory, which may not fit 32 bits."""
        return IndexValue(binds, (), dt.int64 if self.wide_index else dt.int32, x)

    def define(self, name: str, value: Index | Node) -> None:
        """Defines a variable under exactly this name, such as "row", for scalars that already refer to it."""
        assert name not in self._uses, name
        self._defined.add(name)
        self.emit(ir.Let(name, self.scalar(value)))

    def let(self, name: str, value: Index | Node, bound: Index | None = None) -> Index:
        """A snapshot of a value. A `bound` promises that it lies in [0, bound), which simplifies indices."""
        if isinstance(value, NarrowIndex):
            value = value.index
        if not isinstance(value, Node) and not ix.varies(value):
            return value
        self.emit(ir.Let(name := self.fresh(name), self.scalar(value)))
        return ix.signed_variable(name) if bound is None else ix.variable(name, bound)

    def variable(self, name: str, initial: Index | Node) -> Index:
        """A new variable that `assign` changes."""
        self.emit(ir.Let(name := self.fresh(name), self.scalar(initial), is_mutable=True))
        return ix.signed_variable(name)

    def assign(self, variable: Index, value: Index | Node) -> None:
        name = ix.lone_symbol(variable)
        assert name, variable
        self.emit(ir.Assign(name, self.scalar(value)))

    def variables(self, prefix: str, initial: NamedTuple) -> list[Index]:
        """A variable for each field of a record. A field that is the same for the whole call needs none."""
        fields = initial._asdict().items()
        return [self.variable(f"{prefix}_{name}", value) if ix.varies(value) else value for name, value in fields]

    def assign_all(self, variables: Sequence[Index], values: Sequence[Index]) -> None:
        for variable, value in zip(variables, values, strict=True):
            if ix.varies(variable):
                self.assign(variable, value)

    def apply(self, intrinsic: Intrinsic, *operands: Index | Node, dtype: DType | None = None) -> Node:
        """The result has the first operand's dtype, unless one is given."""
        args = tuple(map(self.scalar, operands))
        return Apply(args, (), dtype or args[0].dtype, intrinsic)

    def minimum(self, a: Index | Node, b: Index | Node) -> Node:
        return self.apply(intrinsics.MINIMUM, a, b)

    def maximum(self, a: Index | Node, b: Index | Node) -> Node:
        return self.apply(intrinsics.MAXIMUM, a, b)

    def divide(self, a: Index, b: Index) -> Node:
        """The quotient of two non-negative integers, where the divisor is known only inside the kernel."""
        return self.apply(intrinsics.DIVIDE, a, b)

    def elect(self) -> Node:
        return self.apply(intrinsics.ELECT, dtype=dt.bool_)

    def select(self, test: Node, a: Index | Node, b: Index | Node) -> Node:
        return logic.where(test, self.scalar(a), self.scalar(b))

    # Data

    def evaluate(self, name: str, values: Sequence[Node]) -> list[Node]:
        """Computes the values here, together, and gives scalars that read them."""
        wanted = dict.fromkeys(value for value in values if not isinstance(value, Constant | Variable))
        names = {value: self.fresh(name) for value in wanted}
        if names:
            self.emit(ir.Evaluate(tuple(names.values()), tuple(names)))
        return [Variable((), (), value.dtype, names[value]) if value in names else value for value in values]

    def value(self, name: str, value: Node) -> Node:
        return self.evaluate(name, [value])[0]

    def registers(self, name: str, dtype: DType, *shape: int, kind: type[Buffer] = Buffer) -> Buffer:
        """A private array. On a GPU it is in registers, so its indices must be constant once loops are unrolled."""
        buffer = kind(self.fresh(name), dtype, shape, dense_strides(shape), space="local")
        self.emit(ir.Declare(buffer))
        return buffer

    def fragment(self, name: str, dtype: DType, *shape: int) -> Buffer:
        return self.registers(name, dtype, *shape, kind=Fragment)

    @staticmethod
    def words(registers: Buffer) -> Buffer:
        """A fragment as the 32-bit words that it is packed into. Other registers stay as they are."""
        if not isinstance(registers, Fragment):
            return registers
        return replace(registers, dtype=dt.uint32, shape=(registers.static_bytes // 4,), strides=(1,))

    def shared(self, name: str, dtype: DType, *shape: int, swizzle: Swizzle = ()) -> SharedTile:
        """The next part of the block's shared memory. Swizzled tiles come first, so that none leaves a gap."""
        tile = SharedTile(self.fresh(name), dtype, shape, dense_strides(shape), space="shared", swizzle=swizzle)
        start = self.shared_bytes + -self.shared_bytes % max(tile.period, VECTOR_BYTES)
        self.shared_bytes = start + tile.static_bytes
        return replace(tile, start=start)

    def scratch(self, dtype: DType, length: Index, spare: Index = 0) -> Buffer:
        """Global memory that the host zeroes before each launch, for counters and flags. A kernel has at most one.

        The `spare` elements that follow are not zeroed.
        """
        assert self._scratch is None and dtype.itemsize >= 4
        self._scratch = Buffer("scratch", dtype, (length,), (1,), spare=spare)
        return self._scratch

    def shared_matrix(self, name: str, dtype: DType, stages: int, lines: int, contiguous: int) -> SharedMatrix:
        width = LINE_BYTES // dtype.itemsize
        return SharedMatrix(
            self.shared(name, dtype, stages, -(-contiguous // width), lines, width, swizzle=SWIZZLE_128)
        )

    def store(self, dest: Element, value: Node | float, predicate: Node = logic.TRUE) -> None:
        value = value if isinstance(value, Node) else constant(value, dest.dtype)
        if predicate is not logic.FALSE:
            self.emit(ir.Store(dest, value, None if predicate is logic.TRUE else predicate))

    def update(self, dest: Element, primitive: str, operand: Node) -> None:
        """Combines an element with an operand in place: "add" is `dest += operand`."""
        self.store(dest, mapped(primitive, dest, operand))

    def copy(self, dest: Buffer, source: Buffer) -> None:
        for i in self.unroll("i", ix.content(dest.size)):
            self.store(dest[i], source[i])

    def fill(self, buffer: Buffer, value: Node | float) -> None:
        for i in self.unroll("i", ix.content(buffer.size)):
            self.store(buffer[i], value)

    def call(self, intrinsic: Intrinsic, *operands: Index | Node | Buffer) -> None:
        args = (x[0] if isinstance(x, Buffer) else self.scalar(x) for x in operands)
        self.emit(Call(intrinsic, tuple(args)))

    def barrier(self) -> None:
        """Waits for the block's threads, and makes their stores visible to each other."""
        self.emit(ir.Barrier())

    def wait_for_earlier_kernels(self) -> None:
        """With PDL, the loads before this point may run while earlier kernels do. No global store may precede it.

        Every thread must come here, so it stands at the top level, or once in each side of a block-uniform branch. A
        kernel that does not call it waits first. So does a launch whose early loads are not proved safe.
        """
        if self.target.has_pdl:
            self.emit(ir.WaitForEarlier())

    def launch_dependents(self) -> None:
        """With PDL, lets the next kernel start once every block has come here. It may precede the wait."""
        if self.target.has_pdl:
            self.emit(ir.LaunchDependents())

    # Control flow

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[Statement]]:
        body: list[Statement] = []
        self._blocks.append(body)
        yield body
        self._blocks.pop()

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with self._recording() as body:
            yield
        self.emit(*_scoped(tuple(body)))

    @contextlib.contextmanager
    def mma_group(self, is_async: bool) -> Iterator[None]:
        """The async MMAs that are issued inside are one group, which MMA_WAIT can wait for."""
        if is_async:
            self.call(intrinsics.MMA_BEGIN)
        yield
        if is_async:
            self.call(intrinsics.MMA_COMMIT)

    @contextlib.contextmanager
    def outlined(self) -> Iterator[None]:
        with self._recording() as body:
            yield
        self.emit(ir.Outlined(tuple(body)))

    @contextlib.contextmanager
    def when(self, test: Node) -> Iterator[None]:
        with self._recording() as body:
            yield
        if test is logic.TRUE:
            self.emit(*_scoped(tuple(body)))
        elif body and test is not logic.FALSE:
            self.emit(ir.Branch(test, tuple(body)))

    @contextlib.contextmanager
    def elected(self, applies: bool) -> Iterator[None]:
        """With `applies`, only one elected thread of warp 0 runs the body. Otherwise every thread does."""
        is_first, is_chosen = (logic.any_of(not applies, x) for x in (logic.equal(self.warp, 0), self.elect()))
        with self.when(is_first), self.when(is_chosen):
            yield

    def either(self, test: Node) -> Iterator[bool]:
        """Gives True to build the first side of a branch, and then False for the other. A dead side is left out."""
        sides: dict[bool, Block] = {True: (), False: ()}
        for side in [test is logic.TRUE] if isinstance(test, Constant) else sides:
            with self._recording() as body:
                yield side
            sides[side] = tuple(body)
        if isinstance(test, Constant):
            self.emit(*_scoped(sides[test is logic.TRUE]))
        else:
            self.emit(ir.Branch(test, sides[True], sides[False]))

    @contextlib.contextmanager
    def loop(self, test: Node = logic.TRUE) -> Iterator[None]:
        """A while loop."""
        with self._recording() as body:
            yield
        if test is not logic.FALSE:
            self.emit(ir.While(test, tuple(body)))

    def stepping(self, name: str, begin: Index, end: Index, step: Index) -> Iterator[Index]:
        """A while loop over `range(begin, end, step)`."""
        position = self.variable(name, begin)
        with self.loop(logic.less(position, end)):
            yield position
            self.assign(position, position + step)

    def last_where(self, name: str, count: Index, holds: Callable[[Index], Node]) -> Index:
        """A binary search for the last number below `count` for which a test holds. The test must hold for 0."""
        found, beyond = self.variable(name, 0), self.variable("beyond", count)
        with self.loop(logic.less(found + 1, beyond)):
            middle = self.let("middle", (found + beyond) // 2)
            for is_before in self.either(holds(middle)):
                self.assign(found if is_before else beyond, middle)
        return found

    def break_if(self, test: Node) -> None:
        with self.when(test):
            self.emit(ir.Break())

    def _counted(self, name: str, extent: Index, binding: str, factor: int = 1) -> Iterator[Index]:
        if extent == 0:
            return
        with self._recording() as body:
            yield ix.variable(name, extent)
        if extent == 1:
            self.emit(*_scoped(tuple(body)))
        elif body:
            self.emit(ir.For(name, extent, binding, tuple(body), factor=factor))

    def serial(self, name: str, extent: Index, unrolled_by: int = 1) -> Iterator[Index]:
        is_whole = isinstance(extent, int) and extent <= unrolled_by
        return self._counted(self.fresh(name), extent, "unroll" if is_whole else "serial", unrolled_by)

    def unroll(self, name: str, extent: int) -> Iterator[Index]:
        return self._counted(self.fresh(name), extent, "unroll")

    def unroll_nest(self, **extents: int) -> Iterator[tuple[Index, ...]]:
        """Nested unrolled loops, the outermost first."""
        (name, extent), *inner = extents.items()
        for index in self.unroll(name, extent):
            for others in self.unroll_nest(**dict(inner)) if inner else [()]:
                yield index, *others

    def vector(self, width: Index) -> Iterator[Index]:
        """A loop over the variable `lane`. If its body is one store, the vectoriser widens that store's accesses."""
        return self._counted("lane", width, "vector")

    def simd(self, lanes: int) -> Iterator[Index]:
        """On the CPU, a loop over `lane` whose steps run in lockstep, in SIMD registers. `lanes` is a power of two.

        The body may have loops, and each lane has its own copy of the registers that it declares. All lanes take the
        same branches and have the same integer variables. Stores to other memory are of adjacent float32 elements.
        """
        with self._recording() as body:
            yield ix.variable("lane", lanes)
        self.emit(ir.For("lane", lanes, "simd", tuple(body)))


def _scoped(block: Block) -> Block:
    declares = any(isinstance(statement, ir.Let | ir.Evaluate | ir.Declare) for statement in block)
    return (ir.If((), block),) if declares else block
