"""The flat tables of one host program: all that a runtime without Python needs to run it. Each table is a blob.

Every field of a record takes 8 bytes, little-endian. `RECORDS` describes it in one of these ways:

    a `Field`          as its comment says
    a dict             the code of one of the dict's keys
    a list of a field  a range of the table of integers, as two uint32: the first and the count
    classes            an earlier record of one of them, as two uint32: its position and its table's number. None is -1.
"""

import enum
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.backends.interface import backend
from fusewright.ir import dtypes as dt
from fusewright.ir import errors
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Argument, KernelCode, TensorMap
from fusewright.ir.host import Value
from fusewright.ir.nodes import Failure
from fusewright.ir.target import Target
from fusewright.plan.saved import expressions
from fusewright.plan.saved.bounds import at, require
from fusewright.runtime.host_program import Allocate, Free, Launch, Reuse, Step

#: DLPack's type codes. A dtype is saved as DLPack's struct packs it: code | bits << 8 | lanes << 16.
_DLPACK = {"i": 0, "u": 1, "f": 2, "bfloat16": 4, "b": 6, "float8_e4m3fn": 10, "float8_e5m2": 12}
DTYPE_CODES = {x: _DLPACK.get(x.name, _DLPACK[x.kind]) | x.bits << 8 | 1 << 16 for x in dt.DTYPES.values()}
#: Those of fewer than 8 bits take a byte for each element, as with DLPack's flag for padded types.
_DLPACK_CODES = {dt.int2: 0, dt.int4: 0, dt.uint2: 1, dt.uint4: 1, dt.float8_e8m0fnu: 14, dt.float4_e2m1fn: 17}
DTYPE_CODES |= {x: code | x.width << 8 | 1 << 16 for x, code in _DLPACK_CODES.items()}
DTYPE_CODES[dt.float4_e2m1fn_x2] = DTYPE_CODES[dt.float4_e2m1fn] + (1 << 16)
DTYPE_CODES |= {triple: DTYPE_CODES[field] + (2 << 16) for field, triple in dt.TRIPLES.items()}
#: The errors that a kernel can report.
ERROR_CODES: dict[type, int] = {errors.OutOfRangeError: 1, errors.DivisionError: 2, errors.ArgumentError: 3}
_BOOL_CODES = {False: 0, True: 1}
#: In place of a record or a blob that is absent.
NONE = -1


class Field(enum.StrEnum):
    INT = "int"  # an int64
    TEXT = "text"  # a range of the table of text, in UTF-8 and followed by a zero byte
    VALUE = "value"  # the position of an expression
    SIZE = "size"  # likewise, for one that is an integer. Strides and offsets count elements.
    MEMORY = "memory"  # a position among the program's inputs, outputs and temporaries, in that order
    SOURCE = "source"  # a position among the program's binaries, and among the document's sources


class Weight(NamedTuple):
    blob: int  # its bytes from the lowest address
    dtype: dt.DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Program(NamedTuple):
    """A host program for one named target. It is the only record of the last table."""

    name: str
    target: Target
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    reported: tuple[Value, ...]  # the numbers that a call returns after its outputs
    weights: tuple[Weight, ...]  # the values of the last inputs
    binaries: tuple[int, ...]  # blobs


INT, TEXT, VALUE, SIZE, MEMORY, SOURCE = Field
#: For each table of records, its class and the attributes that its fields hold. Each class documents its attributes.
RECORDS: dict[Any, dict[str, Any]] = {
    Target: {"kind": TEXT, "arch": INT, "sm_count": INT, "shared_bytes": INT},
    Buffer: {"name": MEMORY, "dtype": DTYPE_CODES, "alignment": INT, "shape": [SIZE], "strides": [SIZE], "spare": SIZE},
    TensorMap: {
        "buffer": Buffer,
        "offset": SIZE,
        "shape": [SIZE],
        "strides": [SIZE],
        "box": [SIZE],
        "tf32": _BOOL_CODES,
    },
    Argument: {"value": VALUE, "dtype": DTYPE_CODES},
    Failure: {"error": ERROR_CODES, "message": TEXT},
    KernelCode: {
        "name": TEXT,
        "source": SOURCE,
        "target": Target,
        "buffers": [Buffer],
        "written": [Buffer],
        "arguments": [Argument],
        "maps": [TensorMap],
        "failures": [Failure],
        "blocks": SIZE,
        "cluster": INT,
        "threads": [INT],
        "shared_bytes": INT,
        "scratch": Buffer | None,
        "uses_scratch": VALUE,
        "waits": _BOOL_CODES,
    },
    Allocate: {"buffer": Buffer},
    Reuse: {"buffer": Buffer, "donor": Buffer},
    Free: {"buffer": Buffer},
    Launch: {"code": KernelCode, "work": SIZE},
    Weight: {"blob": INT, "dtype": DTYPE_CODES, "shape": [INT], "strides": [INT]},
    Program: {
        "name": TEXT,
        "target": Target,
        "inputs": [Buffer],
        "outputs": [Buffer],
        "temporaries": [Buffer],
        "steps": [Step],
        "reported": [VALUE],
        "weights": [Weight],
        "binaries": [INT],
    },
}
#: The names of a program's blobs, in order. A table of records is numbered by its position in `RECORDS`.
NAMES = ("text", "integers", "expressions", *(kind.__name__ for kind in RECORDS))


def to_bytes(words: Iterable[int]) -> bytes:
    return b"".join(struct.pack("<q", word) for word in words)


def to_words(data: bytes) -> list[int]:
    return [word for (word,) in struct.iter_unpack("<q", data)]


def packed(program: Program, values: expressions.Writer, strings: Mapping[str, Sequence[str]]) -> list[bytes]:
    """The bytes of each table. `strings` has the list for MEMORY and the list for SOURCE."""
    text, integers = bytearray(), list[int]()
    tables: dict[Any, list[list[int]]] = {kind: [] for kind in RECORDS}
    positions = {field: {string: position for position, string in enumerate(x)} for field, x in strings.items()}
    references: dict[Any, int] = {None: NONE}

    def word(field: Any, value: Any) -> int:
        match field:
            case Field.INT:
                return int(value)
            case Field.TEXT:
                first, encoded = len(text), value.encode(errors="surrogatepass")
                text.extend(encoded + b"\0")
                return first | len(encoded) << 32
            case Field.VALUE | Field.SIZE:
                return values.position(value)
            case Field.MEMORY | Field.SOURCE:
                return positions[field][value]
            case dict():
                return int(field[value])
            case [item]:
                integers.extend([word(item, x) for x in value])
                return len(integers) - len(value) | len(value) << 32
        if value not in references:
            kind = type(value)
            references[value] = len(tables[kind]) | list(RECORDS).index(kind) << 32
            tables[kind].append([word(own, getattr(value, name)) for name, own in RECORDS[kind].items()])
        return references[value]

    word(Program, program)
    records = (itertools.chain.from_iterable(table) for table in (values.records, *tables.values()))
    return [bytes(text), to_bytes(integers), *map(to_bytes, records)]


def _target(kind: str, arch: int, sm_count: int, shared_bytes: int) -> Target:
    return backend(kind).make_target(arch, sm_count, shared_bytes)


def unpacked(blobs: Sequence[bytes], strings: Mapping[str, Sequence[str]]) -> tuple[list[Any], expressions.Reader]:
    """Every record, with the program last, and the expressions. `strings` also has the names of the "symbols"."""
    text, integers, rows, *others = blobs[: len(NAMES)]
    values = expressions.Reader(struct.iter_unpack("<4q", rows), strings["symbols"])
    ranged: dict[str, Any] = {"text": text, "integers": to_words(integers)}
    used = dict.fromkeys(ranged, 0)
    tables: list[list[Any]] = []

    def range_of(name: str, first: int, count: int) -> Any:
        """No two ranges overlap, so together they are no longer than their table."""
        used[name] += count
        fits = count >= 0 and max(first + count, used[name]) <= len(ranged[name])
        require(fits, f"a range of {count} from {first} does not fit the table of {name}")
        return ranged[name][first : first + count]

    def value(field: Any, word: int) -> Any:
        high, low = divmod(word, 2**32)
        match field:
            case Field.INT:
                return word
            case Field.TEXT:
                require(at(text, low + high) == 0, "a text does not end with a zero byte")
                return range_of("text", low, high).decode(errors="surrogatepass")
            case Field.VALUE | Field.SIZE:
                found = at(values.values, word)
                require(field is VALUE or type(found) in (int, ix.Expr), f"expression {word} is not a size")
                return found
            case Field.MEMORY | Field.SOURCE:
                return at(strings[field], word)
            case dict():
                return {code: key for key, code in field.items()}[word]
            case [item]:
                return tuple(value(item, x) for x in range_of("integers", low, high))
        record = None if word == NONE else at(at(tables, high), low)
        require(isinstance(record, field), "a record refers to the wrong table")
        return record

    for (kind, fields), data in zip(RECORDS.items(), others, strict=True):
        make, records = _target if kind is Target else kind, struct.iter_unpack(f"<{len(fields)}q", data)
        tables.append([make(**dict(zip(fields, map(value, fields.values(), x), strict=True))) for x in records])
    require(len(tables[-1]) == 1, "the last table must hold one program")
    return [record for table in tables for record in table], values
