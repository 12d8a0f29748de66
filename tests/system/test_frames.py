"""Generated host code must not map memory for each of its calls, however deep its caller's stack is."""

import resource

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.support import normal

STEPS = 100


def most_page_faults(function):
    """The most that one call takes, over callers whose frames end at any place in a chunk of CPython's stack."""

    def faults(depth):
        if depth:
            return faults(depth - 1)
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        function()
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    return max(min(faults(depth), faults(depth)) for depth in range(200))


@pytest.fixture(autouse=True)
def plain_calls_fault():
    def calls():
        for _ in range(STEPS):
            (lambda: None)()

    if most_page_faults(calls) < STEPS:
        pytest.skip("this Python keeps its stack's chunks, or the system does not count page faults")


def test_a_long_plan():
    @fw.jit
    def chain(x, w):
        for _ in range(STEPS):
            x = fw.tanh(x @ w)
        return x

    x, w = normal(32, 32), normal(32, 32) / 6
    assert most_page_faults(lambda: chain(x, w)) < STEPS / 4
    want = x.astype(np.float64)
    for _ in range(STEPS):
        want = np.tanh(want @ w)
    np.testing.assert_allclose(chain(x, w), want, atol=1e-5)


def test_a_long_graph(fresh_torch):
    def chain(x, w):
        for _ in range(STEPS):
            x = torch.tanh(x @ w)
        return x

    x, w = torch.randn(32, 32), torch.randn(32, 32) / 6
    ours = torch.compile(chain, backend="fusewright")
    torch.testing.assert_close(ours(x, w), chain(x, w))
    assert most_page_faults(lambda: ours(x, w)) < STEPS / 4
