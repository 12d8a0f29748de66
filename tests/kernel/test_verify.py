"""The verifier refuses a broken kernel, and names the pass that broke it."""

from dataclasses import replace

import pytest

from fusewright.backends.cuda.targets import cuda_target
from fusewright.ir import dtypes as dt
from fusewright.ir.graph import constant
from fusewright.kernel import intrinsics, ir
from fusewright.kernel.builder import Builder
from fusewright.kernel.logic import TRUE, less
from fusewright.kernel.lower import lower
from fusewright.kernel.verify import BrokenKernel


def leaked_variable(kb):
    with kb.when(less(kb.thread, 3)):
        inner = kb.let("inner", kb.thread + 1)
    kb.let("outer", inner + 1)


def leaked_registers(kb):
    with kb.scope():
        registers = kb.registers("inner", dt.float32, 2)
    kb.fill(registers, 0)


FAULTS = {
    "a variable is used outside its scope": leaked_variable,
    "a buffer is used outside its scope": leaked_registers,
    "a store converts its value": lambda kb: kb.fill(kb.registers("x", dt.float32, 1), constant(1, dt.int32)),
    "a constant is assigned": lambda kb: kb.assign(kb.lane, 0),
    "a break is outside any loop": lambda kb: kb.break_if(TRUE),
    "operand is not constant": lambda kb: kb.call(intrinsics.MMA_WAIT, kb.lane),
    "wrong number of operands": lambda kb: kb.call(intrinsics.MMA_WAIT),
    "operand has no address": lambda kb: kb.call(intrinsics.MBARRIER_ARRIVE, 0),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_broken_kernel_is_refused(complaint):
    kb = Builder(cuda_target(90), False, 64)
    lower(kb.program(1), [])
    FAULTS[complaint](kb)
    with pytest.raises(BrokenKernel, match=complaint):
        lower(kb.program(1), [])


def test_the_pass_that_broke_a_kernel_is_named():
    def drop_definitions(program):
        return replace(program, body=ir.transform(program.body, lambda x: [] if isinstance(x, ir.Let) else [x]))

    kb = Builder(cuda_target(90), False, 64)
    kb.fill(kb.registers("x", dt.int32, 1), kb.scalar(kb.lane))
    with pytest.raises(BrokenKernel, match="after drop_definitions, a variable is used outside its scope"):
        lower(kb.program(1), [lambda program: program, drop_definitions])
