"""Arguments, results, closures, and when a plan is reused."""

import collections
import copy
import dataclasses
import functools
import math
import pickle
import queue
import types

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.support import assert_close, assert_same, bfloat16, normal, plan, run
from tests.torch.support import trained

Pair = collections.namedtuple("Pair", "low high")
OFFSET = np.zeros(4, np.float32)


def masked_norm(x, mask, w, b):
    return fw.layer_norm(x * mask, w, b, eps=1e-3)


def test_a_new_row_count_reuses_the_plan(device):
    function, w, plans = fw.jit(masked_norm), normal(1600, dtype=bfloat16), set()
    for rows in (1600 // 2, 37, 1, 1600, 2049):
        x = normal(rows, 1600, dtype=bfloat16)
        got, wide = run(device, function, x, np.ones_like(x), w, w), x.astype(np.float64)
        centred = wide - wide.mean(-1, keepdims=True)
        assert_close(got, (centred / np.sqrt(wide.var(-1, keepdims=True) + 1e-3) + 1) * w.astype(float), 0.51, floor=1)
        plans.add(plan(device, function, x, x, w, w))
    assert [len(only.kernels) for only in plans] == [1]


def test_lengths_that_happened_to_be_equal_may_differ_later():
    function = fw.jit(lambda x, y: x[:, None] * y)
    assert function.plan(normal(64), normal(64)) is function.plan(normal(50), normal(128))
    with pytest.raises(fw.ShapeError):
        (add := fw.jit(fw.add))(normal(64), normal(64)), add(normal(64), normal(50))


def test_one_function_serves_every_layout(device):
    function, base = fw.jit(lambda x: x * 2 + fw.sum(x, axis=1, keepdims=True)), np.round(normal(70, 130) * 9)
    views = [
        base[:32, :64].copy(),
        base[:32, :64],
        base[:64, :32].T,
        base[31::-1, 1:65],
        base[:32, ::-2][:, :64],
        np.broadcast_to(base[0, :64], (32, 64)),
        base.reshape(-1)[1:2049].reshape(32, 64),
        base[:1],
        base[:, :1],
        base[:0],
    ]
    for x in views:
        assert_same(run(device, function, x), x * 2 + x.sum(1, keepdims=True), signed_zeros=False)


def test_nested_arguments_and_results():
    @fw.jit
    def function(batch, *, bounds):
        (x, y), name = batch["arrays"], batch["name"]
        return {name: [fw.clip(x + y, *bounds), None], "bounds": Pair(bounds.low * 2, x.shape[0]), "same": x}

    x, y = normal(9), normal(9, seed=1)
    for low in (-0.5, 0.25):
        got = function({"arrays": [x, y], "name": "sum"}, bounds=Pair(low, 1.0))
        assert_same(got["sum"][0], np.clip(x + y, low, 1.0))
        assert got["sum"][1] is None and got["bounds"] == Pair(2 * low, 9) and got["same"] is x


def test_equal_results_do_not_share_memory():
    x = normal(5)
    a, b, view = fw.jit(lambda v: (v + 1, v + 1, v[::-1]))(x)
    assert not np.shares_memory(a, b) and not np.shares_memory(view, x)
    assert_same(a, b)


def test_numbers_are_run_time_values(device):
    @fw.jit
    def step(x, rate, count):
        return x * (1 - rate**count) / x.shape[-1] ** 0.5 + count

    x, plans = normal(40, dtype=np.float64), set()
    for rate, count in [(0.9, 1), (0.5, -3), (2.0, 0), (0.25, 2)]:
        assert_same(run(device, step, x, rate, count), x * (1 - rate**count) / 40**0.5 + count)
        plans.add(plan(device, step, x, rate, count))
    assert len(plans) == 1


def test_python_may_branch_on_numbers_and_lengths():
    def function(x, times, scale):
        assert isinstance(times, int) and isinstance(scale, float) and isinstance(x.shape[0], int)
        for _ in range(times):
            x = x + (math.sqrt(scale) if scale > 1 and len(x) > 2 else scale)
        return x

    compiled = fw.jit(function)
    for length, times, scale in [(3, 2, 4.0), (3, 2, 9.0), (3, 1, 9.0), (3, 1, 0.5), (2, 1, 9.0), (3, 2, 4.0)]:
        assert_same(compiled(np.ones(length), times, scale), function(np.ones(length), times, scale))


def test_an_int_that_stops_fitting_is_refused():
    add, x = fw.jit(lambda v, n: v + n), np.zeros(3, np.int8)
    assert add(x, 127).tolist() == [127] * 3
    with pytest.raises(fw.ArgumentError, match="128 does not fit int8"):
        add(x, 128)


def test_static_values_and_constants_are_part_of_the_key():
    @fw.jit(static=("factor", "apply"))
    def function(x, factor, apply=None, negate=False, dtype=None):
        assert isinstance(factor, int | float)
        x = apply(x * factor) if apply else x * factor
        return (-x if negate else x).astype(dtype or x.dtype)

    x = np.arange(1, 4)
    assert_same(function(x, 2), x * 2)
    assert_same(function(x, 2.0), x * 2.0)
    assert_same(function(x, factor=0.0), np.float64([0.0] * 3))
    assert_same(function(x, factor=-0.0), np.float64([-0.0] * 3))
    assert_same(function(x, 3, fw.square, True, np.int8), np.int8(-9 * x * x))
    assert function.plan(x, 2) is function.plan(x, 2) is not function.plan(x, 3)
    with pytest.raises(fw.ArgumentError, match="static names"):
        fw.jit(lambda x: x, static="y")
    with pytest.raises(fw.ArgumentError, match=r"cannot pass a object.*static"):
        function(x, 1, negate=object())


def test_closure_arrays_are_read_at_each_call(monkeypatch):
    weight, scale, table = np.ones(4, np.float32), 2.0, {"rows": [np.zeros(4, np.float32)]}

    def helper(x):
        return x + table["rows"][0] + OFFSET

    def function(x):
        return helper(x * (weight * scale)[::-1])  # on its own, NumPy would compute this once

    compiled, x = fw.jit(function), normal(4)
    first = compiled.plan(x)

    def agrees():
        return np.array_equal(compiled(x), helper(x * (weight * scale)[::-1]))

    assert agrees()
    weight[0] = 5
    assert agrees()
    weight, table = normal(4, seed=1), {"rows": [normal(4, seed=2)]}
    monkeypatch.setitem(globals(), "OFFSET", normal(4, seed=3))
    assert agrees() and compiled.plan(x) is first and len(compiled._specializations) == 1
    scale = 3.0
    assert agrees()
    weight = np.ones(1)
    assert agrees()


def test_arrays_on_objects_are_read_at_each_call():
    @dataclasses.dataclass(eq=False)
    class Layer:
        weight: np.ndarray
        gain: float = 1.0

        @property
        def scaled(self):
            return self.weight * self.gain

        @fw.jit
        def __call__(self, x):
            return x * self.scaled

    first, second, x = Layer(normal(4)), Layer(normal(4, seed=1)), normal(4, seed=2)
    outer = fw.jit(functools.partial(lambda layer, v: layer(v) + 1, second))
    bound = second.__call__
    through_bound = fw.jit(lambda v: bound(v) + 1)
    for _ in range(2):
        assert_same(first(x), x * first.scaled)
        assert_same(through_bound(x), x * second.scaled + 1)
        assert_same(outer(x), x * second.scaled + 1)
        first.weight, second.weight[0], second.gain = normal(4, seed=3), 7, 0.5
    assert fw.check(first.__call__, x).error < 1e-6 and isinstance(first.weight, np.ndarray)


def test_a_module_s_parameters_are_read_at_each_call():
    module, x = trained(torch.nn.LayerNorm(8)), torch.randn(3, 8)
    function = fw.jit(lambda v: fw.layer_norm(v, module.weight, module.bias, module.eps))
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(function(x), module(x))
            module.weight, module.eps = torch.nn.Parameter(torch.randn(8)), 0.5
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), module.weight) for f in (function, module)))


def test_closure_arrays_can_be_written_and_rebound():
    state = types.SimpleNamespace(cache=np.zeros((4, 2)), steps=np.zeros((), int))

    @fw.jit
    def store(slot, k):
        state.cache[slot] = k
        state.steps += 1

    store(1, np.ones(2))
    store(3, np.full(2, 2.0))
    assert state.cache[:, 0].tolist() == [0, 1, 0, 2] and state.steps == 2

    @fw.jit
    def rebind(k):
        state.cache = state.cache + k

    old = state.cache
    rebind(np.ones(2))
    assert state.cache[:, 0].tolist() == [1, 2, 1, 3] and old[:, 0].tolist() == [0, 1, 0, 2]


def test_arrays_made_inside_the_function_are_constants():
    function = fw.jit(lambda x: (np.arange(3) * x + np.float32(2), np.ones(2)))
    total, ones = function(np.ones(3))
    ones[0] = 5
    assert total.tolist() == [2, 3, 4] and function(np.ones(3))[1].tolist() == [1, 1]


def test_one_array_passed_twice_sees_its_own_write(device):
    def function(a, b):
        a += 1
        return b * 2

    compiled = fw.jit(function)
    for aliased in (False, True, False):
        x, y = np.arange(50.0), np.arange(50.0)
        assert_same(run(device, compiled, x, x if aliased else y), (np.arange(50.0) + aliased) * 2)
        assert_same(x, np.arange(50.0) + 1)


def test_one_array_passed_three_times():
    def function(a, b, c):
        c += a
        return a + b

    x = np.arange(5.0)
    assert_same(fw.jit(function)(x, x, x), np.arange(5.0) * 4)


def test_a_plan_for_aliases_does_not_serve_separate_arrays():
    assign, x, y = fw.jit(lambda a, b: a.__setitem__(..., b)), np.zeros(4), np.ones(4)
    assign(x, x)
    assign(x, y)
    assert_same(x, y)


def test_overlap_is_checked_on_every_call():
    add, x = fw.jit(lambda a, b: a.__iadd__(b)), np.arange(40.0)
    assert add(head := x[:20], x[20:]) is head
    before = x.copy()
    with pytest.raises(fw.ArgumentError, match="overlap in memory"):
        add(x[:20], x[1:21])
    for target in (np.broadcast_to(x[:1], 20), np.lib.stride_tricks.as_strided(x, (20,), (0,))):
        with pytest.raises(fw.ArgumentError, match=r"read-only|share memory"):
            add(target, np.ones(20))
    assert_same(x, before)
    add(x[::2], x[1::2])  # interleaved, but no element is shared
    assert_same(x[::2], before[::2] + before[1::2])


def test_code_written_against_the_array_api_traces():
    def masked_maximum(x):
        xp = x.__array_namespace__()
        lowest = xp.finfo(x.dtype).min if x.dtype == np.float32 else xp.iinfo(x.dtype).min
        return xp.max(xp.where(x < 0, x, lowest), axis=1)

    for x in (normal(20, 2), (normal(20, 2) * 9).astype(np.int16)):
        assert_same(fw.jit(masked_maximum)(x), masked_maximum(x))


def branches(x):
    if x.sum() > 0:
        return x
    return -x


STEERED = {
    "if x.sum() > 0:": branches,
    "float(x[0])": lambda x: float(x[0]),
    "x[0].item()": lambda x: x[0].item(),
    "max(x[0], x[1])": lambda x: max(x[0], x[1]),
    "range(x.argmax())": lambda x: range(x.argmax()),
    "np.allclose(x, 0)": lambda x: np.allclose(x, 0),
    "np.asarray(x)": lambda x: np.asarray(x),
}


@pytest.mark.parametrize("text", STEERED)
def test_values_cannot_steer_python_and_the_refusal_quotes_the_line(text):
    with pytest.raises(fw.TracingError, match=r"fw\.where") as refusal:
        fw.jit(lambda x: STEERED[text](x * 2))(normal(3))
    line = STEERED[text].__code__.co_firstlineno + (STEERED[text] is branches)
    assert str(refusal.value).startswith(f"{__file__}:{line}: ") and text in str(refusal.value)


def test_a_traced_array_cannot_outlive_its_trace():
    hidden = queue.SimpleQueue()  # in which no traced value can be found and made real
    fw.jit(lambda x: hidden.put(x * 2))(normal(3))
    leaked = hidden.get()
    for use in (fw.jit(lambda x: x + leaked), lambda x: x + leaked, lambda _: np.asarray(leaked)):
        with pytest.raises(fw.FusewrightError, match="trace"):
            use(normal(3))


def test_many_operands(device):
    parts = [normal(3, seed=seed) for seed in range(130)]
    assert_same(run(device, lambda xs: fw.concat(xs), parts), np.concatenate(parts))


@fw.jit
def doubled(x):
    return x * 2


def test_functions_can_be_pickled_and_copied():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert_same(copy.deepcopy(fw.jit(lambda x, n: x * n, static="n"))(np.arange(3), 2), doubled(np.arange(3)))
