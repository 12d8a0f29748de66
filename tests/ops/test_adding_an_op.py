"""What docs/adding-an-op.md promises."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.ops import elementwise
from fusewright.ops.pointwise import FLOATING, PRIMITIVES, declare, pointwise
from fusewright.ops.trace import operation

PAGE = Path(__file__).parents[2] / "docs/adding-an-op.md"
USER = """
import sys
import numpy as np
import fusewright as fw
from fusewright import *

assert fw.__file__.startswith(sys.argv[1]) and cbrt is fw.cbrt


@fw.jit
def both(x, g):
    y, pullback = fw.vjp(lambda x: fw.softsign(fw.cbrt(x)), x)
    return y, pullback(g)[0]


x, g = np.random.default_rng(0).normal(0, 5, (2, 1001)).astype(np.float32)
size = np.abs(x.astype(np.float64)) ** (1 / 3)
y, gradient = both(x, g)
np.testing.assert_allclose(y, np.sign(x) * size / (1 + size), rtol=1e-6)
np.testing.assert_allclose(gradient, g / (3 * (size * (1 + size)) ** 2), rtol=1e-5)
assert len(both.plan(x, g).kernels) == 1
"""


def test_the_documented_ops_need_one_file(tmp_path):
    definitions = re.search(r"^@pointwise.*?(?=^x = )", PAGE.read_text(), re.S | re.M)[0]
    package = shutil.copytree(Path(fw.__file__).parent, tmp_path / "fusewright")
    with (package / "ops/elementwise/functions.py").open("a") as file:
        file.write(f"\n\n{definitions}")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    subprocess.run([sys.executable, "-c", USER, str(package)], env=environment, cwd=tmp_path, check=True)


def test_only_ops_are_exported():
    wrapper = operation(print).__code__
    assert {"add", "conj", "exp", "where"} < set(elementwise.__all__) < set(fw.__all__)
    assert all(getattr(fw, name).__code__ is wrapper for name in elementwise.__all__)


def test_a_primitive_needs_a_derivative_and_a_name_of_its_own():
    def exp(x, /):
        return np.exp(x)

    before = dict(PRIMITIVES)
    with pytest.raises(fw.ArgumentError, match="needs a derivative"):
        pointwise(FLOATING, "@exp({0})")(exp)
    with pytest.raises(fw.ArgumentError, match="already a primitive named 'exp'"):
        pointwise(FLOATING, "@exp({0})", derivative=lambda g, y, x: [g * y])(exp)
    assert before == PRIMITIVES


def test_a_back_end_takes_the_most_specific_c_template(monkeypatch):
    def trial(x):
        return x

    monkeypatch.setattr("fusewright.ops.pointwise.PRIMITIVES", {})
    with pytest.raises(fw.ArgumentError, match="ulp=2, which is neither"):
        declare(trial, "any({0})", ulp=2)
    templates = declare(trial, "any({0})", gpu={"f": "gpu({0})"}, cuda={"float32": "cuda({0})"}).spellings
    found = {
        backend: [templates[backend, x] for x in ("float32", "float64", "int8")] for backend in ("cpu", "cuda", "hip")
    }
    assert found == {
        "cpu": ["any({0})"] * 3,
        "cuda": ["cuda({0})", "gpu({0})", "any({0})"],
        "hip": ["gpu({0})", "gpu({0})", "any({0})"],
    }
