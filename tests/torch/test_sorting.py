"""Sorts, selections and searches under torch.compile, against eager with stable ties."""

import math

import pytest
import torch

from tests.torch.support import StableTies, agrees, assert_alike, compiled, left, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")


def with_ties(*shape, device):
    x = torch.randint(-6, 7, shape, device=device) / -2
    return x.where(x != 3, math.nan)


def agrees_with_stable_ties(function, *calls, **settings):
    ours, explanation = compiled(function, fullgraph=True, **settings)
    for args in calls:
        with StableTies():
            want = observe(function, args)
        assert_alike(observe(ours, args), want)
    assert not left(explanation), explanation
    return explanation


SELECTIONS = {
    "sort": lambda x: (*x.sort(0), *x.sort(descending=True, stable=True), x.argsort(), x.msort()),
    "topk": lambda x: (*x.topk(3), *x.topk(10, 0, largest=False), *x.topk(0)),
    "ranks": lambda x: (*x.kthvalue(4), *x.median(0, keepdim=True), *x.nan_to_num().median(1)),
    "0-d": lambda x: (*x[0, 0].sort(), *x[1, 1].topk(1), *x[2, 2].median(0), *x[:0].sort()),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_and_their_gradients(hardware, name):
    agrees_with_stable_ties(SELECTIONS[name], [with_ties(21, 12, device=hardware).t().requires_grad_()])


def test_lengths_may_change(hardware):
    calls = ([with_ties(3, n, device=hardware).requires_grad_()] for n in (40, 70, 90))
    agrees_with_stable_ties(lambda x: (*x.sort(), *x.topk(x.shape[1] // 4)), *calls, dynamic=True)


def test_searches_take_eagers_path_through_nans_and_disorder(hardware):
    def function(rows, queries, integers):
        return (
            torch.searchsorted(rows, queries),
            torch.searchsorted(rows, queries, side="right", sorter=rows.argsort(), out_int32=True),
            torch.bucketize(integers, rows[0].sort().values, right=True),
            torch.searchsorted(integers[0].sort().values, 3),
            torch.bucketize(queries.double() + 1e-12, rows[1].sort().values),
        )

    integers = torch.randint(9, (4, 6), device=hardware)
    agrees(function, with_ties(4, 19, device=hardware), with_ties(4, 30, device=hardware), integers)


def test_scatters_at_a_sorts_indices_need_no_table(hardware):
    def function(ids, rows, scores):
        order = ids.sort(stable=True).indices
        unsorted = torch.empty_like(rows)
        unsorted[order] = rows
        weights, chosen = scores.topk(12)
        return unsorted, torch.zeros_like(scores).scatter(1, chosen, weights.exp())

    rows, scores = (torch.randn(shape, device=hardware, requires_grad=True) for shape in ((50, 3), (5, 40)))
    explanation = agrees(function, torch.randint(7, (50,), device=hardware), rows, scores, theirs=None)
    ops = {op for kernel in explanation.kernels for op in kernel.ops}
    assert "scatter_distinct" in ops and "sort" in ops


def test_indices_of_a_longer_row_are_still_checked():
    agrees(lambda x: x.new_zeros(2, 3).scatter(1, x.topk(2).indices, x[:, :2]), torch.arange(12.0).view(2, 6))
