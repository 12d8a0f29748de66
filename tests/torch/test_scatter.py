"""Scatters with a reduction and the backward passes of lookups, against eager."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.torch.support import agrees, assert_alike, compiled, left, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")
NO_LIBRARY = {"library_calls": False}


def floats(*shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def indices(high, *shape, device):
    return torch.randint(high, shape, device=device)


#: Each takes x [40, 24], values [600, 24] and a vector of 600 indices below 40.
CASES = {
    "index_add": lambda x, v, i: (x.index_add(0, i, v, alpha=-2), x.t().index_add(1, i.int(), v.t())),
    "index_reduce": lambda x, v, i: (
        x.index_reduce(0, i, v, "amax"),
        x.index_reduce(0, i, v, "mean", include_self=False),
    ),
    "scatter_add": lambda x, v, i: x.scatter_add(0, (i[:, None] + torch.arange(20, device=i.device)) % 40, v[:, :20]),
    "scatter_reduce": lambda x, v, i: x.scatter_reduce(0, i[:, None].expand_as(v), v, "amin", include_self=False),
    "scatter with reduce": lambda x, v, i: x.detach().scatter(1, i.view(40, 15) % 24, 1.5, reduce="multiply"),
    "index_put": lambda x, v, i: (
        x.index_put((i - 40,), v, accumulate=True),
        x.index_put((i, i % 24), v[0, 0], accumulate=True),
    ),
    "put": lambda x, v, i: x.put(i * 20 - 100, v[:, 0], accumulate=True),
    "in place": lambda x, v, i: x.detach()[:, 2:].index_add_(0, i[:5], v.detach()[:5, 2:]),
    "0-d": lambda x, v, i: x[0, 0].index_add(0, i[0] * 0, v[0, 0]),
    "no indices": lambda x, v, i: x.index_add(0, i[:0], v[:0]),
    "integers": lambda x, v, i: (x.long().index_reduce(0, i, (v * 9).long(), "mean"), (x > 1).index_add(0, i, v > 2)),
    "index_select": lambda x, v, i: x.index_select(0, i),
    "gather": lambda x, v, i: (x.gather(1, i.view(40, 15) % 24), x.gather(1, i[:40, None] % 24)),
    "index": lambda x, v, i: (x[i], x[:, i[:30] % 24], x[i.view(30, 20), i[:20] % 24]),
    "take": lambda x, v, i: x.take(i * 7),
    "embedding": lambda x, v, i: F.embedding(i.view(20, 30), x, padding_idx=3),
    "embedding by frequency": lambda x, v, i: F.embedding(i, x, scale_grad_by_freq=True),
    "histc": lambda x, v, i: (v.detach().histc(17, -1, 2), i.float().histc(40), (x.detach() * 0).histc(3)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", CASES)
def test_an_op_and_its_gradients_leave_nothing_to_pytorch(name, hardware):
    args = floats(40, 24, device=hardware), floats(600, 24, device=hardware), indices(40, 600, device=hardware)
    agrees(CASES[name], *args, tolerance=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3, "include_last_offset": True}], ids=["plain", "padded"])
def test_embedding_bag(mode, options, hardware):
    """One bag is empty, and one has only padding. The table has ties and NaN."""

    def function(table, ids, offsets, weights):
        return F.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights, **options)

    table, ids = torch.randint(-3, 3, (20, 24), device=hardware).float(), indices(20, 700, device=hardware)
    table[7, 5], ids[4:6], ids[6] = math.nan, 3, 7
    offsets = torch.tensor([0, 4, 4, 6, 40, 690, 700], device=hardware)
    agrees(function, table.requires_grad_(), ids, offsets, floats(700, device=hardware) if mode == "sum" else None)


@pytest.mark.parametrize("op", ["index_add", "scatter_add"])
def test_a_bad_index_raises_eager_s_error_though_its_sort_is_shared(op):
    def function(x, v, i):
        i = i if op == "index_add" else i[:, None].expand_as(v)
        return getattr(getattr(x, op)(0, i, v).sin(), op)(0, i, v)

    x, v, i = torch.randn(9, 32), torch.randn(30, 32), torch.randint(9, (30,))
    ours, _ = compiled(function)
    assert_alike(observe(ours, (x, v, i)), observe(function, (x, v, i)))
    for bad in (9, -1):
        i[4] = bad
        assert_alike(observe(ours, (x, v, i)), observe(function, (x, v, i)))


class Sage(torch.nn.Module):
    """GraphSAGE, with the ops that PyTorch Geometric uses."""

    def __init__(self, width, reduce):
        super().__init__()
        self.reduce = reduce
        self.layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(6))

    def aggregated(self, x, edges):
        messages, targets = x.index_select(-2, edges[0]), edges[1]
        index = targets.view(-1, 1).expand_as(messages)
        if self.reduce == "max":
            return messages.new_zeros(x.shape).scatter_reduce_(0, index, messages, "amax", include_self=False)
        count = messages.new_zeros(len(x)).scatter_add_(0, targets, messages.new_ones(len(messages))).clamp(min=1)
        return messages.new_zeros(x.shape).scatter_add_(0, index, messages) / count.view(-1, 1)

    def forward(self, x, edges):
        for of_neighbours, of_root in zip(self.layers[::2], self.layers[1::2], strict=True):
            x = (of_neighbours(self.aggregated(x, edges)) + of_root(x)).tanh()
        return x.square().mean()


class Recommender(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(50, 16, mode=mode) for mode in ("sum", "mean", "max"))
        self.dense, self.top = torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)

    def forward(self, dense, ids, offsets, clicks):
        features = torch.stack([self.dense(dense).relu(), *(bag(ids, offsets) for bag in self.bags)], 1)
        logits = self.top((features @ features.mT).flatten(1))
        return F.binary_cross_entropy_with_logits(logits[:, 0], clicks)


def trains_as_eager_does(model, *args, **settings):
    """Returns the explanation, and the bytes of the tensors that the forward pass saved."""
    (ours, explanation), saved = compiled(model, NO_LIBRARY, fullgraph=True, **settings), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.untyped_storage().nbytes()) or x, lambda x: x
    ):
        losses = [ours(*args), ours(*args)]
    first, second, want = (torch.autograd.grad(loss, model.parameters()) for loss in (*losses, model(*args)))
    torch.testing.assert_close(first, want, rtol=1e-4, atol=1e-6)
    assert all(map(torch.equal, first, second)) and not left(explanation), explanation
    return explanation, saved


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("reduce", "dynamic"), [("mean", False), ("mean", True), ("max", False)])
def test_a_graph_network_sorts_once_for_each_direction_and_stores_no_messages(reduce, dynamic, hardware):
    model, edges = Sage(32, reduce).to(hardware), indices(100, 2, 1500, device=hardware)
    explanation, saved = trains_as_eager_does(model, torch.randn(100, 32, device=hardware), edges, dynamic=dynamic)
    kernels = explanation.kernels
    assert sum("sort_index" in str(plan) for plan in explanation._parts(fw.Plan)) == 2
    assert max(saved) < 1500 * 32
    assert all("index_select" not in kernel.ops or len(kernel.ops) > 1 for kernel in kernels)


def test_a_recommender_leaves_nothing_to_pytorch(hardware):
    rand = functools.partial(torch.rand, device=hardware)
    offsets = torch.arange(0, 640, 20, device=hardware)
    trains_as_eager_does(Recommender().to(hardware), rand(32, 8), indices(50, 640, device=hardware), offsets, rand(32))


@pytest.mark.parametrize("shape", [(6,), (6, 4), (40, 64)])
def test_values_may_be_computed_from_the_tensor_that_they_update(shape, hardware):
    def function(x, i):
        x.index_add_(0, i, x * 0.5)
        return x.float().sum()

    x = torch.randn(shape, dtype=torch.float64, device=hardware)
    agrees(function, x, torch.arange(len(x), device=hardware).roll(-1) // 2 * 2)
