"""Prints "simd" loops with explicit vector types.

A compiler's own vectoriser sizes its registers by a loop's narrowest type, and takes only the innermost loop. Here each
integer of up to 32 bits has a lane of 32, to which it is extended. What has no vector form is computed lane by lane.
"""

from __future__ import annotations

from fusewright.codegen.printer import Printer, c_type
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Bitcast, Cast, Map, Node
from fusewright.ir.scalars import Bind, Read, Round, Variable
from fusewright.ir.target import CPU_TABLE_SIZE
from fusewright.kernel import intrinsics, ir
from fusewright.kernel.intrinsics import Apply
from fusewright.schedule.inline import own_indices

_SIGNED = "(fw_vector<i32, WIDTH>)"
_ARITHMETIC = {"add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "negative": "-{0}"}
_CHOICES = {"equal": "({0} == {1}) & 1", "not_equal": "({0} != {1}) & 1", "where": "{0} != 0 ? {1} : {2}"}
_ORDER = {"less": "({0} < {1}) & 1", "less_equal": "({0} <= {1}) & 1"}
_BITWISE = {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}
_WORDS = _ARITHMETIC | _CHOICES | _BITWISE | {"bitwise_left_shift": "{1} < 32 ? {0} << {1} : 0"}
#: The primitives that have a vector form, by their operands' dtype.
_FORMS = {
    dt.float32: _ARITHMETIC | _CHOICES | _ORDER | {"divide": "{0} / {1}", "fma": "fw_vector_fma({0}, {1}, {2})"},
    dt.uint32: _WORDS | _ORDER | {"bitwise_right_shift": "{1} < 32 ? {0} >> {1} : 0"},
    dt.int32: _WORDS
    | {name: form.format(_SIGNED + "{0}", _SIGNED + "{1}") for name, form in _ORDER.items()}
    | {"bitwise_right_shift": _SIGNED + "{0} >> " + _SIGNED + "({1} < 32 ? {1} : 31)"},
    dt.bool_: _BITWISE,
}


def _lane_type(dtype: DType) -> str:
    if dtype is dt.float32 or dtype.bits > 32:
        return c_type(dtype)
    return "u16" if dtype.kind == "f" and dtype is not dt.bfloat16 else "u32"  # the hardware widens those from 16 bits


def _vector_type(dtype: DType) -> str:
    return f"fw_vector<{_lane_type(dtype)}, WIDTH>"


def _form(node: Node) -> str | None:
    """The text of a scalar that is computed from its arguments' vectors."""
    source = node.args[-1].dtype if node.args else None
    is_integer = source is not None and source.kind in "biuc" and source.bits <= 32
    match node:
        case Map() if source in _FORMS:
            return _FORMS[source].get(node.primitive.name)
        case Apply(intrinsic=intrinsics.MULTIPLY_ADD):
            return "fw_multiply_add({0}, {1}, {2})"
        case Round(narrow=dt.bfloat16 | dt.float16):
            return f"fw_vector_round_{node.narrow}({{0}})"
        case Cast() if source and dt.is_narrow(source):
            return f"fw_vector_from_{source}({{0}})"
        case Cast(dtype=dt.float32) if is_integer and source is not dt.uint32:
            return f"__builtin_convertvector({_SIGNED}{{0}}, {_vector_type(node.dtype)})"
        case Cast(dtype=dt.int32 | dt.uint32) if is_integer:
            return "{0}"
        case Bitcast() if node.dtype.bits == 32:
            return "{0}"
    return None


def _is_look_up(read: ir.Element) -> bool:
    table = read.source
    is_table = table.space == "local" and table.dtype is dt.float32 and table.size == CPU_TABLE_SIZE
    has_one_index = [bind.dtype for bind in read.args] == [dt.int32] and bool(ix.lone_symbol(read.at[0]))
    return is_table and has_one_index and not read.when


class VectorPrinter(Printer):
    """Inside a "simd" loop, `lane` is the first of the `WIDTH` lanes that a register holds."""

    def __init__(self, program: ir.Program) -> None:
        super().__init__(program)
        self.in_simd = False
        self.by_lane: set[str] = set()  # the variables and private arrays that are vectors
        self.is_vector: dict[Node, bool] = {}

    def varies(self, root: Node) -> bool:
        """Whether the scalar is held as a vector."""
        if not self.in_simd:
            return False
        for node in toposort([root], self.is_vector):
            if node not in self.is_vector:
                name = node.source.name if isinstance(node, Read) else node.name if isinstance(node, Variable) else ""
                is_own = name in self.by_lane or "lane" in ix.names(*own_indices(node))
                is_sum = isinstance(node, Apply) and node.intrinsic is intrinsics.MULTIPLY_ADD
                self.is_vector[node] = is_own or is_sum or any(self.is_vector[arg] for arg in node.args)
        return self.is_vector[root]

    def type_of(self, node: Node) -> str:
        return _vector_type(node.dtype) if self.varies(node) else super().type_of(node)

    def bind(self, node: Bind, value: str) -> None:
        if self.varies(node):
            self.emit(f"const auto {node.name}_lanes = {value};")
        else:
            super().bind(node, value)

    def declaration(self, buffer: Buffer) -> str:
        if buffer.name not in self.by_lane:
            return super().declaration(buffer)
        return f"{_vector_type(buffer.dtype)} {buffer.name}[{buffer.size}];"

    def _as_vector(self, node: Node, name: str) -> str:
        return name if self.varies(node) else f"fw_splat<{_lane_type(node.dtype)}, WIDTH>({name})"

    def _load(self, read: ir.Element) -> str | None:
        """The text of a read whose lanes need not be gathered one by one."""
        source, (address,) = read.source, read.at
        if source.name in self.by_lane:
            return self.place(read)
        if _is_look_up(read):
            return f"fw_look_up<{CPU_TABLE_SIZE}>({source.name}, {ix.lone_symbol(address)}_lanes)"
        if any(map(self.varies, read.args)):
            return None
        lane_type, slope = _lane_type(read.dtype), ix.slope(address, "lane")
        how = "vector" if slope == 1 else "alternate" if slope == 2 and lane_type in ("float", "u32") else None
        is_plain = read.dtype.kind != "b" and source.alignment >= read.dtype.itemsize
        if not how or not is_plain or "lane" in ix.names(*read.when):
            return None
        load = f"fw_load_{how}<{lane_type}, WIDTH>({self.address(read)})"
        return f"{self.condition(read.when)} ? {load} : {_vector_type(read.dtype)}{{}}" if read.when else load

    def _lane_by_lane(self, node: Node, names: dict[Node, str]) -> str:
        lines, own = ["const i32 lane = first + i;"], dict(names)
        for arg in filter(self.varies, dict.fromkeys(node.args)):
            if isinstance(arg, Bind):
                lines.append(f"const idx {arg.name} = ({c_type(arg.dtype)}){arg.name}_lanes[i];")
            else:
                own[arg] = f"(({c_type(arg.dtype)}){names[arg]}[i])"
        outer, self.atom_names = self.atom_names, None
        lines.append(f"return ({c_type(node.dtype)})({super().expression(node, own)});")
        self.atom_names = outer
        function = f"[&, first = lane](int i) ALWAYS_INLINE {{ {' '.join(lines)} }}"
        return f"fw_each<{_lane_type(node.dtype)}, WIDTH>({function})"

    def expression(self, node: Node, names: dict[Node, str]) -> str:
        if not self.varies(node):
            return super().expression(node, names)
        if isinstance(node, Read):
            return self._load(node) or self._lane_by_lane(node, names)
        if form := _form(node):
            operands = (self._as_vector(arg, names[arg]) for arg in node.args)
            return f"({_vector_type(node.dtype)})({form.format(*operands)})"
        return self._lane_by_lane(node, names)

    def loop(self, loop: ir.For, resumed: bool) -> None:
        if loop.binding != "simd":
            super().loop(loop, resumed)
            return
        self.in_simd = True
        for statement in ir.statements(loop.body):
            if isinstance(statement, ir.Declare):
                self.by_lane.add(statement.buffer.name)
            elif isinstance(statement, ir.Evaluate):
                self.by_lane.update(
                    name for name, x in zip(statement.names, statement.values, strict=True) if self.varies(x)
                )
        with self.braces(f"for (i32 lane = 0; lane < {loop.extent}; lane += fw_width({loop.extent}))"):
            self.emit(f"constexpr int WIDTH = fw_width({loop.extent});")
            self.block(loop.body)
        self.in_simd = False

    def statement(self, statement: ir.Statement) -> None:
        match statement if self.in_simd else None:
            case ir.Store(dest, value):
                vector = self._as_vector(value, self.value(value))
                is_own = dest.source.name in self.by_lane
                self.emit(
                    self.assignment(dest, vector) if is_own else f"fw_store_vector({self.address(dest)}, {vector});"
                )
            case _:
                super().statement(statement)
