"""The flat tables of a saved plan: all that a runtime without Python needs. Each class here is one table's record.

Every field takes 8 bytes, little-endian. An `int` is an int64. A tuple is a range of another table's records, as two
uint32: the first and the count. A `str` is such a range of the text table, in UTF-8 and followed by a zero byte.
An int that names an expression, a tensor, a map, a kernel or a step is a position in its own program's range of them.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args, get_type_hints

from fusewright.ir import dtypes as dt
from fusewright.ir import errors

#: DLPack's type codes. A dtype is saved as DLPack's struct packs it: code | bits << 8 | lanes << 16.
_DLPACK = {"i": 0, "u": 1, "f": 2, "bfloat16": 4, "b": 6, "float8_e4m3fn": 10, "float8_e5m2": 12}
DTYPE_CODES = {x: _DLPACK.get(x.name, _DLPACK[x.kind]) | x.bits << 8 | 1 << 16 for x in dt.DTYPES.values()}
DTYPE_CODES |= {triple: DTYPE_CODES[field] + (2 << 16) for field, triple in dt.TRIPLES.items()}
#: The types of expressions and of Python numbers.
TYPE_CODES: dict[type, int] = {int: 0, float: 1, bool: 2}
#: The errors that a kernel can report.
ERROR_CODES: dict[type[errors.FusewrightError], int] = {
    errors.OutOfRangeError: 1,
    errors.DivisionError: 2,
    errors.ArgumentError: 3,
}
NO_BLOB = -1


class Leaf(enum.IntEnum):
    """The ops of expressions other than the operators of `ir.host`, whose codes start at 8."""

    CONSTANT = 0  # `a` is the value, or the bits of a float64
    LENGTH = 1  # of input `a` along axis `b`
    STRIDE = 2  # likewise, in elements
    NUMBER = 3  # the call's Python number `a`
    SYMBOL = 4  # the value of expression `a`, which step `b` has named


class Action(enum.IntEnum):
    CHECK = 0  # expression `a` must be true; `b` is 0 if only speed depends on it
    DEFINE = 1  # expression `a` has this `name` in the graph; only Python needs it
    ALLOCATE = 2  # memory with the layout of tensor `a`
    REUSE = 3  # tensor `a` takes over the memory of tensor `b`
    FREE = 4  # tensor `a`
    CLEAR = 5  # tensor `a`, rounded up to 16 bytes, if expression `b` is true
    ENCODE_MAP = 6  # map `a`
    LAUNCH = 7  # kernel `a`


class Role(enum.IntEnum):
    """A program's tensors are sorted by role, so tensor k is input k."""

    INPUT = 0
    OUTPUT = 1
    TEMPORARY = 2
    VIEW = 3  # another layout or dtype for the memory of an earlier tensor


class Passed(enum.IntEnum):
    """A kernel's tensors come first, then its expressions, then its maps."""

    READ_TENSOR = 0
    WRITTEN_TENSOR = 1
    EXPRESSION = 2
    MAP = 3


class Expression(NamedTuple):
    """An operator's operands `a` and `b` are earlier expressions, so one pass evaluates all of them."""

    op: int
    type: int
    a: int
    b: int = 0


class Tensor(NamedTuple):
    name: str
    role: int
    memory: int  # the tensor whose memory it views, or else itself
    dtype: int
    alignment: int  # of its address, in bytes
    shape: tuple[int, ...]  # expressions, as are the strides and `spare`
    strides: tuple[int, ...]
    spare: int  # the elements in a temporary's gaps


class Map(NamedTuple):
    """A TMA descriptor with a 128-byte swizzle. All but `tensor` and `tf32` are expressions, in elements."""

    tensor: int
    offset: int
    shape: tuple[int, ...]  # from the innermost axis
    strides: tuple[int, ...]
    box: tuple[int, ...]
    tf32: int


class Parameter(NamedTuple):
    passed: int
    position: int
    dtype: int = 0  # as which an expression is stored at the start of its 8 bytes


class Failure(NamedTuple):
    error: int
    message: str


class Kernel(NamedTuple):
    name: str  # of the function in the binary
    binary: int  # a blob
    blocks: int  # an expression, as is `work`
    work: int
    threads_x: int
    threads_y: int
    cluster: int
    shared_bytes: int
    pdl: int
    parameters: tuple[Parameter, ...]
    failures: tuple[Failure, ...]


class Step(NamedTuple):
    action: int
    a: int
    b: int = 0
    name: str = ""


class Program(NamedTuple):
    """A host program for one target."""

    target: str
    backend: str
    arch: int
    sm_count: int
    shared_bytes: int
    numbers: tuple[int, ...]  # the type of each Python number that a call gives
    reported: tuple[int, ...]  # the expressions that a call returns after its outputs
    expressions: tuple[Expression, ...]
    tensors: tuple[Tensor, ...]
    maps: tuple[Map, ...]
    kernels: tuple[Kernel, ...]
    steps: tuple[Step, ...]


class Weight(NamedTuple):
    blob: int  # its bytes from the lowest address
    dtype: int
    shape: tuple[int, ...]  # plain numbers, as are the strides
    strides: tuple[int, ...]


class Entry(NamedTuple):
    name: str
    weights: tuple[Weight, ...]  # each program's last inputs
    programs: tuple[Program, ...]


#: The file's first blobs, in order. A table has ranges only of earlier ones.
TABLES: dict[Any, str] = {
    str: "text", int: "integers", Expression: "expressions", Tensor: "tensors", Map: "maps", Parameter: "parameters",
    Failure: "failures", Kernel: "kernels", Step: "steps", Program: "programs", Weight: "weights", Entry: "entries",
}  # fmt: skip
#: For each field of each record, the table that it is a range of, or None for an int.
_RANGES: dict[Any, list[Any]] = {
    record: [None if hint is int else (*get_args(hint), str)[0] for hint in get_type_hints(record).values()]
    for record in list(TABLES)[2:]
}


def packed(entries: Sequence[Entry]) -> list[bytes]:
    """The bytes of each table."""
    tables, counts = {kind: bytearray() for kind in TABLES}, dict.fromkeys(TABLES, 0)

    def field(table: Any, value: Any) -> int:
        if table is None:
            return int(value)
        first = counts[table]
        if table is str:
            value = value.encode(errors="surrogatepass")
            tables[str] += value + b"\0"
        else:
            words = value if table is int else [word for x in value for word in map(field, _RANGES[table], x)]
            tables[table] += struct.pack(f"<{len(words)}q", *words)
        counts[table] += len(value) + (table is str)
        return first | len(value) << 32

    field(Entry, entries)
    return list(map(bytes, tables.values()))


def unpacked(blobs: Sequence[bytes]) -> tuple[Entry, ...]:
    """The entries. A range that leaves its table is refused, and so are ranges that add up to more than the table."""
    text, integers, *others = blobs[: len(TABLES)]
    tables: dict[Any, Any] = {str: text, int: tuple(word for (word,) in struct.iter_unpack("<q", integers))}
    used = dict.fromkeys(TABLES, 0)

    def field(table: Any, word: int) -> Any:
        if table is None:
            return word
        count, first = divmod(word % 2**64, 2**32)
        used[table] += count
        if max(first + count, used[table]) > len(tables[table]) or (table is str and text[first + count]):
            raise ValueError(f"a range of {count} from {first} does not fit the table of {TABLES[table]}")
        found = tables[table][first : first + count]
        return found.decode(errors="surrogatepass") if table is str else found

    for (record, ranges), data in zip(_RANGES.items(), others, strict=True):
        rows = struct.iter_unpack(f"<{len(ranges)}q", data)
        tables[record] = tuple(record(*map(field, ranges, words)) for words in rows)
    return tuple(tables[Entry])
