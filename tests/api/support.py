"""For tests of what a traced function means, which do not depend on how its kernels are made."""

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.api import specializations, trees
from fusewright.backends.cpu import compiler
from fusewright.plan import interpreted


@pytest.fixture
def no_compiler(monkeypatch, request):
    """Plans run on the reference interpreter, which saves a C++ compilation for each. A test of a device's do not."""
    if "device" in request.fixturenames:
        return
    monkeypatch.setattr(compiler, "compiler", lambda: None)
    monkeypatch.setattr(interpreted, "_warn", lambda: None)


@pytest.fixture
def plans(monkeypatch):
    """Grows by one for each plan that is built."""
    built, build = [], specializations.build_plan
    monkeypatch.setattr(specializations, "build_plan", lambda *args: built.append(1) or build(*args))
    return built


def plain(function=None, **_):
    return function or (lambda function: function)


def assert_agree(got, want, tolerance=1e-6):
    """Two trees of arrays and numbers, with the same dtypes and shapes."""
    got, want = trees.leaves(got), trees.leaves(want)
    assert len(got) == len(want)
    for position, (a, b) in enumerate(zip(got, want, strict=True)):
        if a is None or b is None or isinstance(b, str):
            assert a is b or a == b, position
            continue
        if torch.is_tensor(b):
            assert a.requires_grad == b.requires_grad, position
            a, b = a.detach().cpu(), b.detach().cpu()
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), position
        if a.dtype.kind == "f":
            rtol = tolerance if a.dtype.itemsize < 8 else tolerance * 1e-7
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol, err_msg=f"value {position}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"value {position}")


def assert_means_the_same(program, tolerance=1e-6):
    """A program takes `fw.jit` or a decorator that does nothing, and returns what it observed."""
    outcomes = []
    for jit in (fw.jit, plain):
        torch.manual_seed(0)
        outcomes.append(program(jit))
    assert_agree(*outcomes, tolerance)


def is_retraced(function, *args):
    return "traced again on every call" in str(function.plan(*args))
