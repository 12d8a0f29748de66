"""The part of printing that all dialects share: indices, scalars and statements."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Argument, KernelCode
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant_value, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Constant, Failure, Node, Scalar
from fusewright.ir.scalars import Bind, Read
from fusewright.kernel.ir import Block, For, If, Move, Prefetch, Program, Statement, Store, scalars, statements
from fusewright.schedule.nest import PARALLEL, THREADS

_PACK_CODES = {dt.float64: "d", dt.int64: "q", dt.uint64: "Q"}
#: A quotient or remainder of more characters gets a name. Nested ones repeat each other, so their text would multiply.
_LONGEST_ATOM = 320


def c_type(dtype: DType) -> str:
    """Bools and narrow floats are held as their bits."""
    if field := dt.field_of(dtype):
        return f"fw_triple<{c_type(field)}>"
    return {dt.float32: "float", dt.float64: "double"}.get(dtype) or f"{'i' if dtype.kind == 'i' else 'u'}{dtype.bits}"


def literal(value: Any, dtype: DType) -> str:
    if field := dt.field_of(dtype):
        return _tuple([literal(number, field) for number in value], dtype)
    raw = dtype.numpy.type(value)
    bits = f"{int(raw.view(dt.unsigned(dtype.bits).numpy)):#x}{'ull' if dtype.bits == 64 else 'u'}"
    if dtype.kind != "f" or dt.is_narrow(dtype):
        return f"({c_type(dtype)}){int(raw) if dtype.kind != 'f' and abs(int(raw)) < 2**31 else bits}"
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


class Printer(abc.ABC):
    """Nothing that a user named reaches the source: buffers and symbols are numbered as they appear."""

    dialect: str
    maths_prefix: str
    headers: tuple[Path, ...] = ()  # with more helpers

    def __init__(self, program: Program) -> None:
        self.program = program
        self.lines: list[str] = []
        self.depth = 0
        self.pointers: dict[Buffer, str] = {}
        self.shared_bytes = 0
        self.arguments: dict[Argument, tuple[str, str]] = {}
        self.failures: list[Failure] = []
        self.temporaries = itertools.count()
        self.atom_names: dict[ix.Atom, str] | None = None  # None where no line may be emitted to name one
        every = list(statements(program.body))
        self.written = {s.dest.attr.source for s in every if isinstance(s, Store | Move)}
        reads = (node for node in toposort(n for s in every for n in scalars(s)) if isinstance(node, Read))
        self.on_chip: list[Buffer] = list(
            dict.fromkeys(n.attr.source for n in reads if n.attr.source.space != "global")
        )

    @abc.abstractmethod
    def source(self, name: str) -> str:
        """The whole kernel around its printed lines."""

    @abc.abstractmethod
    def pointer(self, qualifier: str, buffer: Buffer) -> str:
        """The type of an array's parameter."""

    @abc.abstractmethod
    def pragma(self, loop: For) -> str | None: ...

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
            tuple(self.arguments),
            self.blocks,
            self.extent("cluster"),
            self.threads,
            self.shared_bytes,
            tuple(self.failures),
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
        for binding in used[:-1]:
            lines.append(f"const idx {PARALLEL[binding]} = {self.divided(flat, '%', self.program.parallel[binding])};")
            flat = self.divided(flat, "/", self.program.parallel[binding])
        return lines + [f"const idx {PARALLEL[binding]} = {flat};" for binding in used[-1:]]

    def parameters(self) -> list[tuple[str, str]]:
        """The type and name of each."""
        pointers = [
            (self.pointer("" if buffer in self.written else "const ", buffer), name)
            for buffer, name in self.pointers.items()
        ]
        return pointers + [(kind, name) for name, kind in self.arguments.values()]

    def emit(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    @contextlib.contextmanager
    def braces(self, head: str, tail: str = "") -> Iterator[None]:
        self.emit(f"{head} {{".lstrip())
        self.depth += 1
        yield
        self.depth -= 1
        self.emit("}" + tail)

    def argument(self, source: str, code: str, kind: str) -> str:
        return self.arguments.setdefault(Argument(source, code), (f"s{len(self.arguments)}", kind))[0]

    @property
    def index_code(self) -> str:
        return "q" if self.program.wide_index else "i4x"

    def offset(self, x: Index) -> str:
        """An index that the host computes, even if it is constant."""
        return self.argument(f"+({x})", self.index_code, "idx")

    def limit(self, bound: Index) -> str:
        """The right side of a mask."""
        return self.index(bound)

    def atom(self, atom: ix.Atom) -> str:
        if not atom.varies:  # the host computes what is the same for the whole call
            return self.argument(repr(atom), self.index_code, "idx")
        if not atom.args:
            return atom.name
        if self.atom_names and atom in self.atom_names:
            return self.atom_names[atom]
        text = self.divided(self.index(atom.args[0]), atom.op[0], atom.args[1])
        if self.atom_names is None or len(text) <= _LONGEST_ATOM:
            return text
        name = self.atom_names[atom] = f"t{next(self.temporaries)}"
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
        if isinstance(divisor, int) or self.program.wide_index:
            return f"(idx)((uidx)({dividend}) {op} (uidx)({self.index(divisor)}))"
        shift = f"31 + ({divisor} - 1).bit_length()"
        inverse = self.argument(f"-(-(1 << {shift}) // ({divisor}))", "I4x", "u32")
        quotient = f"(idx)((u64)(u32)({dividend}) * {inverse} >> {self.argument(shift, 'I4x', 'u32')})"
        return quotient if op == "/" else f"(idx)((uidx)({dividend}) - (uidx){quotient} * ({self.index(divisor)}))"

    def index(self, x: Index) -> str:
        return ix.render(x, self.atom)

    def condition(self, conditions: Sequence[Index]) -> str:
        def less(x: Index) -> str:
            bound = ix.polynomial((monomial, -scale) for monomial, scale in ix.terms(x) if scale < 0)
            return f"{self.index(x + bound)} < {self.limit(bound)}"

        return " && ".join(map(less, conditions)) or "true"

    def declaration(self, buffer: Buffer) -> str:
        return f"alignas(64) {c_type(buffer.dtype)} {buffer.name}[{buffer.size}];"

    def array(self, buffer: Buffer) -> str:
        return self.pointers.setdefault(buffer, f"p{len(self.pointers)}") if buffer.space == "global" else buffer.name

    def place(self, read: Node) -> str:
        buffer, (address,), _ = read.attr
        return f"{self.array(buffer)}[{self.index(address)}]"

    def assignment(self, dest: Node, value: str) -> str:
        return f"{self.place(dest)} = {value};"

    def assignment_if(self, test: str, dest: Node, value: str) -> str:
        return f"if ({test}) {self.assignment(dest, value)}"

    def expression(self, node: Node, args: Sequence[str]) -> str:
        match node.op:
            case "read":
                value = self.place(node) + (" != 0" if node.dtype is dt.bool_ else "")  # any byte may be true
                return (
                    f"{self.condition(node.attr.when)} ? {value} : {c_type(node.dtype)}()" if node.attr.when else value
                )
            case "index":
                return self.index(node.attr)
            case "holds":
                return self.condition(node.attr)
            case "map":
                dtype = node.args[-1].dtype
                spelling = node.attr.spellings[self.dialect, dtype.name].format(*args)
                spelling = spelling.replace("$T", c_type(dtype)).replace("$U", f"u{max(dtype.bits, 32)}")
                return re.sub(r"@(\w+)", rf"{self.maths_prefix}\g<1>{'f' if dtype is dt.float32 else ''}", spelling)
            case "cast":
                return _cast(args[0], node.args[0].dtype, node.dtype)
            case "tuple":
                return _tuple(args, node.dtype)
            case "field":
                return f"{args[0]}.fields[{node.attr}]"
            case "round":
                return f"fw_round_{node.attr}({args[0]})"
            case "bitcast":
                return f"fw_bitcast<{c_type(node.dtype)}>({args[0]})"
            case "shuffle":
                return f"fw_shuffle({args[0]}, {self.index(node.attr)})"
            case "check":
                if node.attr not in self.failures:
                    self.failures.append(node.attr)
                return f"fw_check({args[0]}, failure, {self.failures.index(node.attr) + 1})"
        raise AssertionError(f"no spelling for {node.op}")

    def compute(self, roots: Sequence[Node]) -> dict[Node, str]:
        """Emits each scalar on the way to the roots, and gives its name."""
        names: dict[Node, str] = {}
        with self.naming_atoms():
            for node in toposort(roots):
                if isinstance(node, Constant):
                    names[node] = literal(constant_value(node), node.dtype)
                elif isinstance(node, Scalar):
                    names[node] = self.argument(node.attr, _PACK_CODES[node.dtype], c_type(node.dtype))
                elif isinstance(node, Bind):
                    names[node] = node.attr
                    self.emit(f"const idx {node.attr} = {names[node.args[0]]};")
                else:
                    text = self.expression(node, [names[arg] for arg in node.args])
                    names[node] = f"t{next(self.temporaries)}"
                    self.emit(f"const {c_type(node.dtype)} {names[node]} = {text};")
        return names

    def block(self, block: Block) -> None:
        for statement, following in zip(block, (*block[1:], None), strict=False):
            if isinstance(statement, For):
                self.loop(statement, resumed=isinstance(following, For) and following.resumes)
            elif isinstance(statement, If):
                self.statement(statement)
            elif any(isinstance(node, Bind) for node in toposort(scalars(statement))):  # their names are fixed
                with self.braces(""), self.naming_atoms():
                    self.statement(statement)
            else:
                with self.naming_atoms():
                    self.statement(statement)

    def loop(self, loop: For, resumed: bool) -> None:
        start = "" if loop.resumes or resumed else f"idx {loop.name} = 0"
        test = " && ".join([f"{loop.name} < {self.index(loop.extent)}", *(self.condition([c]) for c in loop.until)])
        if resumed:  # the two loops share their variable, in a scope that the second one closes
            self.emit(f"{{ idx {loop.name} = 0;")
        if pragma := self.pragma(loop):
            self.emit(pragma)
        with self.braces(f"for ({start}; {test}; ++{loop.name})"):
            self.block(loop.body)
        if loop.resumes:
            self.emit("}")

    def statement(self, statement: Statement) -> None:
        match statement:
            case If(conditions, body, orelse):
                with self.braces(f"if ({self.condition(conditions)})" if conditions else ""):
                    self.block(body)
                if orelse:
                    with self.braces("else"):
                        self.block(orelse)
            case Prefetch(source):
                line = f"fw_prefetch(&{self.place(source)});"
                self.emit(f"if ({self.condition(source.attr.when)}) {line}" if source.attr.when else line)
            case Store(dest, value, predicate, atomic):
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
