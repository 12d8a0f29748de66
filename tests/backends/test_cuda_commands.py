"""A launch table's commands, as the CUDA driver sees them. Callbacks stand in for its functions."""

import ctypes
import struct
import types

import pytest
import torch

from fusewright.backends.commands import Command, Parameters, buffer_address
from fusewright.backends.cuda import driver
from fusewright.ir import dtypes as dt
from fusewright.ir.code import Argument
from fusewright.runtime.launch_table import BoundProgram, TableBuilder, _Run, input_records
from fusewright.torch.runtime import native
from fusewright.torch.runtime.tensor_table import Failure, TensorTable

Function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 4)


def read(address, layout):
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


@pytest.mark.parametrize("status", [0, 701])
def test_the_driver_gets_each_call_s_addresses(status, monkeypatch):
    seen, encoded = [], bytes(range(128))

    def replace_address(tensor_map, address, *_):
        ctypes.c_uint64.from_address(tensor_map).value = address
        return tensor_map % 64

    def launch(configuration, kernel, table, extra):
        values = [read(at, layout) for at, layout in zip(read(table, "5Q"), ["Q", "Q", "i", "d", "Q120s"], strict=True)]
        *sizes, _, attributes, count = read(configuration, "7IQQI")
        seen.append((sizes, read(attributes, "i4xi"), count, kernel, values, extra))
        return status

    functions = {
        "cuMemsetD32Async": lambda *args: seen.append(args[:3]) or 0,
        "cuTensorMapReplaceAddress": replace_address,
        "cuLaunchKernelEx": launch,
    }
    library = types.SimpleNamespace(**{name: Function(function) for name, function in functions.items()})
    monkeypatch.setattr(driver, "_library", lambda: library)
    monkeypatch.setattr(driver, "_function", lambda *_: 77)
    monkeypatch.setattr(driver, "tensor_map", lambda *_: encoded)
    arguments = Argument(0, dt.int32), Argument(0, dt.float64)
    code = types.SimpleNamespace(arguments=arguments, threads=(128, 3), shared_bytes=4096, waits=True)
    command, buffers = Command(), [buffer_address(0), buffer_address(1)]
    driver.add_clear(command, buffers[1], 24)
    driver.add_launch(command, code, b"", 0, Parameters(9, buffers, [], [-5, 0.25], [(buffers[0].plus(32), None)]))

    program = BoundProgram([], [], [], {}, None, {})
    program.inputs, program.steps = ["x", "y"], [_Run(command, ["y", "x"])]
    builder = TableBuilder(2)
    builder.add(program, builder.inputs)
    records = input_records({0: (64, 64), 1: (128, 64)}, ())
    table = TensorTable(builder.finish([]), records, torch.device("cpu"), native.library())
    for x, y in torch.empty(2, 2, 16):
        assert table.run([x, y]) == (Failure(0, status) if status else True)
        first, second = y.data_ptr(), x.data_ptr()
        values = [(first,), (second,), (-5,), (0.25,), (first + 32, encoded[8:])]
        assert seen[-2:] == [(second, 0, 6), ([9, 1, 1, 128, 3, 1, 4096], (6, 1), 1, 77, values, 0)]
