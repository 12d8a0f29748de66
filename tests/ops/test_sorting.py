"""fw.sort, fw.top_k, fw.searchsorted and fw.sample. The oracles are NumPy and PyTorch's autograd."""

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from tests.ops.test_gradients import assert_gradients
from tests.support import assert_same, call, integers, normal


@pytest.mark.shared
@pytest.mark.parametrize(("shape", "axis"), [((5, 9, 3), 1), ((40, 6), 0), ((4, 1), 1), ((0, 5), 1), ((3, 0), 1)])
def test_sorts_along_any_axis(device, shape, axis):
    x = integers(*shape, dtype=np.float32)
    values, indices = call(device, lambda x: (fw.sort(x, axis), fw.argsort(x, axis, descending=True)), x)
    assert_same(values, np.sort(x, axis))
    assert_same(indices, np.argsort(-x, axis, kind="stable"))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_orders_nans_and_zeros_as_numpy_does(device, side):
    special = np.array([np.nan, -np.nan, 0.0, -0.0, np.inf, -np.inf], np.float32)
    function = fw.jit(lambda a, b: fw.searchsorted(a, b, side=side))
    for length in (0, 1, 7, 8, 300):
        row = np.sort(np.concatenate([special, integers(length, dtype=np.float32)])[:length])
        queries = np.concatenate([special, integers(594, dtype=np.float32) / 2]).reshape(3, -1)
        assert_same(call(device, function, row, queries), np.searchsorted(row, queries, side))


def test_searchsorted_takes_rows_a_sorter_and_other_dtypes(device):
    rows, queries = integers(4, 11), normal(4, 5, scale=5)
    got = call(device, lambda a, b: fw.searchsorted(a, b, sorter=fw.argsort(a)), rows, queries)
    assert_same(got, [np.searchsorted(np.sort(row), own) for row, own in zip(rows, queries, strict=True)])


@pytest.mark.shared
@pytest.mark.parametrize(("top_k", "top_p"), [(None, None), (5, None), (None, 0.7), (9, 0.5), (None, 0.0)])
def test_sample_inverts_the_distribution_of_the_likeliest(device, top_k, top_p):
    logits, uniform = normal(200, 30, dtype=np.float64), np.random.default_rng(0).random(200)
    logits[:, ::4], uniform[:2] = -np.inf, (0, np.nextafter(1, 0))
    got = call(device, lambda x, u: fw.sample(x, u, top_k=top_k, top_p=top_p), logits, uniform)
    for row, number, drawn in zip(logits, uniform, got, strict=True):
        order = np.argsort(-row, kind="stable")[: top_k or np.isfinite(row).sum()]
        totals = scipy.special.softmax(row[order]).cumsum()
        totals = totals if top_p is None else totals[: np.searchsorted(totals, top_p) + 1]
        assert drawn == order[min(np.searchsorted(totals, number * totals[-1], "right"), len(totals) - 1)]


@pytest.mark.shared
@pytest.mark.parametrize(("k", "axis"), [(3, 1), (20, 1), (11, 0), (0, 1)])
def test_gradients_go_to_the_elements_that_were_taken(device, k, axis):
    ours, theirs = lambda x: fw.top_k(fw.sin(x), k, axis=axis)[0] * 2, lambda x: x.sin().topk(k, axis).values * 2
    assert_gradients(device, ours, theirs, normal(12, 20, dtype=np.float64))


def test_a_saved_plan_sorts(tmp_path):
    x = normal(6, 70)
    fw.jit(lambda x: fw.searchsorted(fw.sort(x), x)).plan(x).save(tmp_path / "ranks.fw")
    assert_same(fw.load(tmp_path / "ranks.fw")(x), x.argsort().argsort())


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: fw.top_k(x, 5), fw.ArgumentError, r"k is 5, but it must lie in \[0, 4\]"),
        (lambda x: fw.top_k(x, -1), fw.ArgumentError, "k is -1"),
        (lambda x: fw.sort(x[0, 0]), fw.ShapeError, "a 0-d array has no axis"),
        (lambda x: fw.searchsorted(x, x.T), fw.ShapeError, "differ from the queries only in its last"),
        (lambda x: fw.searchsorted(x, x, side="up"), fw.ArgumentError, "side must be"),
        (lambda x: fw.searchsorted(x[0], x, sorter=fw.arange(1, 5)), fw.OutOfRangeError, "out of range"),
        (lambda x: fw.sample(x, 0.5, top_k=0), fw.ArgumentError, "at least one logit"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        fw.jit(function)(normal(3, 4))


def test_a_search_promotes_as_numpy_does():
    times = np.arange(1_700_000_000, 1_700_000_100)
    for rows, queries in ((times, 1_700_000_050.5), (times.astype(np.int32), np.float32([1.7000001e9, 1.7e9]))):
        assert_same(np.asarray(fw.searchsorted(rows, queries)), np.asarray(np.searchsorted(rows, queries)))


@pytest.mark.parametrize(
    ("row", "uniform"),
    [([0, np.nan], 0.5), ([-np.inf, -np.inf], 0.5), ([0, np.inf], 0.5), ([0, 1], -0.5), ([0, 1], np.nan), ([0, 1], 2)],
)
def test_sampling_refuses_what_gives_no_distribution(row, uniform):
    with pytest.raises(fw.OutOfRangeError, match="sample needs"):
        fw.sample(np.float32([[1, 2], row]), np.float32([0.5, uniform]))


def test_sampling_always_keeps_the_likeliest_and_takes_any_top_k():
    logits, uniform = normal(20, 7), np.random.default_rng(0).random(20)
    assert_same(fw.sample(logits, uniform, top_p=0.0), logits.argmax(-1))
    assert_same(fw.sample(logits, uniform, top_k=50), fw.sample(logits, uniform))


def test_a_missing_method_names_its_function():
    with pytest.raises(fw.TracingError, match=r"fw\.argsort"):
        fw.jit(lambda x: x.argsort())(normal(5))
