"""Runs a saved plan's CPU program from its flat tables, as a C runtime would: with no zip, no JSON and no fusewright.

It is written from the format's description, so it is an oracle for both the writer and that description.
"""

import ctypes
import operator as op
import struct
import zlib

import numpy as np

FIELDS = {"expressions": 4, "tensors": 8, "maps": 6, "parameters": 3, "failures": 2, "kernels": 11, "steps": 4}
FIELDS |= {"programs": 12, "weights": 4, "entries": 3}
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
        self.tables = {"text": self.blobs[0], "integers": np.frombuffer(self.blobs[1], "<i8").tolist()}
        for (name, width), records in zip(FIELDS.items(), self.blobs[2:], strict=False):
            self.tables[name] = np.frombuffer(records, "<i8").reshape(-1, width).tolist()

    def range(self, table, field):
        return self.tables[table][field % 2**32 :][: field >> 32]

    def values(self, expressions, arrays, numbers):
        values = []
        for code, kind, a, b in self.range("expressions", expressions):
            if code == 0:
                values.append(np.int64(a).view(np.float64).item() if kind == 1 else a)
            elif code in (1, 2):
                values.append(arrays[a].shape[b] if code == 1 else arrays[a].strides[b] // arrays[a].itemsize)
            elif code in (3, 4):
                values.append(numbers[a] if code == 3 else values[a])
            else:
                values.append(UNARY[code](values[a]) if code in UNARY else OPERATORS[code](values[a], values[b]))
        return values

    def launch(self, kernel, values, address):
        name, binary, *_, parameters, _ = kernel
        slots = (
            np.array(values[at], dtype_of(dtype)).tobytes() if passed == 2 else struct.pack("Q", address(at))
            for passed, at, dtype in self.range("parameters", parameters)
        )
        library = self.path.with_name(f"{zlib.crc32(self.blobs[binary])}.so")
        if not library.exists():
            library.write_bytes(self.blobs[binary])
        function = getattr(ctypes.CDLL(library), self.range("text", name).decode())
        assert function(b"".join(slot.ljust(8, b"\0") for slot in slots), 0) == 0

    def run(self, arrays, numbers):
        """The outputs and the returned numbers of the first program, or None if a check that results need fails."""
        _, weights, programs = self.tables["entries"][0]
        *_, reported, expressions, tensors, _, kernels, steps = self.range("programs", programs)[0]
        for blob, dtype, shape, _ in self.range("weights", weights):
            arrays = [*arrays, np.frombuffer(self.blobs[blob], dtype_of(dtype)).reshape(self.range("integers", shape))]
        values, tensors = self.values(expressions, arrays, numbers), self.range("tensors", tensors)
        memories = dict(enumerate(arrays))
        for action, a, b, _ in self.range("steps", steps):
            if action == 0 and b and not values[a]:
                return None
            if action == 2:
                _, _, memory, dtype, _, *layout, _ = tensors[a]
                shape, strides = ([values[at] for at in self.range("integers", x)] for x in layout)
                flat = np.empty(int(np.prod(shape)), dtype_of(dtype))
                memories[memory] = np.lib.stride_tricks.as_strided(flat, shape, [x * flat.itemsize for x in strides])
            elif action == 3:
                memories[a] = memories[b]
            elif action == 4:
                del memories[a]
            elif action == 7:
                self.launch(self.range("kernels", kernels)[a], values, lambda at: memories[tensors[at][2]].ctypes.data)
        outputs = [memories[at] for at, tensor in enumerate(tensors) if tensor[1] == 1]
        return [*outputs, *(values[at] for at in self.range("integers", reported))]
