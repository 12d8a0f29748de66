"""Runs a saved plan's CPU program from its flat tables, as a C runtime would: with no zip, no JSON and no fusewright.

It is written from the format's description, so it is an oracle for both the writer and that description.
"""

import ctypes
import operator as op
import struct
import zlib

import numpy as np

FIELDS = {"expressions": 4, "Target": 4, "Buffer": 6, "TensorMap": 6, "Argument": 2, "Failure": 2, "KernelCode": 15}
FIELDS |= {"Allocate": 1, "Reuse": 2, "Free": 1, "Launch": 2, "Weight": 4, "Program": 9}
OPERATORS = dict(enumerate([op.add, op.sub, op.mul, op.truediv, op.floordiv, op.mod, op.pow, min, max], 8))
OPERATORS |= dict(enumerate([op.lt, op.le, op.gt, op.ge, op.eq, op.ne], 24)) | {33: op.and_, 34: op.or_}
UNARY = {17: abs, 18: int.bit_length, 32: op.not_}


def dtype_of(code):
    return np.dtype({0: "i", 1: "u", 2: "f", 6: "b"}[code & 255] + str((code >> 8 & 255) // 8))


class File:
    def __init__(self, path):
        self.path, data = path, path.read_bytes()
        magic, version, *index = struct.unpack("<8s4Q", data[-40:])
        assert (magic, version) == (b"FWPLAN\r\n", 2)

        def blob(offset, size, checksum):
            assert offset % 64 == 0 and zlib.crc32(data[offset : offset + size]) == checksum
            return data[offset : offset + size]

        self.blobs = [blob(*place) for place in struct.iter_unpack("<3Q", blob(*index))]
        text, integers, *others = self.blobs[struct.unpack_from("<q", self.blobs[0])[0] :]  # of the first program
        self.tables = {"text": text, "integers": np.frombuffer(integers, "<i8").tolist()}
        for (name, width), records in zip(FIELDS.items(), others, strict=False):
            self.tables[name] = np.frombuffer(records, "<i8").reshape(-1, width).tolist()

    def range(self, field, table="integers"):
        return self.tables[table][field % 2**32 :][: field >> 32]

    def table_of(self, field):
        return list(FIELDS)[1 + (field >> 32)]

    def record(self, field):
        return self.tables[self.table_of(field)][field % 2**32]

    def records(self, field):
        return list(map(self.record, self.range(field)))

    def values(self, arrays, numbers):
        """The value of each expression, or None if a check that results need fails."""
        values = []
        for code, kind, a, b in self.tables["expressions"]:
            if code == 0:
                values.append(np.int64(a).view(np.float64).item() if kind == 1 else a)
            elif code in (1, 2):
                values.append(arrays[a].shape[b] if code == 1 else arrays[a].strides[b] // arrays[a].itemsize)
            elif code == 5 and b and not values[a]:
                return None
            elif code in (3, 4, 5):
                values.append(numbers[a] if code == 3 else values[a])
            else:
                values.append(UNARY[code](values[a]) if code in UNARY else OPERATORS[code](values[a], values[b]))
        return values

    def launch(self, kernel, binaries, values, memories):
        name, source, _, buffers, _, arguments, *_ = kernel
        slots = [struct.pack("Q", memories[memory].ctypes.data) for memory, *_ in self.records(buffers)]
        slots += (np.array(values[at], dtype_of(dtype)).tobytes() for at, dtype in self.records(arguments))
        binary = self.blobs[binaries[source]]
        library = self.path.with_name(f"{zlib.crc32(binary)}.so")
        if not library.exists():
            library.write_bytes(binary)
        function = getattr(ctypes.CDLL(library), self.range(name, "text").decode())
        assert function(b"".join(slot.ljust(8, b"\0") for slot in slots), 0) == 0

    def run(self, arrays, numbers):
        """The outputs and the returned numbers, or None if the call is rejected."""
        ((_, _, _, outputs, _, steps, reported, weights, binaries),) = self.tables["Program"]
        for blob, dtype, shape, _ in self.records(weights):
            arrays = [*arrays, np.frombuffer(self.blobs[blob], dtype_of(dtype)).reshape(self.range(shape))]
        values, memories = self.values(arrays, numbers), dict(enumerate(arrays))
        if values is None:
            return None
        for step in self.range(steps):
            action, subject = self.table_of(step), self.record(self.record(step)[0])
            if action == "Allocate":
                memory, dtype, _, *layout, _ = subject
                shape, strides = ([values[at] for at in self.range(x)] for x in layout)
                flat = np.empty(int(np.prod(shape)), dtype_of(dtype))
                memories[memory] = np.lib.stride_tricks.as_strided(flat, shape, [x * flat.itemsize for x in strides])
            elif action == "Reuse":
                memories[subject[0]] = memories[self.record(self.record(step)[1])[0]]
            elif action == "Free":
                del memories[subject[0]]
            else:
                self.launch(subject, self.range(binaries), values, memories)
        made = [memories[memory] for memory, *_ in self.records(outputs)]
        return [*made, *(values[at] for at in self.range(reported))]
