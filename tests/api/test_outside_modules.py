"""Outside values under autograd and torch.compile, such as a module's. Eager is the oracle."""

import gc
import itertools
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fusewright as fw
from tests.api.support import assert_agree, assert_means_the_same, is_retraced, plain
from tests.support import normal

pytestmark = pytest.mark.usefixtures("no_compiler")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        y = x @ self.linear.weight.T + self.linear.bias
        with torch.no_grad():
            self.seen += y.mean(0)
        return y * y if self.training else y


class Network(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.blocks, self.tail = nn.ModuleList([Block(), Block()]), nn.Sequential(Block())
        self.gains = nn.ParameterDict({"a": nn.Parameter(torch.randn(4))})
        self.counts, self.steps, self.penalty = counts, 0, 0

    def forward(self, x):
        for block in self.blocks[:-1]:
            x = block(x)
        x = self.tail(self.blocks[-1](x)) * self.gains["a"]
        if self.counts:
            self.steps += 1
            self.penalty = (x * x).sum() / self.steps
        return x + 1e-3 * sum((p * p).sum() for p in self.tail.parameters())


@pytest.mark.parametrize("counts", [False, True], ids=["guarded", "retraced"])
def test_a_module_trains_as_it_does_in_eager(counts):
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # from then on, Dynamo patches nn.Module

    def program(jit):
        model, seen = Network(counts), []
        compiled, optimizer = jit(model), torch.optim.SGD(model.parameters(), lr=0.01, weight_decay=0.1)
        for step in range(4):
            model.train(step != 1)
            if step == 2:
                model.blocks.append(Block())
                model.tail[0].register_forward_hook(lambda module, args, result: result * 0.5)
            optimizer.zero_grad()
            (compiled(torch.randn(5, 4)).sum() + model.penalty).backward()
            optimizer.step()
            seen.append([None if p.grad is None else p.grad.clone() for p in model.parameters()])
        assert jit is plain or is_retraced(compiled, torch.randn(5, 4)) == counts
        return seen, list(model.buffers()), model.steps

    assert_means_the_same(program, 1e-4)


def test_the_backward_pass_does_not_run_the_function_again():
    def program(jit):
        state = types.SimpleNamespace(gain=2.0, calls=0)

        def function(w):
            state.calls += 1
            return (w * w * w * torch.randn(3) * state.gain).sum()

        compiled, w = jit(function), torch.randn(3, requires_grad=True)
        losses = [compiled(w), compiled(w)]
        state.gain = 5.0
        (first,) = torch.autograd.grad(losses[0] + 2 * losses[1], w, create_graph=True)
        return first, torch.autograd.grad(first.sum(), w), state.calls

    assert_means_the_same(program, 1e-5)


def test_a_pullback_keeps_the_values_of_its_call():
    v, w, rng = normal(3), normal(3, seed=1), np.random.default_rng(0)
    want = 2 * v * w
    pullback = fw.vjp(lambda a, b: a * b * w, v, v)[1]
    noisy, of_noisy = fw.vjp(lambda a: a * rng.random(3), np.ones(3))
    v += 1
    w *= 2
    assert_agree(sum(pullback(np.ones(3, np.float32))), want)
    assert_agree(of_noisy(np.ones(3))[0], noisy)


@pytest.mark.parametrize("counts", [False, True], ids=["guarded", "retraced"])
def test_no_array_of_a_past_call_is_kept(counts):
    model, steps = types.SimpleNamespace(weight=normal(3)), itertools.count()
    compiled, x = fw.jit(lambda x: fw.softmax(x * model.weight) * (next(steps) if counts else 1)), normal(3)
    compiled(x)
    references = [weakref.ref(x), weakref.ref(model.weight)]
    model.weight = x = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.usefixtures("fresh_torch")
@pytest.mark.parametrize("counts", [False, True], ids=["guarded", "retraced"])
def test_outside_values_under_torch_compile(counts):
    def program(jit):
        layers, state = nn.ModuleList([nn.Linear(4, 4)]), types.SimpleNamespace(steps=1, activation=abs)

        @jit
        def inner(x):
            state.steps += counts
            for layer in layers:
                x = state.activation(x @ layer.weight.T) * state.steps + torch.arange(4.0)
            return x

        def outer(x):
            return inner(x.sin()).sum()

        function, seen = torch.compile(outer, backend="aot_eager", fullgraph=not counts) if jit is fw.jit else outer, []
        for step in range(4):
            if step == 1:
                layers.append(nn.Linear(4, 4))
            if step == 2:
                state.activation = lambda x: x * x
            seen.append(torch.autograd.grad(function(torch.randn(3, 4)), [layer.weight for layer in layers]))
        return seen, state.steps

    assert_means_the_same(program, 1e-4)
