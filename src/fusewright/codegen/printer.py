"""The part of printing that all dialects share: indices, scalars and statements."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Argument, KernelCode
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant_value, is_map, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Cast, Check, Constant, Failure, Field, Map, Node, Pack, Scalar
from fusewright.ir.scalars import Bind, Holds, IndexValue, NarrowHolds, NarrowIndex, Read, Round, Shuffle, Variable
from fusewright.kernel import ir
from fusewright.kernel.intrinsics import Apply, Call
from fusewright.kernel.ir import Element, Program, Statement
from fusewright.schedule.nest import PARALLEL, THREADS

#: A quotient or remainder of more characters gets a name. Nested ones repeat each other, so their text would multiply.
_LONGEST_ATOM = 320


def c_type(dtype: DType) -> str:
    """Bools, codes and narrow floats are held as their bits."""
    if field := dt.field_of(dtype):
        return f"fw_triple<{c_type(field)}>"
    return {dt.float32: "float", dt.float64: "double"}.get(dtype) or f"{'i' if dtype.kind == 'i' else 'u'}{dtype.bits}"


def literal(value: Any, dtype: DType) -> str:
    if field := dt.field_of(dtype):
        return _tuple([literal(number, field) for number in value], dtype)
    raw = dtype.numpy.type(value)
    bits = f"{int(raw.view(dt.unsigned(dtype.bits).numpy)):#x}{'ull' if dtype.bits == 64 else 'u'}"
    if dtype.kind != "f" or dt.is_narrow(dtype):
        return f"({c_type(dtype)}){int(raw) if dtype.kind in 'biu' and abs(int(raw)) < 2**31 else bits}"
    if not math.isfinite(raw):
        return f"fw_bitcast<{c_type(dtype)}>({bits})"
    return f"({float(raw)!r}{'f' if dtype is dt.float32 else ''})"


def _tuple(fields: Sequence[str], dtype: DType) -> str:
    return f"{c_type(dtype)}{{{{{', '.join(fields)}}}}}"


def _cast(x: str, source: DType, dtype: DType) -> str:
    if dt.is_narrow(source):
        return f"fw_from_{source}({x})"
    if dt.is_narrow(dtype):
        return f"fw_to_{dtype}({x})"
    if dtype.kind == "b":
        return f"{x} != 0"
    if source.kind == "f" and dtype.kind != "f":
        return f"fw_saturate({x}, {', '.join(literal(limit, dtype) for limit in dt.limits(dtype))})"
    return f"({c_type(dtype)}){x}"


def _label(node: Node) -> str:
    """What a scalar's variable is named after."""
    if isinstance(node, Map):
        return node.primitive.name
    return node.intrinsic.name if isinstance(node, Apply) else "load" if isinstance(node, Read) else node.op


def _operands(node: Node) -> Sequence[Node]:
    """The scalars that must be computed before this one. An address is not loaded."""
    return _loaded(node) if isinstance(node, Apply) else node.args


def _loaded(call: Call | Apply) -> list[Node]:
    operands = zip(call.intrinsic.operands, call.args, strict=True)
    return [node for kind, arg in operands for node in (arg.args if kind in ("address", "array") else [arg])]


def _is_inline(test: Node) -> bool:
    """Whether a test prints as one expression."""
    joins = is_map(test, "bitwise_and") or is_map(test, "bitwise_or")
    return all(map(_is_inline, test.args)) if joins else isinstance(test, NarrowHolds | Constant | Variable)


class Printer(abc.ABC):
    """Nothing that a user named reaches the source. Names come from the primitives, the stages and the templates."""

    dialect: str
    maths_prefix: str

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lines: list[str] = []
        self.depth = 0
        self.pointers: dict[Buffer, str] = {}
        self.shared_bytes = 0
        self.arguments: dict[tuple[Argument, Index], str] = {}
        self.failures: list[Failure] = []
        self.numbers = itertools.count()
        self.atom_names: dict[ix.Atom, str] | None = None  # None where no line may be emitted to name one
        self.is_narrow = False  # whether the index that is being printed has 32 bits even in a wide kernel
        self.unrolled: list[str] = []  # the variables of the unrolled loops around this line
        self.statements = list(ir.statements(program.body))
        nodes = ir.scalars_in(program.body)
        dests = [s.dest for s in self.statements if isinstance(s, ir.Store | ir.Move)]
        calls = (x for x in (*self.statements, *nodes) if isinstance(x, Call | Apply) and x.intrinsic.writes_first)
        dests += (x for x in (*(call.args[0] for call in calls), program.failure_flag) if isinstance(x, Read))
        self.has_binds = any(isinstance(node, Bind) for node in nodes)
        self.written = {dest.source for dest in dests}
        declared = {s.buffer.name for s in self.statements if isinstance(s, ir.Declare)}
        buffers: dict[str, Buffer] = {node.source.name: node.source for node in nodes if isinstance(node, Read)}
        self.on_chip = [x for name, x in buffers.items() if x.space != "global" and name not in declared]

    @abc.abstractmethod
    def source(self, name: str) -> str:
        """The whole kernel around its printed lines."""

    @abc.abstractmethod
    def pointer(self, qualifier: str, buffer: Buffer) -> str:
        """The type of an array's parameter."""

    @abc.abstractmethod
    def pragma(self, loop: ir.For) -> str | None: ...

    def kernel(self, name: str) -> KernelCode:
        for buffer in self.on_chip:
            self.emit(self.declaration(buffer))
        self.block(self.program.body)
        return KernelCode(
            name,
            self.source(name),
            self.program.target,
            tuple(self.pointers),
            tuple(buffer for buffer in self.pointers if buffer in self.written),
            tuple(argument for argument, _ in self.arguments),
            self.blocks,
            self.extent("cluster"),
            self.threads,
            self.shared_bytes,
            tuple(self.failures),
            scratch=self.program.scratch if self.program.scratch in self.pointers else None,
        )

    def extent(self, binding: str) -> int:
        return ix.evaluate(self.program.parallel.get(binding, 1), {})

    @property
    def threads(self) -> tuple[int, int]:
        return self.extent("thread.x"), self.extent("thread.y") * self.extent("thread.z")

    @property
    def blocks(self) -> Index:
        return ix.product(extent for binding, extent in self.program.parallel.items() if binding not in THREADS)

    def unflattened(self, flat: str, bindings: Sequence[str]) -> list[str]:
        """Declares the variables of these bindings, the fastest first, from one number."""
        used, lines = [binding for binding in bindings if binding in self.program.parallel], []
        with self.narrow(self.program.is_template):
            for binding in used[:-1]:
                extent = self.program.parallel[binding]
                lines.append(f"const {self.signed} {PARALLEL[binding]} = {self.divided(flat, '%', extent)};")
                flat = self.divided(flat, "/", extent)
            return lines + [f"const {self.signed} {PARALLEL[binding]} = {flat};" for binding in used[-1:]]

    def parameters(self) -> list[tuple[str, str]]:
        """The type and name of each of the kernel's parameters."""
        pointers = [
            (self.pointer("" if buffer in self.written else "const ", buffer), name)
            for buffer, name in self.pointers.items()
        ]
        return pointers + [(c_type(argument.dtype), name) for (argument, _), name in self.arguments.items()]

    def emit(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextlib.contextmanager
    def braces(self, head: str, tail: str = "") -> Iterator[None]:
        self.emit(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.emit("}" + tail)

    # Indices

    @contextlib.contextmanager
    def narrow(self, is_narrow: bool) -> Iterator[None]:
        outer, self.is_narrow = self.is_narrow, is_narrow
        yield
        self.is_narrow = outer

    @property
    def is_wide(self) -> bool:
        return self.program.wide_index and not self.is_narrow

    @property
    def signed(self) -> str:
        return "i32" if self.is_narrow else "idx"

    def argument(self, value: host.Value, dtype: DType, label: str, origin: Index = 0) -> str:
        """A kernel argument. Equal values of different `origin` stay apart, so sizes do not change the source."""
        return self.arguments.setdefault((Argument(value, dtype), origin), f"{label}_{len(self.arguments)}")

    def on_host(self, x: Index) -> Index:
        return ix.substitute(x, self.program.parameters)

    def offset(self, x: Index) -> str:
        """An index that the host computes, even if it is constant."""
        label = name if (name := ix.lone_symbol(x)) and name in self.program.parameters else "size"
        return self.argument(self.on_host(x), dt.int64 if self.is_wide else dt.int32, label, x)

    def limit(self, bound: Index) -> str:
        """The right side of a mask."""
        return self.index(bound)

    def atom(self, atom: ix.Atom) -> str:
        if not atom.varies:  # the host computes what is the same for the whole call
            return self.offset(ix.of_atom(atom))
        if not atom.args:
            return f"(idx){atom.name}" if self.is_wide and self.program.is_template else atom.name
        if self.atom_names and atom in self.atom_names and not self.is_narrow:
            return self.atom_names[atom]
        text = self.divided(self.index(atom.args[0]), atom.op[0], atom.args[1])
        if self.atom_names is None or len(text) <= _LONGEST_ATOM or self.is_narrow:
            return text
        name = self.atom_names[atom] = f"index_{next(self.numbers)}"
        self.emit(f"const idx {name} = {text};")
        return name

    @contextlib.contextmanager
    def naming_atoms(self) -> Iterator[None]:
        """Long quotients and remainders are declared once. The lines that are emitted inside must share a scope."""
        outer = self.atom_names
        self.atom_names = {} if outer is None else outer
        yield
        self.atom_names = outer

    def divided(self, dividend: str, op: str, divisor: Index) -> str:
        """A 32-bit division by a run-time length multiplies by an inverse that the host works out."""
        signed, unsigned = self.signed, "u32" if self.is_narrow else "uidx"
        dividend = dividend if dividend.isidentifier() else f"({dividend})"
        if isinstance(divisor, int):
            return f"({signed})(({unsigned}){dividend} {op} {divisor}u)"
        if self.is_wide:
            return f"(idx)((uidx){dividend} {op} (uidx)({self.index(divisor)}))"
        multiplier, shift = host.magic_division(self.on_host(divisor))
        inverse = self.argument(multiplier, dt.uint32, "inverse", divisor)
        bits = self.argument(shift, dt.uint32, "shift", divisor)
        quotient = f"({signed})((u64)(u32){dividend} * {inverse} >> {bits})"
        if op == "/":
            return quotient
        return f"({signed})(({unsigned}){dividend} - ({unsigned}){quotient} * ({self.index(divisor)}))"

    def index(self, x: Index) -> str:
        return ix.render(x, self.atom)

    def condition(self, conditions: Sequence[Index]) -> str:
        def compared(x: Index, sign: str) -> str:
            bound = ix.polynomial((monomial, -scale) for monomial, scale in ix.terms(x) if scale < 0)
            return f"{self.index(x + bound)} {sign} {self.limit(bound)}"

        if self.is_narrow and len(conditions) == 2 and sum(conditions) == -2:
            return compared(conditions[0] + 1, "==")
        return " && ".join(compared(x, "<") for x in conditions) or "true"

    # Memory

    def declaration(self, buffer: Buffer) -> str:
        return f"alignas(64) {c_type(buffer.dtype)} {buffer.name}[{buffer.size}];"

    def array(self, buffer: Buffer) -> str:
        if buffer.space != "global":
            return buffer.name
        return self.pointers.setdefault(buffer, f"{'out' if buffer in self.written else 'in'}put{len(self.pointers)}")

    def position(self, read: Element, index: Index | None = None) -> str:
        """The read's address in elements, or another index into its buffer."""
        with self.narrow(self.program.is_template and read.source.space != "global"):
            return self.index(read.at[0] if index is None else index)

    def place(self, read: Element) -> str:
        return f"{self.array(read.source)}[{self.position(read)}]"

    def address(self, read: Element) -> str:
        return f"{self.array(read.source)} + ({self.position(read)})"

    def assignment(self, dest: Element, value: str) -> str:
        return f"{self.place(dest)} = {value};"

    def assignment_if(self, test: str, dest: Element, value: str) -> str:
        return f"if ({test}) {self.assignment(dest, value)}"

    # Scalars

    def type_of(self, node: Node) -> str:
        return c_type(node.dtype)

    def bind(self, node: Bind, value: str) -> None:
        self.emit(f"const idx {node.name} = {value};")

    def intrinsic(self, call: Call | Apply, names: dict[Node, str]) -> str:
        constants, operands = [], []
        for kind, arg in zip(call.intrinsic.operands, call.args, strict=True):
            if kind == "constant":
                constants.append(names[arg])
            elif kind != "value" and isinstance(arg, Read):
                operands.append(self.address(arg) if kind == "address" else self.array(arg.source))
            else:
                operands.append(names[arg])
        template = f"<{', '.join(constants)}>" if constants else ""
        return f"fw_{call.intrinsic.name}{template}({', '.join(operands)})"

    def expression(self, node: Node, names: dict[Node, str]) -> str:
        """A scalar in terms of the names of its arguments."""
        args = [names[arg] for arg in _operands(node)]
        match node:
            case Read():
                value = self.place(node) + (" != 0" if node.dtype is dt.bool_ else "")  # any byte may be true
                return f"{self.condition(node.when)} ? {value} : {c_type(node.dtype)}()" if node.when else value
            case IndexValue():
                return self.index(node.index)
            case Holds():
                with self.narrow(isinstance(node, NarrowHolds)):
                    return self.condition(node.conditions)
            case Map():
                dtype = node.args[-1].dtype
                spelling = node.primitive.spellings[self.dialect, dtype.name].format(*args)
                spelling = spelling.replace("$T", c_type(dtype)).replace("$U", f"u{max(dtype.bits, 32)}")
                return re.sub(r"@(\w+)", rf"{self.maths_prefix}\g<1>{'f' if dtype is dt.float32 else ''}", spelling)
            case Cast():
                return _cast(args[0], node.args[0].dtype, node.dtype)
            case Pack():
                return _tuple(args, node.dtype)
            case Field():
                return f"{args[0]}.fields[{node.position}]"
            case Round():
                return f"fw_round_{node.narrow}({args[0]})"
            case Bitcast():
                return f"fw_bitcast<{c_type(node.dtype)}>({args[0]})"
            case Shuffle():
                return f"fw_shuffle({args[0]}, {self.index(node.bit)})"
            case Apply():
                return self.intrinsic(node, names)
            case Check():
                if node.failure not in self.failures:
                    self.failures.append(node.failure)
                return f"fw_check({args[0]}, failure, {self.failures.index(node.failure) + 1})"
        raise AssertionError(f"a {node.op} cannot be printed")

    def compute(self, roots: Sequence[Node], inline: Node | None = None) -> dict[Node, str]:
        """Emits each scalar on the way to the roots, and gives its name. The `inline` one is given as an expression."""
        names: dict[Node, str] = {}
        nodes = toposort(roots)
        wanted = {*roots, *(operand for node in nodes for operand in _operands(node))}
        with self.naming_atoms():
            for node in (node for node in nodes if node in wanted):
                match node:
                    case Constant():
                        names[node] = literal(constant_value(node), node.dtype)
                    case Scalar():
                        names[node] = self.argument(
                            host.symbol(node.symbol, node.dtype is dt.float64), node.dtype, "scalar"
                        )
                    case Variable():
                        names[node] = node.name
                    case NarrowIndex():
                        with self.narrow(True):
                            text = self.index(node.index)
                        names[node] = text if node is inline or re.fullmatch(r"\w+", text) else f"({text})"
                    case Bind():
                        names[node] = node.name
                        self.bind(node, names[node.args[0]])
                    case _ if node is inline:
                        names[node] = self.expression(node, names)
                    case _:
                        text = self.expression(node, names)
                        names[node] = f"{_label(node)}_{next(self.numbers)}"
                        self.emit(f"const {self.type_of(node)} {names[node]} = {text};")
        return names

    def value(self, node: Node) -> str:
        return self.compute([node], inline=node)[node]

    def test(self, node: Node) -> str:
        if not isinstance(node, Map) or not _is_inline(node):
            return self.value(node)
        a, b = map(self.test, node.args)
        return f"{a} && {b}" if is_map(node, "bitwise_and") else f"({a} || {b})"

    # Statements

    def block(self, block: ir.Block) -> None:
        for statement, following in zip(block, (*block[1:], None), strict=False):
            if isinstance(statement, ir.For):
                self.loop(statement, resumed=isinstance(following, ir.For) and following.resumes)
            elif ir.blocks(statement):
                self.statement(statement)
            else:
                with self.naming_atoms():
                    self._with_binds(statement)

    def _with_binds(self, statement: Statement) -> None:
        """The names of `Bind` nodes are fixed, so they get a scope of their own."""
        scalars = ir.scalars(statement)
        if not (self.has_binds and any(isinstance(node, Bind) for node in toposort(scalars))):
            self.statement(statement)
        elif isinstance(statement, ir.Let | ir.Evaluate):
            declared = statement.names if isinstance(statement, ir.Evaluate) else (statement.name,)
            self.emit(" ".join(f"{self.type_of(x)} {name};" for name, x in zip(declared, scalars, strict=True)))
            with self.braces(""):
                names = self.compute(scalars)
                self.emit(" ".join(f"{name} = {names[x]};" for name, x in zip(declared, scalars, strict=True)))
        else:
            with self.braces(""):
                self.statement(statement)

    def loop(self, loop: ir.For, resumed: bool) -> None:
        with self.narrow(self.program.is_template):
            start = "" if loop.resumes or resumed else f"{self.signed} {loop.name} = 0"
            tests = [f"{loop.name} < {self.index(loop.extent)}", *(self.condition([c]) for c in loop.until)]
        if resumed:  # the two loops share their variable, in a scope that the second one closes
            self.emit(f"{{ idx {loop.name} = 0;")
        if pragma := self.pragma(loop):
            self.emit(pragma)
        outer = self.unrolled
        self.unrolled = outer if loop.binding == "serial" else [*outer, loop.name]
        with self.braces(f"for ({start}; {' && '.join(tests)}; ++{loop.name})"):
            self.block(loop.body)
        self.unrolled = outer
        if loop.resumes:
            self.emit("}")

    def _branch(self, head: str, body: ir.Block, orelse: ir.Block) -> None:
        with self.braces(head):
            self.block(body)
        if orelse:
            with self.braces("else"):
                self.block(orelse)

    def statement(self, statement: Statement) -> None:
        match statement:
            case ir.If(conditions, body, orelse):
                self._branch(f"if ({self.condition(conditions)})" if conditions else "", body, orelse)
            case ir.Branch(test, body, orelse):
                self._branch(f"if ({self.test(test)})", body, orelse)
            case ir.While(test, body):
                assert _is_inline(test), test
                self._branch(f"while ({self.test(test)})", body, ())
            case ir.Break():
                self.emit("break;")
            case ir.Outlined(body):
                with self.braces("[&]() __attribute__((noinline))", "();"):
                    self.block(body)
            case ir.Let(name, value, is_mutable):
                self.emit(f"{'' if is_mutable else 'const '}{c_type(value.dtype)} {name} = {self.value(value)};")
            case ir.Assign(name, value):
                self.emit(f"{name} = {self.value(value)};")
            case ir.Evaluate(declared, values):
                names = self.compute(values, inline=values[0] if len(values) == 1 else None)
                for name, value in zip(declared, values, strict=True):
                    self.emit(f"const {self.type_of(value)} {name} = {names[value]};")
            case ir.Declare(buffer):
                self.emit(self.declaration(buffer))
            case Call():
                self.emit(f"{self.intrinsic(statement, self.compute(_loaded(statement)))};")
            case ir.Prefetch(source):
                line = f"fw_prefetch(&{self.place(source)});"
                self.emit(f"if ({self.condition(source.when)}) {line}" if source.when else line)
            case ir.Store(dest, value, predicate, atomic):
                names = self.compute([*dest.args, value, *([predicate] if predicate else [])])
                if atomic:
                    line = f"fw_atomic_{atomic}(&{self.place(dest)}, {names[value]});"
                    self.emit(f"if ({names[predicate]}) {line}" if predicate else line)
                elif predicate:
                    self.emit(self.assignment_if(names[predicate], dest, names[value]))
                else:
                    self.emit(self.assignment(dest, names[value]))
            case _:
                raise AssertionError(f"{self.dialect} has no {type(statement).__name__}")
