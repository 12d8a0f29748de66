"""A forward graph runs before autograd's node is made, wherever that cannot change the outcome."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fusewright.torch.runtime.early_launch import EarlyLaunch
from fusewright.torch.runtime.region_sequence import RegionSequence
from tests.torch.support import assert_alike, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture
def events(monkeypatch):
    """Has "regions" for each run of ours, and "wrappers" for each call of a forward graph by AOTAutograd's."""
    found, run, call = [], RegionSequence.run, EarlyLaunch.__call__
    monkeypatch.setattr(RegionSequence, "run", lambda *args: found.append("regions") or run(*args))
    monkeypatch.setattr(EarlyLaunch, "__call__", lambda *args: found.append("wrappers") or call(*args))
    return found


def counting(x, w, count):
    count += 1
    y = (x * w).sin()
    return y.sum(0) * count, y[1:], x[0]


def scaling(x, w, count):
    with torch.no_grad():
        w.mul_(2)
    return (x * w).sin() + count


def ignoring(x, w, count):
    return (x * w.detach()).sin() + count, w.argmax()


@pytest.mark.parametrize(("function", "is_early"), [(counting, True), (scaling, False), (ignoring, True)])
def test_a_graph_runs_early_unless_it_writes_a_tensor_with_a_gradient(function, is_early, hardware, events):
    ours = torch.compile(function, backend="fusewright", fullgraph=True)
    for _ in range(4):
        args = [torch.randn(shape, device=hardware, requires_grad=len(shape) > 0) for shape in [(3, 5), (5,), ()]]
        events.clear()
        assert_alike(observe(ours, args), observe(function, args))
    assert events[:2] == (["regions", "wrappers"] if is_early else ["wrappers", "regions"])


def test_a_subclass_is_unwrapped_first(events):
    ours = torch.compile(lambda x: (x * x).cos(), backend="fusewright")
    for a, b in torch.randn(3, 2, 5):
        y = ours(TwoTensor(a.clone(), b.clone()).requires_grad_())
        torch.testing.assert_close((y.a, y.b), ((a * a).cos(), (b * b).cos()))
    assert events == ["wrappers", "regions"] * 3


def test_checkpoints_and_autocast_see_the_same_graph(hardware, events):
    def function(x, w):
        with torch.autocast(hardware, enabled=False):
            exact = torch.linalg.multi_dot([x, w, w])
        return exact.tanh() + (x @ w).float()

    def gradients(run, *args):
        with torch.autocast(hardware, torch.bfloat16):
            y = checkpoint(run, *args, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), args)

    ours = torch.compile(function, backend="fusewright", fullgraph=True)
    for _ in range(3):
        args = [torch.randint(-2, 3, (8, 8), device=hardware).float().requires_grad_() for _ in range(2)]
        torch.testing.assert_close(gradients(ours, *args), gradients(function, *args), rtol=1e-4, atol=1e-4)
    assert events.count("wrappers") == 6


def test_a_call_that_autograd_refuses_leaves_no_results_behind():
    def refuse(_):
        raise ValueError("as arranged")

    ours, xs = torch.compile(torch.exp, backend="fusewright"), [torch.randn(5, requires_grad=True) for _ in range(4)]
    for x in xs:
        torch.testing.assert_close(ours(x), x.exp())
        with pytest.raises(ValueError, match="as arranged"), torch.autograd.graph.saved_tensors_hooks(refuse, refuse):
            ours(xs[0])
    with forward_ad.dual_level():
        torch.testing.assert_close(ours(xs[1]), xs[1].exp())
