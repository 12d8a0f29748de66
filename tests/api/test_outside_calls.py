"""A compiled function calls caches and libraries, and fails, as the plain function does. That is the oracle."""

import contextlib
import functools
import itertools
import json

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.api.support import assert_agree, assert_means_the_same, is_retraced
from tests.support import normal

pytestmark = pytest.mark.usefixtures("no_compiler", "fresh_torch")


@pytest.mark.parametrize("counts", [False, True], ids=["guarded", "retraced"])
@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_a_cache_is_shared_with_the_caller(cache, counts):
    def program(jit):
        rng, seen = np.random.default_rng(0), []
        table, scale = cache(lambda n: rng.random(n)), cache(lambda shape: shape[0] ** -0.5)
        steps = cache(lambda n: np.arange(n) if counts else fw.arange(n))

        def function(x):
            if counts:
                seen.append(1)
            return x * table(x.shape[0]) * scale(x.shape) + steps(len(x))

        compiled, found = jit(function), [table(4).copy()]
        for n in (4, 5, 4, 5):
            found.append(compiled(normal(n, seed=n)))
            table(n)[0] += 1
        table.cache_clear()
        found.append(compiled(normal(5)))
        assert jit is not fw.jit or is_retraced(compiled, normal(5)) == counts
        return found, table(5), scale.cache_info().currsize

    assert_means_the_same(program)


def test_stored_lengths_are_ints_and_share_a_plan(plans):
    seen, counts = set(), {}

    @fw.jit
    def function(x):
        seen.add(x.shape)
        counts[len(x)] = x.size
        heads = x.reshape(x.shape[0], 2, x.shape[1] // 2)
        return heads.sum(1) + fw.zeros((x.shape[0], 1)) + fw.arange(x.shape[1] // 2, dtype=x.dtype)

    for n in (40, 50, 70):
        x = normal(n, 6, seed=n)
        assert_agree(function(x), x.reshape(n, 2, 3).sum(1) + np.arange(3, dtype=x.dtype))
    assert json.dumps([sorted(seen), counts]) == '[[[40, 6], [50, 6], [70, 6]], {"40": 240, "50": 300, "70": 420}]'
    assert len(plans) == 1


def test_a_number_from_another_trace_is_refused():
    with fw.Fusion() as fusion:
        n = fusion.input((None,), fw.float32).shape[0]
    with pytest.raises(fw.TracingError, match="a number left over from an earlier trace"):
        fw.jit(lambda x: x * (n / 2))(normal(3))


@pytest.mark.parametrize("kind", [np.polynomial.Polynomial, np.poly1d])
def test_a_library_s_callable_object_has_state(kind):
    def program(jit):
        polynomial, found = kind([1.0, 2.0]), []
        function = jit(lambda x: x * polynomial(2.0) + polynomial.coef[0])
        for seed in range(3):
            found.append(function(normal(4, seed=seed)))
            polynomial.coef[:] *= 3
        return found

    assert_means_the_same(program)


@pytest.mark.parametrize("read", ["loadtxt", "genfromtxt"])
def test_a_file_is_read_on_every_call(read, tmp_path):
    def program(jit):
        path, found = str(tmp_path / "weights.txt"), []
        function = jit(lambda x: x + getattr(np, read)(path))
        for seed in range(3):
            np.savetxt(path, normal(4, seed=seed))
            found.append(function(normal(4)))
        return found

    assert_means_the_same(program)


@pytest.mark.parametrize("keeps_state", [False, True])
def test_the_writes_before_the_function_s_own_error_happen(keeps_state):
    def program(jit):
        state, x = {"calls": 0, "total": normal(4, seed=1), "last": None}, normal(4)

        @jit
        def function(x, k):
            x *= 2
            if keeps_state:
                state["calls"] += 1
                state["total"] += x
                state["last"] = x + 1
            if k < 0:
                raise ValueError(f"{k} is negative")
            x += 1

        for k in (1, -1, 2, -3):
            try:
                function(x, k)
            except ValueError as error:
                state[k] = str(error)
        return state, x

    assert_means_the_same(program)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * x


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: f"loss {x.sum()}", "turned into text"),
        (lambda x: f"{x.sum():.3f}", "turned into text"),
        (lambda x: str(x), "turned into text"),
        (lambda x: round(x.mean()), "not known"),
        (lambda x: setattr(x, "grad", x * 2), r"\.grad cannot be set"),
        (lambda x: setattr(x, "data", x * 2), r"\.data cannot be set"),
        (lambda x: Square.apply(x), "cannot take a traced array"),
    ],
)
def test_what_a_trace_cannot_do_is_refused_before_anything_is_written(step, message):
    x = torch.ones(3)
    with pytest.raises(fw.TracingError, match=message):
        fw.jit(lambda x: step(x.__iadd__(1)))(x)
    assert x.tolist() == [1, 1, 1]


def test_print_shows_a_traced_array_s_dtype(capsys):
    fw.jit(lambda x: print("x is", x))(normal(3))
    assert capsys.readouterr().out.startswith("x is Array(float32[")


@pytest.mark.parametrize("way", ["argument", "outside", "autograd", "compiled"])
def test_an_attribute_that_the_user_gave_a_tensor(way):
    def program(jit):
        p, found = torch.randn(4, requires_grad=way == "autograd"), []

        def decayed(p):
            return p if hasattr(p, "_no_decay") else p * getattr(p, "rate", 0.5)

        function = jit(lambda x: decayed(p) + x) if way == "outside" else jit(decayed)
        if way == "compiled" and jit is fw.jit:
            function = torch.compile(lambda p, inner=function: inner(p) * 1, backend="eager")
        for change in ({}, {}, {"rate": 0.25}, {"rate": 3.0}, {"_no_decay": True}):
            vars(p).update(change)
            found.append(function(p).detach().clone())
        return found

    assert_means_the_same(program)


@pytest.mark.parametrize("way", ["around", "inside", "compiled"])
def test_operators_and_methods_follow_autocast(way, hardware):
    def step(x, w):
        y = x @ w
        return y, y.sum(1), y.prod(0), y**2, 2 / y, y.mean()

    def inside(x, w, dtype):
        with torch.autocast(hardware, dtype, enabled=dtype is not None):
            return step(x, w)

    compiled = fw.jit(inside if way == "inside" else step)
    if way == "compiled":
        compiled = torch.compile(lambda x, w, inner=compiled: inner(x, w), backend="aot_eager", fullgraph=True)
    x, w = ((torch.rand(shape, device=hardware) + 0.1).requires_grad_() for shape in [(4, 6), (6, 5)])
    for dtype in (None, torch.bfloat16, None, torch.float16):
        with torch.autocast(hardware, dtype, enabled=dtype is not None and way != "inside"):
            got = compiled(x, w, dtype) if way == "inside" else compiled(x, w)
        want = inside(x, w, dtype)
        tolerance = 8 * torch.finfo(dtype or torch.float32).eps
        torch.testing.assert_close(got[0], want[0])
        torch.testing.assert_close(got, want, rtol=tolerance, atol=0)
        gradients = (torch.autograd.grad(results[1].sum(), (x, w)) for results in (got, want))
        torch.testing.assert_close(*gradients, rtol=tolerance, atol=0)


def test_small_conveniences():
    x, t = (normal(3, 4) * 9).astype(np.int32), torch.randn(3, 4)
    for function, array in [
        (lambda x: (divmod(x, 4), divmod(20, x * x + 1), x.astype("f4"), x.astype("i2")), x),
        (lambda t: (t.amax(), t.amax(-1, keepdim=True), t.amin((0, 1))), t),
    ]:
        assert_agree(fw.jit(function)(array), function(array))


def test_check_does_not_hold_numpy_s_float16_sums_against_us():
    x = np.random.default_rng(0).random((5000, 3)).astype(np.float16)
    assert abs(float(x.sum(0)[0]) - x.sum(0, np.float64)[0]) > 100
    assert fw.check(fw.jit(lambda x: x.sum(0)), x).ran_plain


def test_check_allows_for_numpy_s_rounding_of_a_python_number():
    assert fw.check(fw.jit(lambda x: (x * 0.3).astype(np.float64)), normal(99, dtype=np.float16)).ran_plain


def test_what_cannot_be_made_right_is_refused():
    x, hidden = normal(3), []

    def refill():
        while True:
            yield x.fill(7)

    def writes_a_real_array(x):
        real = np.zeros(3, np.float32)
        fw.asarray(real)[0] = x[0]
        return real

    def adds_to_a_real_tensor(x):
        total = torch.zeros(2, 3)
        row = total[0]
        row += x
        return total

    def hides_the_refusal(x):
        with contextlib.suppress(TypeError):
            return x * float(x[0])
        return x

    def reads_a_stale_alias(v):
        hidden.append(1)
        v += 1
        return v * next(aliases)

    refills, aliases = refill(), itertools.repeat(x[::-1])
    cases = [
        (writes_a_real_array, x, "real array that is not traced"),
        (adds_to_a_real_tensor, torch.ones(3), "cannot be written into a tensor"),
        (hides_the_refusal, x, "values are not known"),
        (reads_a_stale_alias, x, "old values"),
        (lambda v: (v * 2, next(refills)), x, "out of order"),
    ]
    for function, argument, message in cases:
        with pytest.raises(fw.TracingError, match=message):
            fw.jit(function)(argument)
    assert not hidden
