"""The bodies of nested compile regions, cond, while_loop, scan and map are compiled, and mean what they do in eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

from fusewright.torch.partition import bodies
from fusewright.torch.runtime import control_flow
from tests.torch.support import agrees, assert_alike, compiled, left, observe, python_scan, trained

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]
OURS = {"library_calls": False}


@pytest.fixture
def randn(hardware):
    return lambda *shape, grad=False, **options: torch.randn(shape, device=hardware, requires_grad=grad, **options)


def python_while(goes_on, body, carried):
    carried = [x.clone() if torch.is_tensor(x) else x for x in carried]
    while goes_on(*carried):
        carried = body(*carried)
    return tuple(carried)


class Python:
    """The higher-order ops as plain Python, since PyTorch's own use torch.compile even in eager."""

    scan, while_loop = staticmethod(python_scan), staticmethod(python_while)
    cond = staticmethod(lambda predicate, first, second, operands: (first if predicate else second)(*operands))
    map = staticmethod(lambda body, xs, *others: torch.stack([body(x, *others) for x in xs]))


class Traced:
    scan, while_loop, cond, map = map(staticmethod, (scan, while_loop, torch.cond, map_rows))


def check(function, calls, theirs=(), **settings):
    """`function` takes the ops, and then a call's arguments."""
    ours, explanation = compiled(lambda *args: function(Traced, *args), OURS, **{"fullgraph": True, **settings})
    for args in calls:
        assert_alike(observe(ours, args), observe(lambda *args: function(Python, *args), args))
    assert left(explanation) == set(theirs) and explanation.kernels, explanation
    return explanation


class Block(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.norm, self.linear, self.p = nn.LayerNorm(16), nn.Linear(16, 16), p

    @nested_compile_region
    def forward(self, x):
        return x + F.dropout(F.gelu(self.linear(self.norm(x))), self.p)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)])
def test_a_repeated_region_is_compiled_once(dtype, dynamic, hardware, randn, monkeypatch):
    """On the CPU, a bfloat16 norm saves statistics of another dtype than the traced one."""
    graphs, rewrite = [], bodies.call_bodies
    monkeypatch.setattr(bodies, "call_bodies", lambda graph: graphs.append(graph) or rewrite(graph))
    model = trained(nn.Sequential(*(Block() for _ in range(4)))).to(hardware, dtype)
    ours, explanation = compiled(lambda model, x: model(x), OURS, fullgraph=True)
    for rows in (40, 23) if dynamic else (40,):
        x = randn(rows, 16, dtype=dtype, grad=True)
        if dynamic:
            torch._dynamo.mark_dynamic(x, 0)
        inputs, weights = [x, *model.parameters()], randn(rows, 16, dtype=dtype)
        got, want = ((y, *torch.autograd.grad(y, inputs, weights)) for y in (ours(model, x), model(x)))
        for mine, theirs in zip(got, want, strict=True):
            assert (mine - theirs).norm() <= (1e-5 if dynamic else 2e-2) * theirs.norm()
    assert len(graphs) == 4  # the model's two passes, and the region's
    assert not explanation.fallbacks and len(explanation.kernels) >= 4 * 4


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_each_call_of_a_region_draws_its_own_mask_and_differentiates_with_it(is_checkpointed, randn):
    @nested_compile_region
    def dropped(x):
        return F.dropout(x, 0.5) * x

    def function(x, y):
        run = (lambda z: checkpoint(dropped, z, use_reentrant=False)) if is_checkpointed else dropped
        return run(x), run(y)

    ours, explanation = compiled(function, fullgraph=True)
    masks = []
    for seed in (1, 2, 1):
        x, y = randn(400, grad=True), randn(400, grad=True)
        torch.manual_seed(seed)
        for given, result in zip((x, y), results := ours(x, y), strict=True):
            masks.append(result != 0)
            torch.testing.assert_close(result, 2 * given * given * masks[-1])
        sum(results).sum().backward()
        torch.testing.assert_close((x.grad, y.grad), (4 * x * masks[-2], 4 * y * masks[-1]))
    assert all(150 < mask.sum() < 250 for mask in masks) and not explanation.fallbacks
    assert torch.equal(masks[0], masks[4]) and not any(torch.equal(masks[0], other) for other in masks[1:4])


def test_a_region_writes_its_operand_in_place(randn):
    @nested_compile_region
    def attend(x, cache, place):
        cache.index_copy_(0, place, x.sin())
        return x + cache.sum(0)

    def function(x, first, second, place):
        own = second * 2
        return attend(attend(attend(x, first, place), second, place), own, place), own

    args = randn(1, 8), randn(6, 8), randn(6, 8), torch.tensor([4], device=randn(1).device)
    with torch.no_grad():
        explanation = agrees(function, *args, theirs={"clone_preserve_strides"})
    assert len(explanation.fallbacks) == 1  # only the tensor that is no input


def test_a_region_saves_a_buffer_that_the_next_call_updates(randn):
    @nested_compile_region
    def scaled(x, scale):
        return x * (scale + 1)

    def function(x, scale):
        scale.mul_(3)
        return scaled(scaled(x, scale), scale)

    def twice(run):
        return lambda x, scale: run(x, scale) + run(x, scale)

    args = randn(5, 8, grad=True), randn(5, 8)
    assert_alike(observe(twice(compiled(function, fullgraph=True)[0]), args), observe(twice(function), args))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(dynamic, randn):
    def function(ops, x, w, flag):
        return ops.cond(flag.sum() > 0, lambda x: (x @ w).sin(), lambda x: x.cos() * w[0], (x * 2,)) + 1

    sizes = (5, 9) if dynamic else (5, 5)
    flags = (randn(3).abs(), -randn(3).abs())
    calls = [(randn(n, 4, grad=True), randn(4, 4, grad=True), flag) for n, flag in zip(sizes, flags, strict=True)]
    check(function, calls, dynamic=dynamic)


def test_the_branches_of_a_cond_may_differ_in_size(randn):
    def function(ops, x):
        return ops.cond(x.sum() > 0, lambda x: x[:1].sin(), lambda x: x.cos(), (x,)).exp() * 2

    x = randn(6, 4).abs()
    check(function, [(x,), (-x,)])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="tracing refuses such a write")
def test_a_branch_or_a_loop_writes_an_input(randn):
    def function(ops, x, total):
        def step(x):
            total.add_(x)
            return (x * 2,)

        (y,) = ops.while_loop(lambda x: x.abs().max() < 20, step, (x,))
        return ops.cond(x.sum() > 0, lambda y: step(y)[0], lambda y: y + total, (y,)) + total

    x = randn(5, 4).abs()
    with torch.no_grad():
        check(function, [(x, randn(5, 4)), (-x, randn(5, 4))])


def test_a_loop_runs_any_number_of_times(randn):
    def function(ops, x, count):
        start = torch.zeros_like(count)
        return ops.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, x.sin() * 2 + i), (start, x))

    x = randn(4, 5).T
    check(function, [(x, torch.tensor(count, device=x.device)) for count in (3, 0, 1, 7)])


def test_a_loop_s_gradients(randn):
    def function(ops, x, w, count):
        start = torch.zeros_like(count)
        return ops.while_loop(lambda i, _: i < count, lambda i, x: (i + 1, (x @ w).tanh()), (start, x))[1]

    x, w = randn(5, 4, grad=True), randn(4, 4, grad=True)
    calls = [(x, w, torch.tensor(count, device=x.device)) for count in (3, 1, 2)]
    check(function, calls, {"_local_scalar_dense"}, fullgraph=False)


def test_a_loop_that_counts_in_python(randn):
    def function(ops, x):
        return ops.while_loop(lambda i, _: i < 40, lambda i, y: (i + 1, (y + x[i] * i).sin()), (0, x[0] * 0))[1]

    check(function, [(randn(40, 8),)])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dynamic", [True, False])
def test_scan(dynamic, randn, monkeypatch):
    def function(ops, h, xs, w):
        return ops.scan(lambda h, x: ((h @ w + x).tanh(), h * x), h, xs)

    monkeypatch.setattr(control_flow, "_STACKED_BYTES", 200)
    lengths = (7, 12) if dynamic else (1,)
    calls = [(randn(3, 4, grad=True), randn(n, 3, 4, grad=True), randn(4, 4, grad=True)) for n in lengths]
    check(function, calls, dynamic=dynamic)


def test_map_over_a_strided_tensor(randn):
    def function(ops, xs, w):
        return ops.map(lambda x, w: (x * w).sin().cumsum(-1), xs.transpose(0, 1), w)

    check(function, [(randn(3, 5, 7, grad=True), randn(7, grad=True))])


def test_bodies_within_bodies(randn):
    def function(ops, xs):
        def halved(x):
            return ops.while_loop(lambda x: x.abs().max() > 1, lambda x: (x / 2,), (x,))[0]

        return ops.map(lambda x: ops.cond(x.sum() > 0, halved, lambda x: x.exp(), (x,)), xs)

    check(function, [(randn(9, 4) * 3,) for _ in range(2)])


def test_an_error_in_a_body_is_eager_s():
    def function(ops, x, index):
        return ops.cond(x.sum() > 0, lambda x: x[index] * 2, lambda x: x[:2] * 3, (x,))

    x = torch.rand(5)
    check(function, [(sign * x, torch.tensor(index)) for sign, index in ((1, [0, 4]), (1, [0, 5]), (-1, [0, 5]))])


def test_reduce_overhead_follows_each_call_s_predicate(randn):
    @nested_compile_region
    def step(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin() - 1, lambda x: x.cos() + 1, (x,))

    ours, x = torch.compile(lambda x: step(step(x)), backend="fusewright", mode="reduce-overhead"), randn(64).abs()
    for _ in range(6):
        want = x.neg_()
        for _ in range(2):
            want = want.sin() - 1 if want.sum() > 0 else want.cos() + 1
        torch.testing.assert_close(ours(x), want)


def test_reduce_overhead_replays_regions_and_scans(randn):
    @nested_compile_region
    def step(x, total):
        total.add_(x)
        return x.sin() + total

    def function(ops, x, total):
        return ops.scan(lambda h, row: (h + row, h * row), x[0] * 0, step(step(x, total), total))

    for run in (function, lambda _, x, total: step(step(x, total), total)):
        ours = torch.compile(run, backend="fusewright", mode="reduce-overhead", fullgraph=True)
        mine, theirs = torch.zeros_like(randn(6, 8)), torch.zeros_like(randn(6, 8))
        with torch.no_grad():
            for _ in range(5):
                x = randn(6, 8)
                torch.testing.assert_close((ours(Traced, x, mine), mine), (run(Python, x, theirs), theirs))
