"""The caller's library sets the meaning of a compiled function. The library itself is the oracle."""

import copy
import itertools
import operator
import random

import numpy as np
import pytest
import torch

import fusewright as fw
from tests.api.support import assert_agree, assert_means_the_same, is_retraced, no_compiler, plain, plans  # noqa: F401
from tests.support import assert_same, normal, run

pytestmark = pytest.mark.usefixtures("no_compiler")
DTYPES = ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "float16", "float32", "float64"]
OPERATORS = [operator.add, operator.mul, operator.truediv, operator.lt, operator.eq]


def values(dtype, shape=(5,), seed=0):
    """Integers take their whole range, so that a narrow result shows."""
    rng = np.random.default_rng([seed, DTYPES.index(dtype)])
    if dtype.startswith("float"):
        return np.asarray(rng.uniform(1, 9, shape)).astype(dtype)
    return np.asarray(rng.integers(1, 2 if dtype == "bool" else min(np.iinfo(dtype).max, 2**45), shape)).astype(dtype)


def with_namespace(function, library):
    """A program for `assert_means_the_same`, of a function that takes `fw` or the library first."""

    def program(jit, *args):
        xp = fw if jit is fw.jit else library
        return jit(lambda *args: function(xp, *args))(*args)

    return program


@pytest.mark.parametrize("first", DTYPES)
def test_numpy_s_promotion(first):
    def function(x, others):
        return [op(x, other) for other in others for op in OPERATORS]

    others = [form for dtype in DTYPES for form in (values(dtype, seed=1), values(dtype, ()), values(dtype, ())[()])]
    with np.errstate(all="ignore"):
        for other in (others, [3, 0.375]):
            assert_agree(fw.jit(function)(values(first), other), function(values(first), other), 2e-3)


@pytest.mark.parametrize("first", [dtype for dtype in DTYPES if dtype != "uint32"])
def test_pytorch_s_promotion(first):
    def function(x, others):
        return [op(x, other) for other in others for op in OPERATORS]

    small = [dtype for dtype in DTYPES if dtype != "uint32"]
    others = [
        torch.from_numpy(np.asarray(values(dtype, shape) % 100, dtype)) for dtype in small for shape in [(5,), ()]
    ]
    x = torch.from_numpy(np.asarray(values(first, seed=1) % 100, first))
    others += [3, 0.375, np.float64(0.375)]
    assert_agree(fw.jit(function)(x, others), function(x, others), 2e-3)


def test_numpy_s_scalars_compute_among_themselves_as_it_does():
    def function(x, a, b):
        return [x * op(a, b) for op in (operator.add, operator.mul, operator.truediv)], a * 3, x * ~(a > b), -a * 0.1

    compiled, numeric = fw.jit(function), DTYPES[1:]
    with np.errstate(all="ignore"):
        for a, b in random.Random(0).sample(list(itertools.product(numeric, numeric)), 24):
            args = values("float64"), values(a, ())[()], values(b, (), seed=1)[()]
            assert_agree(compiled(*args), function(*args))


def test_a_numpy_scalar_is_still_a_run_time_number(plans):  # noqa: F811
    compiled, x = fw.jit(lambda x, a, n: x[n + 1] * (a * a + 1) if a > 0 else x), normal(9)
    for k in (2, 4, 6):
        assert_same(compiled(x, np.float32(k / 3), np.int32(k)), x[k + 1] * (np.float32(k / 3) ** 2 + 1))
    assert len(plans) == 1


CREATION = {
    "zeros": lambda xp, x: (z := xp.zeros(5), z.__setitem__(..., x / 3))[0],
    "full": lambda xp, x: x * xp.full(5, 0.1) * xp.ones(5),
    "where": lambda xp, x: x * xp.where(x > 4, 0.1, 0.3),
    "a list": lambda xp, x: x[:2] * xp.asarray([0.1, 2]),
    "arange": lambda xp, x: x * xp.arange(0.0, 0.5, 0.1),
    "a function of a number": lambda xp, x: x / xp.sqrt(x.shape[0]) * xp.exp(-0.3),
}


@pytest.mark.parametrize("name", CREATION)
def test_what_is_made_with_no_dtype_suits_the_program(name):
    make = CREATION[name]
    for dtype in ("float64", "int64"):
        assert_means_the_same(lambda jit, dtype=dtype: with_namespace(make, np)(jit, values(dtype)))
    x = values("float32")
    assert_agree(fw.jit(lambda x: make(fw, x))(x), make(np, x).astype(np.float32))
    # Here float64 comes only after the array is made.
    late = with_namespace(lambda xp, x, t: (make(xp, x), t / 1e3), np)
    assert_means_the_same(lambda jit: late(jit, x, values("int64")), 1e1)


def test_functions_and_methods_keep_numpy_s_range_and_digits(device):
    def function(xp, t, small, x):
        return (
            (xp.sqrt(t), xp.log(small.astype(np.int16)), t.mean(), t.std(ddof=1), x.var(0, ddof=1)),
            (xp.clip(small, np.int64(300), None), xp.where(x > 4, t, x), xp.concat([t, x]), t**0.5, x @ t),
        )

    args = values("int64"), values("int8"), values("float32")
    assert_agree(run(device, lambda *args: function(fw, *args), *args), function(np, *args))


def test_numpy_s_ufuncs_are_our_ops():
    def function(x, n):
        y = np.arctan2(np.maximum(x, np.arange(5.0)), np.abs(-x)) ** np.float32(2) if isinstance(x, np.ndarray) else x
        return y, np.float32(4) < x, np.arange(5) << n % 3, np.ones((2, 5)) @ x

    assert_means_the_same(lambda jit: jit(function)(values("float32"), values("int8")))
    for refused in (lambda x: np.ones(5).__iadd__(x), np.cbrt, np.add.reduce):
        with pytest.raises(fw.TracingError, match="Use the fw functions"):
            fw.jit(refused)(values("float32"))


def test_elements_and_reductions_are_numpy_s_scalars():
    def function(v, m):
        v[0], v[2] = v[2], v[0]
        first, total, view = v[0], v.sum(), v[0, ...]
        before = total
        first += 1
        total += m[0]
        view *= 2
        count = (v > 0).sum()
        count += 0.5
        for element in v:
            element *= 0
        row = m[v.argmax()]  # a scalar index gives a view
        row += 1
        m *= 2
        return first, total, before, count, row * 1

    def program(jit):
        v, m = values("float32", (3,)), values("float32", (3, 4))
        return jit(function)(v, m), v, m

    assert_means_the_same(program)


def test_a_scalar_index_gives_a_view_in_kernels(device):
    def function(cache, scores, k):
        row = cache[:, scores.argmax()]
        row += k
        return row.sum(-1)

    args = [values("float32", shape) for shape in [(2, 7, 33), (7,), (33,)]]
    copies = [x.copy() for x in args]
    assert_agree([run(device, function, *args), args], [function(*copies), copies], 1e-5)


def test_elements_of_tensors_are_views():
    def program(jit):
        def function(v, m, i):
            first, row = v[0], m[i]
            first += 1
            row *= 2
            v[1], v[2] = v[2], v[1]

        v, m = torch.randn(3), torch.randn(3, 4)
        jit(function)(v, m, torch.tensor(-1))
        return v, m

    assert_means_the_same(program)


def test_a_write_at_a_tensor_s_index_is_checked_and_moves_only_its_row(device):
    def store(cache, scores, k):
        cache[scores.sum()] = k

    cache, k = values("float32", (999, 64)), normal(64)
    want = cache.copy()
    want[-3] = k
    run(device, store, cache, np.int32([-1, -2]), k)
    assert sum(kernel.bytes_moved for kernel in fw.jit(store).plan(cache, np.int32([1, 2]), k).kernels) < 4 * k.nbytes
    with pytest.raises(fw.OutOfRangeError):
        fw.jit(store)(cache, np.int32([999, 0]), k)
    assert_same(cache, want)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["NumPy", "PyTorch"])
def test_the_copy_module_copies_as_the_library_does(convert):
    def function(x):
        shallow, deep = copy.copy(x), copy.deepcopy({"x": x})["x"]
        x += 1
        return shallow * 1, deep

    assert_means_the_same(lambda jit: jit(function)(convert(values("float32"))))


def test_jax_s_in_place_operators_only_rebind():
    jnp = pytest.importorskip("jax.numpy")

    def function(x):
        y = before = x * 2
        y += 1
        x *= y
        return x, before

    x = jnp.asarray(normal(4))
    assert_agree(fw.jit(function)(x), function(x))


TYPE_TESTS = [
    lambda x: isinstance(x, np.ndarray),
    lambda x: isinstance(x, torch.Tensor),
    lambda x: isinstance(x * 2, (list, np.ndarray)),
    lambda x: isinstance(x.sum(), np.floating),
    lambda x: isinstance(x.sum(), float),
    lambda x: torch.is_tensor(x[0]),
    lambda x: np.isscalar(x[0]),
    lambda x: type(x) is np.ndarray,
    lambda x: type(x) is torch.Tensor,
    lambda x: type(x.shape[0]) is int,
    lambda x: type(x).__module__ == "numpy",
    lambda x: hasattr(x, "is_cuda"),
    lambda x: hasattr(x, "astype"),
    lambda x: x.dtype == "float64",
    lambda x: x.dtype == float,
    lambda x: x.dtype is torch.float64,
    lambda x: x.dtype in {torch.float64, np.dtype("f4")},
    lambda x: x.dtype == fw.float64,
    lambda x: str(x.dtype) == "float64",
    lambda x: isinstance(x.dtype, np.dtype),
]


@pytest.mark.parametrize("counts", [False, True], ids=["guarded", "retraced"])
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["NumPy", "PyTorch"])
def test_type_tests_take_the_plain_branch(convert, counts):
    x, steps = convert(values("float64")), itertools.count()

    def function(x, s):
        if counts:
            next(steps)
        return [*(bool(test(x)) for test in TYPE_TESTS), type(s) is np.float32, isinstance(s, float)]

    compiled = fw.jit(function)
    assert compiled(x, np.float32(1)) == function(x, np.float32(1))
    assert is_retraced(compiled, x, np.float32(1)) == counts and "type" not in globals()


def test_what_only_a_real_array_has_is_refused():
    refused = [
        lambda x: x * getattr(x, "requires_grad", 2),
        lambda x: x.to(torch.float16),
        lambda x: torch.exp(x),
        lambda x: x[torch.ones(3, dtype=torch.uint8)],
    ]
    for function in refused:
        with pytest.raises(fw.TracingError, match=r"test_libraries\.py"):
            fw.jit(function)(torch.ones(3))
    with pytest.raises((TypeError, RuntimeError)):  # PyTorch's C++ must not take it for a tensor
        fw.jit(lambda x: isinstance(x, torch.Tensor) and setattr(torch.ones(3), "grad", x))(torch.ones(3))


METHODS = [
    lambda t: (t.var(), t.std(), t.var(False), t.var(1, False, True), t.std(dim=0, correction=2), t.var(axis=1)),
    lambda t: (t.sum(1, True), t.sum(dim=()), t.mean(dim=(0, 1), keepdim=True), t.prod(0), t.mean(dtype=torch.float64)),
    lambda t: (*t.max(1), t.min(dim=0, keepdim=True).values, t.max(), t.max(-t), t.argmax(1, True), t.max(1)[0]),
    lambda t: ((t > 0).any(dim=0), (t > 0).all(1, True), t * t.size(1), t[: t.size()[0] - 1], t * t.detach()),
]


@pytest.mark.parametrize("function", METHODS, ids=["spreads", "sums", "extremes", "others"])
def test_tensors_methods_and_their_gradients(function):
    def program(jit):
        t = torch.randn(4, 5).round().requires_grad_()  # with ties
        results = jit(function)(t)
        return results, torch.autograd.grad(sum((x * x).sum() for x in results if x.requires_grad), t)

    assert_means_the_same(program, 1e-5)
    bytes_ = torch.tensor([1, 200], dtype=torch.uint8)
    assert_means_the_same(lambda jit: jit(lambda t: (t.sum() - 500, t.all()))(bytes_))


def test_no_grad_stops_gradients_and_allows_updates():
    @torch.no_grad()
    def statistics(w):
        return w.mean(), w[1:]

    def function(w, u, g):
        mean, view = statistics(w)
        y = w * 3
        with torch.no_grad():
            scale = w * u
            y[0] = u[1]
            u -= 0.1 * g
        return (w * scale).sum() * mean + (view * w[1:]).sum() + (y * 2).sum(), scale

    def program(jit):
        w, u = (torch.randn(3, requires_grad=True) for _ in range(2))
        compiled = jit(function)
        with torch.no_grad():
            first = compiled(w, u, torch.randn(3))
        loss, scale = compiled(w, u, torch.randn(3))
        loss.backward()
        return first, scale, u, w.grad, u.grad

    assert_means_the_same(program, 1e-5)


@pytest.mark.parametrize("counts", [False, True], ids=["guarded", "retraced"])
def test_an_optimizer_with_no_arguments(counts):
    def program(jit):
        steps = [1]
        parameters = [torch.randn(3, requires_grad=True) for _ in range(2)]
        momenta = {p: torch.randn(3) for p in parameters}

        @jit
        def step():
            steps[0] += counts
            with torch.no_grad():
                for p in parameters:
                    momenta[p] *= 0.9
                    p -= momenta[p] / steps[0]

        step(), step()
        assert jit is plain or is_retraced(step) == counts
        return parameters, [momenta[p] for p in parameters]

    assert_means_the_same(program)


def test_grad_mode_and_the_default_dtype_may_change_between_calls():
    def program(jit):
        compiled, found = jit(lambda t: t / 3 * (2 if torch.is_grad_enabled() else 1)), []
        divided = jit(lambda t: t / 3)
        for dtype, mode in itertools.product([torch.float64, torch.float32], [torch.no_grad, torch.enable_grad]):
            torch.set_default_dtype(dtype)
            with mode():
                found += [compiled(torch.arange(3)), divided(torch.arange(3))]
        return found

    try:
        assert_means_the_same(program)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
def test_cupy_keeps_its_digits_and_its_views():
    cupy = pytest.importorskip("cupy")

    def function(t, x, s):
        first = x[0]
        first += 1
        return t / 1e3, x * s, t > 1e9 + 0.5, isinstance(x, cupy.ndarray)

    def program(jit):
        t, x = cupy.asarray(values("int64")), cupy.asarray(values("float32"))
        *arrays, is_array = jit(function)(t, x, np.float64(0.3))
        return [array.get() for array in (*arrays, x)], is_array

    assert_means_the_same(program)
