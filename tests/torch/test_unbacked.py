"""Ops fuse after a size or a number that depends on a tensor's values, and no such value makes them wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.decorators import mark_unbacked
from torch.utils.checkpoint import checkpoint

from fusewright.api.specializations import Specialization
from tests.torch.support import assert_alike, compiled, left, observe

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]
ROWS, ITEM = 24, "_local_scalar_dense"


@pytest.fixture(autouse=True)
def captured():
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        yield


def rows_and_mask(count, device, grad=True):
    x = torch.randn(ROWS, 8, device=device, requires_grad=grad)
    return x, torch.randperm(ROWS, device=device) < count, torch.randn(8, 8, device=device, requires_grad=grad)


def check(function, calls, theirs, options=None):
    ours, explanation = compiled(function, options, fullgraph=True)
    for args in calls:
        assert_alike(observe(ours, args), observe(function, args), 1e-4)
    assert left(explanation) == set(theirs), explanation
    assert len(explanation._graphs) <= 2, "Dynamo traced again"
    return explanation


def assigned(x, mask, w):
    y = x.cos()
    y[mask] = x[mask].exp() * w[0]
    return y


AFTER_MASKS = {
    "pointwise": (lambda x, mask, w: (x * 2)[mask].sin() + w[0], {"nonzero"}),
    "norm": (lambda x, mask, w: F.layer_norm(x[mask], (8,), w[0], w[1]).sin().mean(0), {"nonzero"}),
    "assignment": (assigned, {"nonzero"}),
    "elements": (lambda x, mask, w: x[mask[:, None] & (x > 0)].exp().sum() * w, {"nonzero"}),
    "columns": (lambda x, mask, w: x.T[:, mask].tanh(), {"nonzero"}),
    "masked_select": (lambda x, mask, w: x.detach().masked_select(mask[:, None]).cos() * 2, {"masked_select"}),
    "nonzero": (lambda x, mask, w: (mask[:, None] & (x > 0)).nonzero() * 2 + 1, {"nonzero"}),
    "unique": (lambda x, mask, w: (x.detach()[mask] * 3).long().unique().abs().cumsum(0), {"nonzero", "_unique2"}),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", AFTER_MASKS)
def test_any_number_of_rows(name, hardware):
    function, theirs = AFTER_MASKS[name]
    check(function, [rows_and_mask(count, hardware) for count in (5, 0, 1, ROWS)], theirs)


def test_a_gather_by_a_mask_fuses_with_the_ops_around_it(hardware):
    calls = [rows_and_mask(7, hardware, grad=False)]
    assert len(check(AFTER_MASKS["pointwise"][0], calls, {"nonzero"}).kernels) == 1


def test_two_lengths_may_be_equal_or_not(hardware):
    def function(x, mask, _):
        first, second = x[mask], x[~mask]
        return (first[:, None] - second).square().sum(-1), torch.cat([first.sin(), second]).flip(0)

    check(function, [rows_and_mask(count, hardware, grad=False) for count in (12, 5, 23, 0)], {"nonzero"})


@pytest.mark.sampled(0)
def test_a_matmul_of_any_number_of_rows(emulated_torch):
    calls = [rows_and_mask(count, "cpu") for count in (20, 0, 2)]
    check(lambda x, mask, w: (x[mask] @ w).tanh(), calls, {"nonzero"}, {"library_calls": False})


def test_experts_take_their_tokens_by_counts(hardware):
    def function(x, experts, w):
        order = experts.argsort(stable=True)
        counts = (experts[:, None] == torch.arange(3, device=x.device)).sum(0).tolist()
        results = [F.silu(tokens @ weight) for tokens, weight in zip(x[order].split(counts), w, strict=True)]
        return torch.zeros_like(x).index_add(0, order, torch.cat(results))

    def call(*counts):
        experts = torch.arange(3).repeat_interleave(torch.tensor(counts))[torch.randperm(ROWS)].to(hardware)
        return rows_and_mask(0, hardware)[0], experts, torch.randn(3, 8, 8, device=hardware, requires_grad=True)

    check(function, [call(8, 8, 8), call(0, 22, 2)], {ITEM}, {"library_calls": False})


def test_numbers_from_tensors(hardware):
    def function(x, mask, _):
        count, top = mask.sum().item(), x.detach().max().item()
        return (x * count - top).clamp(max=top).sin(), torch.arange(count, device=x.device) * top

    check(function, [rows_and_mask(count, hardware) for count in (3, 0, 1, 17)], {ITEM})


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot trace such a power")
def test_a_number_that_a_plan_would_fix_is_left_to_pytorch(hardware):
    """Eager also rejects a negative power of integers."""

    def function(x, mask, _):
        return (x * 3).long() ** (mask.sum() - 1).item() + 1

    check(function, [rows_and_mask(count, hardware, grad=False) for count in (3, 0, 1, 2)], {ITEM, "pow"})


def test_a_squeeze_follows_the_real_length(hardware):
    calls = [rows_and_mask(count, hardware, grad=False) for count in (3, 1)]
    check(lambda x, mask, _: x[mask].sin().squeeze(0), calls, {"nonzero"})


@pytest.mark.sampled(0)
def test_a_checkpoint(hardware):
    def function(x, mask, w):
        return checkpoint(lambda y: F.layer_norm(y, (8,), w[0]).softmax(1).sin(), x[mask], use_reentrant=False)

    check(function, [rows_and_mask(count, hardware) for count in (6, 0)], {"nonzero"})


def test_a_marked_input_is_traced_once_and_needs_few_plans(hardware, monkeypatch):
    def function(x, total):
        total += x.sum(0)
        return (x.sin() * 2).softmax(1)

    made, make = [], Specialization.__init__
    monkeypatch.setattr(Specialization, "__init__", lambda *args: (made.append(None), make(*args))[1])
    ours, explanation = compiled(function, fullgraph=True)
    for rows in (5, 1, 0, *range(2, 200, 3)):
        x, total = torch.randn(rows, 8, device=hardware), torch.randn(8, device=hardware)
        mark_unbacked(x, 0)
        want = observe(function, (x, total))
        assert_alike(observe(ours, (x, total), copies=False), want, 1e-4)
    assert len(explanation._graphs) == 1 and not explanation.fallbacks
    assert len(made) <= 8


def test_nothing_is_written_ahead_of_a_runtime_assertion(hardware):
    def function(x, mask, state):
        count = mask.sum().item()
        torch._check(count < 5)
        state.add_(1)
        return x.sin() * count

    calls = [rows_and_mask(count, hardware, grad=False) for count in (3, 4, 5)]
    check(function, calls, {ITEM})
    x, mask, state = calls[-1]
    before = state.clone()
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(function, fullgraph=True)[0](x, mask, state)
    assert torch.equal(state, before)
