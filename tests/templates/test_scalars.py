"""A template inlines only what is elementwise."""

import pytest

import fusewright as fw
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Input, Matmul, MatmulSpec
from fusewright.templates.scalars import Scalars


def test_another_template_s_op_is_never_inlined():
    x = Input((), (4, 4), dt.float32, 0)
    matmul = Matmul((x, x), (4, 4), dt.float32, MatmulSpec(False))
    scalars = Scalars({x: Buffer("in0", dt.float32, (4, 4), (4, 1))}, [matmul], Guards())
    assert scalars.of(x, (1, 2)).at == (6,)
    with pytest.raises(fw.ScheduleError, match="cannot also compute the matmul"):
        scalars.of(matmul, (1, 2))
