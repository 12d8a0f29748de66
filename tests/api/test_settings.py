"""`tune=True` and `batch_invariant=True`, on `fw.jit` and under torch.compile."""

import copy

import numpy as np
import pytest
import scipy.special
import torch

import fusewright as fw
from fusewright.api import autotune
from fusewright.runtime import stopwatch
from tests.support import assert_close, assert_same, call, normal
from tests.torch.support import agrees


def rows(x, w):
    return fw.softmax(x), fw.layer_norm(x, w), fw.sum(x * w, axis=-1)


@pytest.mark.parametrize("length", [7, 1000, 9001, 140_000])
def test_a_row_has_the_same_bits_in_any_batch(device, length):
    """Alone, a row has other strides and another alignment too, and nothing tells it from a weight."""
    many = {7: 70_000, 1000: 9}.get(length, 2) if device == "emulator" else max(20, 2**22 // length)
    function = fw.jit(rows if length < 10**5 else lambda x, w: (fw.var(x, axis=-1),), batch_invariant=True)
    x, w = normal(min(many, 10_000) if device == "emulator" else many, length, mean=1), normal(length)
    whole = call(device, function, x, w)
    for part in (np.s_[1:2], *[np.s_[:3]] * (device != "emulator")):
        for got, want in zip(call(device, function, x[part], w), whole, strict=True):
            assert_same(got, want[part])
    wide = x[:2].astype(np.float64)
    assert_close(whole[0][:2], scipy.special.softmax(wide, -1) if length < 10**5 else wide.var(-1), ulps=16)


def test_a_column_has_the_same_bits_beside_any_others(device):
    function, x = fw.jit(lambda x: fw.sum(x, axis=0), batch_invariant=True), normal(1500, 40)
    whole = call(device, function, x)
    assert_close(whole, x.sum(0, np.float64), ulps=8, floor=40)
    for part in (np.s_[3:4], np.s_[1:8]):
        assert_same(call(device, function, x[:, part].copy()), whole[part])


def test_the_back_end_is_batch_invariant_too(hardware, fresh_torch):
    function = torch.compile(lambda x: x.sum(-1), backend="fusewright", options={"batch_invariant": True})
    x = torch.randn(64, 300_000, device=hardware)
    whole = function(x)
    assert torch.equal(function(x[:1]), whole[:1]) and torch.equal(function(x[5:8]), whole[5:8])
    torch.testing.assert_close(whole.double(), x.double().sum(-1), rtol=0, atol=1e-3)


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Each candidate is really run and timed, but the second is made to win. Two are enough for that."""
    seen, real = [], stopwatch.microseconds

    def microseconds(replay):
        seen.append(real(replay))
        return 1.0 if len(seen) == 2 else 2.0

    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(stopwatch, "microseconds", microseconds)
    monkeypatch.setattr(autotune, "CANDIDATES", ({}, {"work": 0.25, "threads": 2}))
    return seen


def accumulate(total, x):
    total += fw.sum(x, axis=0)


def test_tuning_writes_once_keeps_the_winner_and_remembers_it(hardware, timings):
    x, total = torch.randn(200, 4096, device=hardware), torch.ones(4096, device=hardware)
    function, usual = fw.jit(accumulate, tune=True), fw.jit(accumulate).plan(total, x)
    assert function.plan(total, x).kernels[0].source == usual.kernels[0].source and not timings
    for calls, tuned in enumerate([function, function, copy.copy(fw.jit(accumulate, tune=True))], 1):
        tuned(total, x)
        torch.testing.assert_close(total.double(), 1 + calls * x.double().sum(0), rtol=0, atol=1e-4)
        assert len(timings) == 2 and tuned.plan(total, x).kernels[0].source != usual.kernels[0].source


def test_max_autotune_tunes(hardware, timings, fresh_torch):
    x = torch.randn(200, 4096, device=hardware)
    got = torch.compile(lambda x: x.sum(0), backend="fusewright", mode="max-autotune")(x)
    torch.testing.assert_close(got.double(), x.double().sum(0), rtol=0, atol=1e-4)
    assert len(timings) == 2
    agrees(lambda x: x.softmax(0), x.requires_grad_(), options={"tune": True})


@pytest.mark.gpu
def test_a_first_call_inside_a_cuda_graph_is_not_timed(timings):
    x, function = torch.randn(200, 4096, device="cuda"), fw.jit(lambda x: fw.sum(x, axis=0), tune=True)
    fw.jit(function.__wrapped__)(x)  # loading a module is not allowed in there either
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = function(x)
    graph.replay()
    torch.testing.assert_close(got, x.sum(0), rtol=0, atol=1e-4)
    assert not timings and function(x) is not None and len(timings) == 2


@pytest.mark.parametrize("name", ["tune", "batch_invariant"])
def test_settings_are_checked(name):
    with pytest.raises(fw.ArgumentError, match=f"{name} must be True or False"):
        fw.jit(rows, **{name: 1})
    with pytest.raises(fw.ArgumentError, match="for the automatic schedules"):
        fw.jit(rows, schedule=lambda s: None, **{name: True})
