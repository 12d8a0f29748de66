"""A host program as table records, and back. Reading checks every position, type and lifetime in the records."""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, assert_never

from fusewright.backends.interface import backend
from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import SLOT_FORMATS, Argument, KernelCode, TensorMap
from fusewright.ir.guards import LAYOUT_SYMBOL, Guards
from fusewright.ir.host import Check, Define, Value
from fusewright.ir.limits import MOST_OPS
from fusewright.ir.nodes import Failure
from fusewright.plan.saved import tables
from fusewright.plan.saved.encoding import identifier
from fusewright.plan.saved.entries import Build
from fusewright.plan.saved.tables import DTYPE_CODES, ERROR_CODES, TYPE_CODES, Action, Leaf, Passed, Role
from fusewright.runtime import host_program as steps
from fusewright.runtime.executable import Executable, Signature

T = TypeVar("T")

DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_TYPES = {code: kind for kind, code in TYPE_CODES.items()}
_ERRORS = {code: error for error, code in ERROR_CODES.items()}


def _position(positions: dict[T, int], item: T) -> int:
    return positions.setdefault(item, len(positions))


class _Writer:
    def __init__(self, executable: Executable, binary_of: Callable[[str], int]) -> None:
        self.expressions: dict[tables.Expression, int] = {}
        self.tensors: dict[Buffer, int] = {}
        self.maps: dict[tables.Map, int] = {}
        self.kernels: dict[tables.Kernel, int] = {}
        self._binary_of, self._symbols = binary_of, dict[str, int]()
        self._known: dict[Value, int] = {}
        self._owners: dict[str, tuple[Role, int]] = {}
        for role, buffers in zip(Role, (executable.inputs, executable.outputs, executable.temporaries), strict=False):
            self._owners |= {buffer.name: (role, _position(self.tensors, buffer)) for buffer in buffers}
        self.numbers = [host.kind(executable.guards.hints[name]) for name in executable.signature.numbers]
        for position, (name, kind) in enumerate(zip(executable.signature.numbers, self.numbers, strict=True)):
            self._symbols[name] = self._row(Leaf.NUMBER, kind, position)

    def _row(self, op: int, kind: type, *operands: int) -> int:
        return _position(self.expressions, tables.Expression(op, TYPE_CODES[kind], *operands))

    def _atom(self, atom: ix.Atom) -> int:
        if atom.args:
            return self.value((host.remainder if atom.op == "%" else host.floor_divide)(*atom.args))
        if atom.name in self._symbols:
            return self._symbols[atom.name]
        found = LAYOUT_SYMBOL.fullmatch(atom.name)
        assert found, f"nothing defines {atom.name}"
        return self._row(Leaf.LENGTH if found[1] == "n" else Leaf.STRIDE, int, int(found[2]), int(found[3]))

    def _compound(self, x: ix.Expr | host.Apply) -> int:
        if isinstance(x, host.Apply):
            return self._row(x.operator.code, x.kind, *self.values(x.args))
        add, multiply = (functools.partial(self._row, op.code, int) for op in (host.add, host.multiply))
        terms = []
        for monomial, coefficient in x.terms:
            factors = list(map(self._atom, monomial))
            if coefficient != 1 or not factors:
                factors.append(self.value(coefficient))
            terms.append(functools.reduce(multiply, factors))
        return functools.reduce(add, terms)

    def value(self, x: Value) -> int:
        if isinstance(x, host.FloatSymbol):
            return self._symbols[x.name]
        if isinstance(x, float):
            return self._row(Leaf.CONSTANT, float, *struct.unpack("q", struct.pack("d", x)))
        if isinstance(x, ix.Expr | host.Apply):
            if x not in self._known:
                self._known[x] = self._compound(x)
            return self._known[x]
        if -(2**63) <= x < 2**63:
            return self._row(Leaf.CONSTANT, host.kind(x), x)
        high, low = divmod(x, 2**62)
        return self.value(host.add(host.multiply(high, 2**62), low))

    def values(self, xs: Sequence[Value]) -> tuple[int, ...]:
        return tuple(map(self.value, xs))

    def tensor(self, buffer: Buffer, position: int) -> tables.Tensor:
        role, memory = self._owners[buffer.name]
        layout = self.values(buffer.shape), self.values(buffer.strides), self.value(buffer.spare)
        role = role if memory == position else Role.VIEW
        return tables.Tensor(buffer.name, role, memory, DTYPE_CODES[buffer.dtype], buffer.alignment, *layout)

    def _map(self, found: TensorMap) -> int:
        tensor, offset = _position(self.tensors, found.buffer), self.value(found.offset)
        shape, strides, box = map(self.values, (found.shape, found.strides, found.box))
        return _position(self.maps, tables.Map(tensor, offset, shape, strides, box, found.tf32))

    def _kernel(self, code: KernelCode, work: Value) -> int:
        ways = dict.fromkeys(code.written, Passed.WRITTEN_TENSOR)
        parameters = (
            *(tables.Parameter(ways.get(x, Passed.READ_TENSOR), _position(self.tensors, x)) for x in code.buffers),
            *(tables.Parameter(Passed.EXPRESSION, self.value(x.value), DTYPE_CODES[x.dtype]) for x in code.arguments),
            *(tables.Parameter(Passed.MAP, self._map(x)) for x in code.maps),
        )
        failures = tuple(tables.Failure(ERROR_CODES[error], message) for error, message in code.failures)
        grid = self.value(code.blocks), self.value(work), *code.threads, code.cluster, code.shared_bytes, code.waits
        kernel = tables.Kernel(code.name, self._binary_of(code.source), *grid, parameters, failures)
        return _position(self.kernels, kernel)

    def step(self, step: steps.Step, position: int, guards: Guards) -> tables.Step:
        tensor = functools.partial(_position, self.tensors)
        match step:
            case Check(condition):
                return tables.Step(Action.CHECK, self.value(condition), guards.steps[step])
            case Define(name, value):
                self._symbols[name] = self._row(Leaf.SYMBOL, host.kind(value), self.value(value), position)
                return tables.Step(Action.DEFINE, self.value(value), name=name)
            case steps.Allocate(buffer):
                return tables.Step(Action.ALLOCATE, tensor(buffer))
            case steps.Reuse(buffer, donor):
                return tables.Step(Action.REUSE, tensor(buffer), tensor(donor))
            case steps.Free(buffer):
                return tables.Step(Action.FREE, tensor(buffer))
            case steps.Clear(buffer, condition):
                return tables.Step(Action.CLEAR, tensor(buffer), self.value(condition))
            case steps.EncodeMap(found):
                return tables.Step(Action.ENCODE_MAP, self._map(found))
            case steps.Launch(code, work):
                return tables.Step(Action.LAUNCH, self._kernel(code, work))
        assert_never(step)


def to_record(build: Build, binary_of: Callable[[str], int]) -> tables.Program:
    """`binary_of` gives the blob for a kernel's source."""
    executable, target = build.executable, build.target
    writer = _Writer(executable, binary_of)
    listed = tuple(writer.step(step, position, executable.guards) for position, step in enumerate(executable.steps))
    tensors = tuple(writer.tensor(*item) for item in writer.tensors.items())
    numbers, reported = tuple(TYPE_CODES[kind] for kind in writer.numbers), writer.values(executable.signature.reported)
    device = build.name, target.kind, target.arch, target.sm_count, target.shared_bytes
    rows = tuple(writer.expressions), tensors, tuple(writer.maps), tuple(writer.kernels), listed
    return tables.Program(*device, numbers, reported, *rows)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def at(items: Sequence[T], position: int) -> T:
    _require(0 <= position < len(items), f"a record refers to item {position} of {len(items)}")
    return items[position]


class Reader:
    """Decodes one program. `sources` has the source of each launch, and `hints` the sizes that it was planned for."""

    def __init__(self, record: tables.Program, sources: Sequence[str], hints: Mapping[str, Any]) -> None:
        self._record, self._sources, self._hints = record, iter(sources), hints
        self.target = backend(record.backend).make_target(record.arch, record.sm_count, record.shared_bytes)
        self.binaries: dict[str, int] = {}  # the blob for each source
        self._values: list[Value] = []
        self._sizes: list[int] = []
        for row in record.expressions:
            self._add(row)
        self._buffers = [self._buffer(*item) for item in enumerate(record.tensors)]
        self._maps = list(map(self._map, record.maps))
        self._live = {buffer.name for buffer in self._having(Role.INPUT)}
        self._encoded: set[TensorMap] = set()
        self._clear: steps.Clear | None = None

    def _add(self, row: tables.Expression) -> None:
        size = 1
        if row.op in host.OPERATORS:
            operator = host.OPERATORS[row.op]
            operands = (row.a, row.b)[: len(operator.takes)]
            size += sum(at(self._sizes, operand) for operand in operands)  # shared rows are printed once for each use
            _require(size <= MOST_OPS, "an expression is too long")
            value = host.folded(operator, [self._values[operand] for operand in operands])
        else:
            value = self._leaf(row, _TYPES[row.type])
        _require(host.kind(value) is _TYPES[row.type], "an expression has the wrong type")
        self._values.append(value)
        self._sizes.append(size)

    def _leaf(self, row: tables.Expression, kind: type) -> Value:
        match Leaf(row.op):
            case Leaf.CONSTANT:
                constant: Value = struct.unpack("d", struct.pack("q", row.a))[0] if kind is float else kind(row.a)
                return constant
            case Leaf.LENGTH | Leaf.STRIDE:
                tensor = at(self._record.tensors, row.a)
                _require(tensor.role == Role.INPUT and 0 <= row.b < len(tensor.shape), "an axis is not an input's")
                return ix.symbol(f"{'n' if row.op == Leaf.LENGTH else 's'}{row.a}_{row.b}", None)
            case Leaf.NUMBER:
                return host.symbol(f"v{row.a}", _TYPES[at(self._record.numbers, row.a)] is float)
            case Leaf.SYMBOL:
                step = at(self._record.steps, row.b)
                _require((step.action, step.a) == (Action.DEFINE, row.a), "a symbol has no definition")
                return host.symbol(step.name, host.kind(at(self._values, row.a)) is float)

    def _value(self, position: int, kind: type) -> Value:
        value = at(self._values, position)
        _require(host.kind(value) is kind, f"expression {position} is not a {kind.__name__}")
        return value

    def _index(self, position: int) -> ix.Index:
        value = self._value(position, int)
        if not isinstance(value, int | ix.Expr):
            raise ValueError(f"expression {position} is not a size")
        return value

    def _indices(self, positions: Sequence[int]) -> tuple[ix.Index, ...]:
        return tuple(map(self._index, positions))

    def _buffer(self, position: int, tensor: tables.Tensor) -> Buffer:
        owner, before = at(self._record.tensors, tensor.memory), self._record.tensors[max(position - 1, 0)]
        is_owner = Role(tensor.role) != Role.VIEW
        _require(before.role <= tensor.role and is_owner == (tensor.memory == position), "the tensors are out of order")
        _require(owner.role != Role.VIEW and owner.name == tensor.name, "a view has no memory")
        _require(len(tensor.shape) == len(tensor.strides) and tensor.alignment > 0, "a tensor has no layout")
        layout = self._indices(tensor.shape), self._indices(tensor.strides), tensor.alignment
        return Buffer(identifier(tensor.name), DTYPES[tensor.dtype], *layout, spare=self._index(tensor.spare))

    def _having(self, role: Role) -> tuple[Buffer, ...]:
        return tuple(x for x, tensor in zip(self._buffers, self._record.tensors, strict=True) if tensor.role == role)

    def _map(self, row: tables.Map) -> TensorMap:
        (inner, outer), layout = self._indices(row.box), (self._indices(row.shape), self._indices(row.strides))
        _require(len(row.shape) == len(row.strides), "a tensor map has no layout")
        box = ix.evaluate(inner, {}), outer
        return TensorMap(at(self._buffers, row.tensor), self._index(row.offset), *layout, box, bool(row.tf32))

    def _in_use(self, buffer: Buffer) -> Buffer:
        _require(buffer.name in self._live, f"{buffer.name} is used while it has no memory")
        return buffer

    def _argument(self, parameter: tables.Parameter) -> Argument:
        dtype = DTYPES[parameter.dtype]
        _require(dtype in SLOT_FORMATS, f"no argument is of {dtype}")
        return Argument(self._value(parameter.position, float if dtype.kind == "f" else int), dtype)

    def _launch(self, row: tables.Kernel) -> steps.Launch:
        groups = [max(Passed(x.passed), Passed.WRITTEN_TENSOR) for x in row.parameters]
        _require(groups == sorted(groups), "a kernel's parameters are out of order")
        _require(min(row.threads_x, row.threads_y, row.cluster, row.shared_bytes + 1) > 0, "a kernel has no threads")
        tensors = [x for x in row.parameters if x.passed <= Passed.WRITTEN_TENSOR]
        maps = tuple(at(self._maps, x.position) for x in row.parameters if x.passed == Passed.MAP)
        _require(self._encoded.issuperset(maps), "a tensor map is passed before it is encoded")
        code = KernelCode(
            identifier(row.name),
            next(self._sources),
            self.target,
            buffers=tuple(self._in_use(at(self._buffers, x.position)) for x in tensors),
            written=tuple(self._buffers[x.position] for x in tensors if x.passed == Passed.WRITTEN_TENSOR),
            arguments=tuple(self._argument(x) for x in row.parameters if x.passed == Passed.EXPRESSION),
            blocks=self._index(row.blocks),
            cluster=row.cluster,
            threads=(row.threads_x, row.threads_y),
            shared_bytes=row.shared_bytes,
            failures=tuple(Failure(_ERRORS[error], message) for error, message in row.failures),
            maps=maps,
            waits=bool(row.pdl),
        )
        if self._clear:  # so that a profile can run this launch by itself
            code, self._clear = replace(code, scratch=self._clear.buffer, uses_scratch=self._clear.condition), None
        self.binaries[code.source] = row.binary
        return steps.Launch(code, self._index(row.work))

    def _step(self, row: tables.Step) -> steps.MemoryOrLaunch:
        if row.action == Action.LAUNCH:
            return self._launch(at(self._record.kernels, row.a))
        if row.action == Action.ENCODE_MAP:
            found = at(self._maps, row.a)
            self._in_use(found.buffer)
            self._encoded.add(found)
            return steps.EncodeMap(found)
        buffer = at(self._buffers, row.a)
        if row.action == Action.CLEAR:
            _require(isinstance(buffer.size, int), "a cleared tensor has no static size")
            self._clear = steps.Clear(self._in_use(buffer), self._value(row.b, bool))
            return self._clear
        role = self._record.tensors[self._record.tensors[row.a].memory].role
        _require(role == Role.TEMPORARY or row.action == Action.ALLOCATE, f"{buffer.name} is not a temporary")
        if row.action == Action.FREE:
            self._live.remove(self._in_use(buffer).name)
            return steps.Free(buffer)
        _require(row.action in (Action.ALLOCATE, Action.REUSE), f"a step cannot have action {row.action} here")
        _require(buffer.name not in self._live, f"{buffer.name} gets memory twice")
        donor = self._in_use(at(self._buffers, row.b)) if row.action == Action.REUSE else None
        self._live.add(buffer.name)
        return steps.Reuse(buffer, donor) if donor else steps.Allocate(buffer)

    def executable(self) -> Executable:
        record, guards = self._record, dict[Check | Define, bool]()
        undefined = {row.name for row in record.steps if row.action == Action.DEFINE}
        count = sum(row.action in (Action.CHECK, Action.DEFINE) for row in record.steps)
        for row in record.steps[:count]:
            _require(undefined.isdisjoint(host.symbols(at(self._values, row.a))), "a symbol is used before its value")
            if row.action == Action.DEFINE:
                guards[Define(identifier(row.name), self._values[row.a])] = True
                undefined.discard(row.name)
            else:
                _require(row.action == Action.CHECK, "the checks do not come first")
                check = Check(self._value(row.a, bool))
                guards[check] = bool(row.b) or guards.get(check, False)
        rest = tuple(map(self._step, record.steps[count:]))
        inputs, outputs, temporaries = map(self._having, (Role.INPUT, Role.OUTPUT, Role.TEMPORARY))
        names = [buffer.name for buffer in (*inputs, *outputs, *temporaries)]
        _require(len(set(names)) == len(names), "two tensors have one name")
        numbers = tuple(f"v{position}" for position in range(len(record.numbers)))
        signature = Signature(numbers, tuple(at(self._values, position) for position in record.reported))
        launches = tuple(step for step in rest if isinstance(step, steps.Launch))
        buffers = inputs, tuple(map(self._in_use, outputs)), temporaries
        return Executable(Guards.restored(guards, self._hints, numbers, {}), signature, *buffers, launches, rest)
