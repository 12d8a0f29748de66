"""The reference's error bounds must admit what any value in an operand's interval gives."""

import numpy as np
import pytest

from fusewright.ir import dtypes as dt
from fusewright.ir.nodes import Input
from fusewright.ops.pointwise import mapped
from fusewright.reference.bounds import Bounds, _elementwise
from fusewright.reference.interpreter import Interpreter
from tests.support import normal


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_extremes_and_poles_inside_an_interval(name):
    middle, radius, function = 20 * normal(500), np.abs(normal(500)), getattr(np, name)
    node, x = mapped(name, Input((), (500,), dt.float32, 0)), Bounds(middle, middle - radius, middle + radius)
    found = _elementwise(Interpreter([], {}), node, [x], function(middle))
    inside = function(np.linspace(x.low, x.high, 1000, dtype=np.float64)).astype(np.float32)
    assert found.admits(inside).all()
    has_no_pole = np.abs(inside).max(0) < 2
    assert not found.admits(inside.max(0) + np.float32(0.01))[has_no_pole].any()
    assert not found.admits(inside.min(0) - np.float32(0.01))[has_no_pole].any()
